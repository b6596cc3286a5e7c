"""`argand dataset` and `argand evaluate`: the commands that draw frames from a recipe."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from argand.cli import options
from argand.errors import ArgandError, check_range

RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A TOML file; see docs/datasets.md.")]


def dataset(
    recipe: RecipeFile,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The folder to write. [default: the recipe's name]"),
    ] = None,
    force: options.Force = False,
) -> None:
    """Write frames of y = Hx + n, with x, H and the noise power, as sharded SigMF."""
    import torch

    from argand.cli.status import progress_bar
    from argand.io.outputs import check_outputs
    from argand_sim.datasets.recipes import Recipe
    from argand_sim.datasets.shards import own_files, write_shard, write_waveform

    torch.set_num_threads(1)
    source, folder = Recipe(recipe), output or recipe.with_suffix("")
    old = own_files(folder)
    check_outputs(old, source.files, force)
    folder.mkdir(exist_ok=True)
    for path in old:  # or shards of a longer set would pass for this one's
        path.unlink()
    write_waveform(source.waveform, folder)
    shards = -(-source.settings.frames // source.settings.frames_per_shard)
    with progress_bar(shards) as advance:
        for number in range(shards):
            write_shard(source, folder, number)
            advance(1)
    size = sum(path.stat().st_size for path in own_files(folder))
    print(f"Wrote {source.settings.frames:,} frames to {folder} ({size / 1e6:,.1f} MB)")


def evaluate(
    recipe: RecipeFile,
    receiver: Annotated[
        list[str] | None,
        Option(help="As for receive; give it once for each. [default: neural and ls-lmmse]"),
    ] = None,
    snr_db: Annotated[
        str | None,
        Option(metavar="FIRST:LAST:STEP", help="[default: seven points over the recipe's range]"),
    ] = None,
    frames: Annotated[int, Option(min=1, max=10**6, help="At each SNR.")] = 200,
    json: Annotated[Path | None, Option(help="A file for the figures.")] = None,
    plot: Annotated[Path | None, Option(help="A .png, .pdf or .svg file for the curves.")] = None,
    rounds: options.Rounds = None,
    code: options.Code = None,
    device: options.DeviceName = options.Device.auto,
    force: options.Force = False,
) -> None:
    """Sweep SNR for several receivers on the same frames: NMSE, SER, BER and BLER."""
    import torch

    from argand.cli.status import progress_bar
    from argand.io.outputs import check_outputs, check_picture
    from argand.io.weights import load_classes
    from argand.receivers import choose_device, load_receiver
    from argand_sim import reports
    from argand_sim.datasets.recipes import Recipe
    from argand_sim.evaluation import sweep

    torch.set_num_threads(1)
    source, names = Recipe(recipe), receiver or ["neural", "ls-lmmse"]
    low, high = source.snr_range_db
    snrs_db = _points(snr_db or f"{low}:{high}:{(high - low) / 6 or 1}")
    if plot:
        check_picture(plot)
    inputs = [*source.files, *map(Path, names), *filter(None, [code])]
    check_outputs(filter(None, [json, plot]), inputs, force)
    place, own = choose_device(device), load_classes(code)
    receivers = {n: load_receiver(n, source.waveform, place, rounds=rounds, own=own) for n in names}
    with progress_bar(frames) as advance:
        curves = sweep(source, receivers, snrs_db, frames, advance)
    print(reports.table(curves))
    if json:
        reports.write_json(curves, {"recipe": source.table, "frames": frames}, json)
    if plot:
        reports.plot(curves, plot)


def _points(text: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(":")]
        first, last, step = [*numbers, *numbers, 1] if len(numbers) == 1 else numbers
    except ValueError:
        raise ArgandError(f"--snr-db takes one value or FIRST:LAST:STEP, got {text!r}") from None
    check_range("the first SNR in dB", first, -50, 100)
    check_range("the last SNR in dB", last, first, 100)
    check_range("the step in dB", step, max(1e-3, (last - first) / 200), 150)
    return [round(first + n * step, 3) for n in range(int((last - first) / step + 1e-6) + 1)]
