"""`argand dataset` and `argand evaluate`: the commands that draw frames from a recipe."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from argand.cli import options
from argand.errors import ArgandError, check_range

_FRAMES, _FLAT_FRAMES, _PATIENCE = 200, 20_000, 50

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
    """Write frames of y = Hx + n, with x, H, the bits and the noise power, as sharded SigMF.

    After a stop, the same command goes on from the shards that were finished.
    """
    import torch

    from argand.cli.status import progress_bar
    from argand.outputs import check_outputs
    from argand_sim.cluster import Cluster
    from argand_sim.datasets import shards, writing
    from argand_sim.datasets.loading import load_recipe
    from argand_sim.datasets.recipes import Recipe
    from argand_sim.journal import Journal

    torch.set_num_threads(1)
    if recipe.is_dir():
        raise ArgandError(f"{recipe} is a folder; give a recipe's TOML file")
    source = load_recipe(recipe)
    folder = output or recipe.with_suffix("")
    journal = Journal(folder / shards.JOURNAL_FILE, source.table, source.files, force)
    old = writing.own_files(folder)
    workers = Cluster(cluster)
    check_outputs(old, source.files, force or journal.path.exists())
    if not journal.done:
        folder.mkdir(exist_ok=True)
        for path in old:  # or shards of a longer set would pass for this one's
            path.unlink()
        journal.begin()
        if isinstance(source, Recipe):
            writing.write_waveform(source.waveform, folder)
    missing = [
        number
        for number in range(source.settings.shards)
        if number not in journal.done
        or not all((folder / name).exists() for name in writing.file_names(source, number))
    ]
    here = partial(writing.write_shard, source, folder)
    made = workers.run(partial(writing.shard_maker, source) if cluster else lambda: here, missing)
    with progress_bar(len(missing)) as advance:
        for number, files in made:
            for name, content in (files or {}).items():
                (folder / name).write_bytes(content)
            journal.add(number)
            advance(1)
    journal.end()
    size = sum(path.stat().st_size for path in writing.own_files(folder))
    print(f"Wrote {source.settings.frames:,} frames to {folder} ({size / 1e6:,.1f} MB)")


def evaluate(
    recipe: Annotated[
        Path,
        Argument(
            metavar="RECIPE", help="A TOML file, or a data set, for new frames of its recipe."
        ),
    ],
    receiver: Annotated[
        list[str] | None,
        Option(
            help="As for receive; give it once for each. true-neural, true-lmmse and so on are "
            "given the channel. With no waveform: zf, lmmse, ep, kbest, ml, neural or a "
            ".safetensors file. [default: neural, ls-lmmse and true-neural; or neural and lmmse]"
        ),
    ] = None,
    snr_db: Annotated[
        str | None,
        Option(metavar="FIRST:LAST:STEP", help="[default: seven points over the recipe's range]"),
    ] = None,
    frames: Annotated[
        int | None,
        Option(
            min=1,
            max=10**9,
            help=f"At each SNR, or with --errors the most. [default: {_FRAMES}, or {_FLAT_FRAMES} "
            f"with no waveform; {_PATIENCE} times that with --errors]",
        ),
    ] = None,
    errors: Annotated[
        int | None, Option(min=1, help="Go on at each SNR until there are so many block errors.")
    ] = None,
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
    from argand_sim.datasets.loading import load_recipe
    from argand_sim.datasets.recipes import Recipe
    from argand_sim.datasets.responses import ends
    from argand_sim.evaluation import Sweep, Tally
    from argand_sim.journal import Journal
    from argand_sim.trials import TRUE_CHANNEL, load_trials

    torch.set_num_threads(1)
    source = load_recipe(recipe)
    usual_names, usual_frames = ["neural", "lmmse"], _FLAT_FRAMES
    if isinstance(source, Recipe):
        source.waveform.require_fixed_format("argand evaluate")
        usual_names, usual_frames = ["neural", "ls-lmmse", "true-neural"], _FRAMES
    elif rounds:
        raise ArgandError("--rounds needs a waveform, as flat channels carry no code")
    names = list(dict.fromkeys(receiver or usual_names))
    frames = frames or usual_frames * (_PATIENCE if errors else 1)
    low, high = ends(source.settings.snr_db)
    plan = Sweep(source, _points(snr_db or f"{low}:{high}:{(high - low) / 6 or 1}"), frames, errors)
    if plot:
        check_picture(plot)
    located = [_located(name, TRUE_CHANNEL) for name in names]
    weights = (Path(name.removeprefix(TRUE_CHANNEL)) for name in located)
    inputs = [*source.files, *weights, *filter(None, [code])]
    check_outputs(filter(None, [json, plot]), inputs, force)
    run = {"recipe": source.table, "frames": frames, "errors": errors}
    settings = run | {"receivers": names, "snr_db": plan.snrs_db, "rounds": rounds}
    output = json or plot
    journal = output and Journal(
        output.with_name(f"{output.name}.progress"), settings, inputs, force
    )
    tally = Tally(plan, names)
    for batch, sums in journal.done.items() if journal else ():
        tally.add(batch, sums)
    trials = partial(load_trials, source, located, rounds, code and code.absolute(), device)
    workers = Cluster(cluster, gpus=int(device == options.Device.cuda))
    with progress_bar(len(plan.batches) - len(journal.done if journal else ())) as advance:
        for count, (job, sums) in enumerate(
            workers.run(partial(plan.measurer, trials), tally.jobs())
        ):
            if journal and not count:
                journal.begin()
            if journal:
                journal.add(job.batch, sums)
            tally.add(job.batch, sums)
            advance(1)
    curves = tally.curves()
    print(reports.table(curves))
    if json:
        reports.write_json(curves, run, json)
    if plot:
        reports.plot(curves, plot)
    if journal:
        journal.end()


def _located(name: str, prefix: str) -> str:
    """With any file's path made absolute, for workers. Its own name may start as `prefix`."""
    if not name.endswith(".safetensors"):
        return name
    file = name if Path(name).exists() else name.removeprefix(prefix)
    return name.removesuffix(file) + str(Path(file).absolute())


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
