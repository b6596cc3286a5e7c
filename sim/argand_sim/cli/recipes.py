"""`argand dataset` and `argand evaluate`: the commands that draw frames from a recipe."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from argand.cli import options
from argand.errors import ArgandError, check_range

if TYPE_CHECKING:
    from argand.phy.turbo import Receiver
    from argand.waveform import Waveform

ClusterAddress = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Of a Ray cluster to spread over, such as HOST:6379."),
]
RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A TOML file; see docs/datasets.md.")]


def dataset(
    recipe: RecipeFile,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The folder to write. [default: the recipe's name]"),
    ] = None,
    force: options.Force = False,
    cluster: ClusterAddress = None,
) -> None:
    """Write frames of y = Hx + n, with x, H and the noise power, as sharded SigMF.

    After a stop, the same command goes on from the shards that were finished.
    """
    import torch

    from argand.cli.status import progress_bar
    from argand.outputs import check_outputs
    from argand_sim.cluster import Cluster
    from argand_sim.datasets import shards
    from argand_sim.datasets.recipes import Recipe
    from argand_sim.journal import Journal

    torch.set_num_threads(1)
    source = Recipe(recipe)
    folder = output or recipe.with_suffix("")
    journal = Journal(folder / shards.JOURNAL_FILE, source.table, source.files, force)
    old = shards.own_files(folder)
    workers = Cluster(cluster)
    check_outputs(old, source.files, force or journal.path.exists())
    if not journal.done:
        folder.mkdir(exist_ok=True)
        for path in old:  # or shards of a longer set would pass for this one's
            path.unlink()
        journal.begin()
        shards.write_waveform(source.waveform, folder)
    count = -(-source.settings.frames // source.settings.frames_per_shard)
    missing = [
        number
        for number in range(count)
        if number not in journal.done
        or not all((folder / name).exists() for name in shards.file_names(number))
    ]
    here = partial(shards.write_shard, source, folder)
    made = workers.run(partial(shards.shard_maker, source) if cluster else lambda: here, missing)
    with progress_bar(len(missing)) as advance:
        for number, files in made:
            for name, content in (files or {}).items():
                (folder / name).write_bytes(content)
            journal.add(number)
            advance(1)
    journal.end()
    size = sum(path.stat().st_size for path in shards.own_files(folder))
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
    cluster: ClusterAddress = None,
) -> None:
    """Sweep SNR for several receivers on the same frames: NMSE, SER, BER and BLER.

    With --json or --plot, the same command goes on from where it was stopped.
    """
    import torch

    from argand.cli.status import progress_bar
    from argand.outputs import check_outputs, check_picture
    from argand_sim import reports
    from argand_sim.cluster import Cluster
    from argand_sim.datasets.recipes import Recipe
    from argand_sim.evaluation import Sweep
    from argand_sim.journal import Journal

    torch.set_num_threads(1)
    source = Recipe(recipe)
    source.waveform.require_fixed_format("argand evaluate")
    names = list(dict.fromkeys(receiver or ["neural", "ls-lmmse"]))
    low, high = source.snr_range_db
    plan = Sweep(source, _points(snr_db or f"{low}:{high}:{(high - low) / 6 or 1}"), frames)
    if plot:
        check_picture(plot)
    inputs = [*source.files, *map(Path, names), *filter(None, [code])]
    check_outputs(filter(None, [json, plot]), inputs, force)
    run = {"recipe": source.table, "frames": frames}
    settings = run | {"receivers": names, "snr_db": plan.snrs_db, "rounds": rounds}
    output = json or plot
    journal = output and Journal(
        output.with_name(f"{output.name}.progress"), settings, inputs, force
    )
    absolute_names = [
        str(Path(name).absolute()) if name.endswith(".safetensors") else name for name in names
    ]
    receivers = partial(
        _receivers, source.waveform, absolute_names, rounds, code and code.absolute(), device
    )
    measured = dict(journal.done) if journal else {}
    missing = [batch for batch in plan.batches if batch not in measured]
    workers = Cluster(cluster, gpus=int(device == options.Device.cuda))
    with progress_bar(len(missing)) as advance:
        for batch, result in workers.run(partial(plan.measurer, receivers), missing):
            if journal and not measured:
                journal.begin()
            measured[batch] = result
            if journal:
                journal.add(batch, result)
            advance(1)
    curves = plan.curves(names, measured)
    print(reports.table(curves))
    if json:
        reports.write_json(curves, run, json)
    if plot:
        reports.plot(curves, plot)
    if journal:
        journal.end()


def _receivers(
    waveform: "Waveform", names: list[str], rounds: int | None, code: Path | None, device: str
) -> list["Receiver"]:
    from argand.devices import choose_device
    from argand.models.user_code import load_classes
    from argand.receivers import load_receiver

    place = choose_device(device, waveform)
    user_classes = load_classes(code)
    return [
        load_receiver(name, waveform, place, rounds=rounds, user_classes=user_classes)
        for name in names
    ]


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
