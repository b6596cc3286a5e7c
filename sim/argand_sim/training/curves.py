"""The plot of a run's losses."""

from pathlib import Path

from matplotlib.figure import Figure

from argand_sim.training.loop import Report


def plot_losses(history: list[Report], path: Path) -> None:
    """Save a plot of each network's training and validation loss against the step."""
    parts = list(history[0].validation)
    steps = [report.step for report in history]
    figure = Figure(figsize=(5 * len(parts), 3.6), layout="constrained")
    for axes, part in zip(figure.subplots(1, len(parts), squeeze=False)[0], parts, strict=True):
        axes.plot(steps[1:], [report.training[part] for report in history[1:]], label="training")
        axes.plot(steps, [report.validation[part] for report in history], ".-", label="validation")
        axes.set(title=part, xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)
