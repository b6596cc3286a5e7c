"""`argand train`"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from argand.cli import options
from argand.errors import ArgandError, check_choice, check_range

if TYPE_CHECKING:
    from argand_sim.training.loop import Trainer
    from argand_sim.training.recordings import Score

WIDE_STEPS = 16000
_DATA_STEPS = 2000
_TUNING_STEPS = 300


def train(
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors file to write.")],
    data: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA]...",
            help="A data set's folder, a recipe, or recordings with --waveform. "
            "With none, the wide mix that the shipped weights learnt from.",
        ),
    ] = None,
    waveform: Annotated[
        str | None, Option("--waveform", "-w", help="Fine-tune on recordings of this waveform.")
    ] = None,
    estimator: Annotated[
        str | None, Option(help="kernel, mlp, cnn, real-mlp, real-cnn, or a class from --code.")
    ] = None,
    detector: Annotated[str | None, Option(help="ep, real-ep, or a class from --code.")] = None,
    network: Annotated[
        str | None, Option(help="A class from --code that maps whole grids to soft bits.")
    ] = None,
    width: Annotated[int | None, Option(help="Of the estimator's hidden layers.")] = None,
    code: options.Code = None,
    start: Annotated[
        str | None,
        Option(
            metavar="WEIGHTS",
            help="Go on from a file, or from neural. [default: neural for recordings]",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        Option(
            min=1,
            help=f"[default: {_DATA_STEPS}; {_TUNING_STEPS} with --start; "
            f"{WIDE_STEPS} with no data]",
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="[default: 0.004; 0.001 with --start]")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    batches: Annotated[
        int | None,
        Option(min=1, max=4096, help="In each step, over all processes. [default: one for each]"),
    ] = None,
    parts: Annotated[
        list[str] | None,
        Option("--part", help="Train only these: estimator, detector, amplifier, beams."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Finish the same command, after a stop.")
    ] = False,
    device: options.DeviceName = options.Device.auto,
    force: options.Force = False,
) -> None:
    """Train or fine-tune a receiver's networks. With only -o, it trains like the shipped ones.

    Name networks with --estimator, --detector, --network or --part to train those alone.
    """
    import torch

    from argand.devices import choose_device
    from argand.models.networks import PARTS, Design, Networks
    from argand.models.user_code import load_classes
    from argand.models.weights import SHIPPED, load_weights, save_weights
    from argand.outputs import check_outputs
    from argand_sim.training import processes
    from argand_sim.training.loop import Plan, Trainer, parts_in
    from argand_sim.training.recordings import LabelledRecordings
    from argand_sim.training.sources import material_of, open_simulated

    if output.suffix != ".safetensors":
        raise ArgandError(f"the output {output} must end in .safetensors")
    names = {"estimator": estimator, "detector": detector, "network": network}
    named = [part for part, name in names.items() if name]
    start = start or ("neural" if waveform else None)
    if start and (named or width):
        raise ArgandError(
            "fine-tuning keeps the networks of --start; "
            "leave out --estimator, --detector, --network and --width"
        )
    checkpoint = output.with_suffix(".checkpoint")
    if resume and not checkpoint.exists():
        raise ArgandError(f"there is no {checkpoint} to resume from")
    for part in parts or ():
        check_choice("--part", part, PARTS)
    first = SHIPPED if start in (None, "neural") else Path(str(start))
    torch.set_num_threads(1)  # the matrices are too small to share
    user_classes = load_classes(code)
    simulated = open_simulated(data) if data and not waveform else None
    torch.manual_seed(seed)
    if start:
        networks = load_weights(first, user_classes)
    else:
        design = Design(estimator or "kernel", detector or "ep", width, network)
        networks = Networks(design, user_classes)
    if networks.network is not None:
        usual = ["network"]
    elif simulated and not simulated.waveform:
        usual = ["detector"]
    else:  # one recipe or data set is too narrow to teach the last two from nothing
        usual = [*PARTS[: 2 if data and not start else None]]
    chosen = [part for part in (*PARTS, "network") if part in {*named, *(parts or ())}]
    plan = Plan(
        data=data or [],
        parts=chosen or (parts_in(checkpoint) if resume else None) or usual,
        steps=steps or (_TUNING_STEPS if start else _DATA_STEPS if data else WIDE_STEPS),
        seed=seed,
        learning_rate=(1e-3 if start else 4e-3) if learning_rate is None else learning_rate,
        start=start,
        batches=batches or processes.count(),
    )
    if plan.batches % processes.count():
        raise ArgandError(f"--batches must be a multiple of the {processes.count()} processes")
    check_range("--learning-rate", plan.learning_rate, 1e-9, 1)
    picture = output.with_suffix(".png")
    if checkpoint.exists() and not (resume or force):
        raise ArgandError(
            f"{checkpoint} is an unfinished run; add --resume, or start again with --force"
        )
    check_outputs([output], [first], force)
    check_outputs([picture, checkpoint], [], force or resume)

    place = choose_device(device)
    if not start:
        if "estimator" not in plan.parts and width:
            raise ArgandError("--width is the estimator's; give --estimator too")
        shipped, from_nothing = load_weights(), set(plan.parts) & set(usual)
        for part in set(PARTS) - from_nothing:
            setattr(networks, part, getattr(shipped, part))
    with processes.joined(place) as place:
        recordings = LabelledRecordings(plan.data, waveform, networks) if waveform else None
        material = material_of(recordings or simulated, networks.to(place), place)
        before = recordings and recordings.score(networks)
        trainer = Trainer(networks, material, plan)
        if resume:
            trainer.resume(checkpoint)
        _run(trainer, checkpoint, picture)
    if processes.rank():
        return
    save_weights(networks, output, {**plan._asdict(), **material.about})
    checkpoint.unlink(missing_ok=True)
    if recordings and before:
        _compare(before, recordings.score(networks))
    print(f"Wrote {output}, and its losses to {picture}")


def _run(trainer: "Trainer", checkpoint: Path, picture: Path) -> None:
    from argand_sim.training import processes
    from argand_sim.training.curves import plot_losses

    began = time.monotonic()
    steps = trainer.plan.steps
    done = trainer.history[-1].step if trainer.history else 0
    try:
        for step, training, validation in trainer.run():
            if processes.rank():  # the first process writes for all
                continue
            trainer.save(checkpoint)
            plot_losses(trainer.history, picture)
            cells = [f"step {step} of {steps}"]
            for part, loss in validation.items():
                training_loss = f"{training[part]:.4f}, " if training else ""
                cells.append(f"{part} {training_loss}validation {loss:.4f}")
            if done < step < steps:
                left_s = (time.monotonic() - began) * (steps - step) / (step - done)
                cells.append(f"{left_s // 60:.0f}:{left_s % 60 // 1:02.0f} left")
            print(" | ".join(cells), flush=True)
    except KeyboardInterrupt:
        if checkpoint.exists():
            print("Stopped. To go on, run the same command with --resume.")
        raise


def _compare(before: "Score", after: "Score") -> None:
    print(f"\nOn {before.frames} held-out frames:")
    print(f"{'':8}{'at the first pass':^44}{'by default':^21}")
    print(f"{'':8}{'bit cross-entropy':>19}{'symbol errors':>15}{'decoded':>10}", end="")
    print(f"{'decoded':>9}{'iterations':>12}")
    for name, score in (("before", before), ("after", after)):
        print(
            f"{name:8}{score.bit_cross_entropy:>19.5f}{score.symbol_error_rate:>15.3%}"
            f"{score.decoded_at_once:>10}{score.decoded:>9}{score.rounds:>12.2f}"
        )

    def merit(score: "Score") -> tuple[float, ...]:
        return score.decoded, -score.rounds, -score.bit_cross_entropy

    if merit(after) <= merit(before):
        print("Fine-tuning did not help here; keep the weights that you started from.")
