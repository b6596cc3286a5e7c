"""A sweep's results as a table, JSON and a plot."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from argand.outputs import replace_file
from argand_sim.curves import Point, needed_snr_db, snr_bracket_db

Curves = dict[str, list[Point]]


def table(curves: Curves) -> str:
    """The curves as text, with a table for each receiver."""
    lines = []
    for name, points in curves.items():
        lines.append(f"{name}: {_headline(points)}")
        metrics = "".join(f"{metric.upper():>27}" for metric in points[0].rates)
        lines.append(f"{'SNR dB':>7}{metrics}{'frames':>10}{'CPU ms':>10}")
        for snr_db, rates, cpu_ms, frames in points:
            cells = (
                f"{rate.value:.1e} [{rate.low:.1e} {rate.high:.1e}]" for rate in rates.values()
            )
            figures = "".join(f"{cell:>27}" for cell in cells)
            lines.append(f"{snr_db:>7g}{figures}{frames:>10}{cpu_ms:>10.3g}")
        lines.append("")
    return "\n".join([*lines, "Brackets hold 95% confidence intervals."])


def _headline(points: list[Point]) -> str:
    """As much as the points show of the SNR at 10% block errors."""
    if (needed_db := needed_snr_db(points)) is not None:
        return f"10% block errors near {needed_db:.1f} dB"
    low_db, high_db = snr_bracket_db(points)
    if low_db is None and high_db is None:
        return "too few frames or points to place 10% block errors"
    if high_db is None:
        return f"over 10% block errors at {low_db:g} dB; higher SNRs or more frames would place it"
    if low_db is None:
        return (
            f"under 10% block errors from {high_db:g} dB; lower SNRs or more frames would place it"
        )
    return (
        f"10% block errors between {low_db:g} and {high_db:g} dB; "
        "a finer step or more frames would place it"
    )


def write_json(curves: Curves, about: dict[str, object], path: Path) -> None:
    """Write the curves as JSON, with the keys of `about` to describe the run."""
    receivers = {
        name: {
            "snr_db_at_10_percent_bler": needed_snr_db(points),
            "snr_db_bracket": snr_bracket_db(points),
            "points": [
                {"snr_db": snr_db, "frames": frames, "cpu_ms_per_frame": cpu_ms}
                | {metric: rate._asdict() for metric, rate in rates.items()}
                for snr_db, rates, cpu_ms, frames in points
            ],
        }
        for name, points in curves.items()
    }
    content = json.dumps({"version": 1, **about, "receivers": receivers}, indent=1)
    replace_file(path, f"{content}\n".encode())


def plot(curves: Curves, path: Path) -> None:
    """Save a plot of each metric against SNR, with confidence intervals shaded."""
    metrics = [*next(iter(curves.values()))[0].rates]
    rows, size = (1, (12, 4.5)) if len(metrics) % 2 else (2, (10, 7.5))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(rows, len(metrics) // rows, sharex=True).flat
    for axes, metric in zip(panels, metrics, strict=True):
        lines = []
        for points in curves.values():
            seen = [
                (point.snr_db, *point.rates[metric])
                for point in points
                if point.rates[metric].value
            ]
            snr_db, value, low, high = zip(*seen, strict=True) if seen else [()] * 4
            lines += axes.semilogy(snr_db, value, ".-")
            axes.fill_between(snr_db, low, high, color=lines[-1].get_color(), alpha=0.15, lw=0)
        axes.set(xlabel="SNR per stream and antenna (dB)", ylabel=metric.upper())
        axes.grid(alpha=0.3)
    for label in figure.legend(lines, curves, loc="outside upper center", ncols=4).get_texts():
        label.set_parse_math(False)  # a file's name is not a formula
    figure.savefig(path, dpi=110)
