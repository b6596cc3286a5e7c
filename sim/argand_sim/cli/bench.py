"""`argand bench`"""

import gc
from typing import TYPE_CHECKING, Annotated

from typer import Option

from argand.cli import options
from argand.errors import ArgandError
from argand.runtime.scheduler import LATENCY_S

if TYPE_CHECKING:
    from argand_sim.bench import Trial

_TRIALS = 12
_STEP = 0.88
_TRIAL_S = 2.0


def bench(
    waveform: options.WaveformName,
    antennas: Annotated[int | None, Option(help="[default: one per stream]")] = None,
    snr_db: Annotated[float, Option(help="Frames that fail at first cost far more.")] = 30.0,
    seconds: Annotated[float, Option(min=0.1, max=3600, help="Of the run that is timed.")] = 5.0,
    receiver: options.ReceiverName = "neural",
    rounds: options.Rounds = None,
    code: options.Code = None,
    device: options.DeviceName = options.Device.auto,
    threads: options.Threads = None,
    latency_ms: options.LatencyMs = 1e3 * LATENCY_S,
) -> None:
    """Measure what this machine sustains, from a socket to packets: rate, latency and stages."""
    from argand.waveform import load_waveform

    link = load_waveform(waveform)
    link.require_fixed_format("argand bench")
    antennas = link.layout.streams if antennas is None else antennas
    link.check_source(antennas, None)

    from argand.cli.tuning import tune_process
    from argand.devices import GPU_THREADS, choose_device
    from argand.models.user_code import load_classes
    from argand.receivers import load_receiver
    from argand.runtime.parallel import default_threads
    from argand_sim.bench import Bench

    tune_process()
    usual = default_threads(live=True)
    place = choose_device(device, link, antennas, threads or usual, latency_ms / 1e3)
    threads = threads or 1 + (usual if place.type == "cpu" else GPU_THREADS)  # one synchronises
    user_classes = load_classes(code)
    model = load_receiver(
        receiver, link, place, rounds=rounds, user_classes=user_classes, packets_only=True
    )
    print(f"{waveform} on {antennas} antennas at {snr_db:g} dB, {receiver}, {place}", flush=True)
    rig = Bench(link, model, antennas, snr_db, threads, latency_ms / 1e3)
    gc.freeze()  # as in receive
    print("\nHow each stage runs:")
    for name, choice in rig.choices().items():
        print(f"  {name:<30}{choice}")
    # A frame that is not found costs no time, and would pass for one lost to the load.
    if (found_share := rig.found_share()) < 1:
        raise ArgandError(
            f"at {snr_db:g} dB, {1 - found_share:.1%} of the frames are not found even with time "
            "to spare, so no rate can be given; raise --snr-db"
        )
    print(f"\nCPU time per frame of {1e3 * link.period_samples / link.sample_rate_hz:.3f} ms:")
    for name, spent_ms in rig.stage_ms().items():
        print(f"  {name:<30}{spent_ms:7.3f} ms")
    rate_hz = rig.flat_out_hz()
    print(f"\nFrom memory: {rate_hz / 1e6:.2f} MS/s")
    print("Live, with the sender on this machine too:", flush=True)
    for _ in range(_TRIALS):
        rate_hz *= _STEP
        if (trial := rig.trial(rate_hz, min(seconds, _TRIAL_S))).kept_up:
            _show("highest loss-free rate", trial)
            break
    else:
        _show("lowest rate tried", trial)
    _show("the waveform's rate", rig.trial(link.sample_rate_hz, seconds))


def _show(label: str, trial: "Trial") -> None:
    outcome = "too fast for this machine"
    if trial.kept_up:
        outcome = "no loss" if trial.passed == trial.packets else "in time, but packets failed"
    print(f"  {label:<30}{trial.rate_hz / 1e6:7.2f} MS/s: {outcome}")
    if trial.packets:
        print(
            f"    latency: median {trial.median_ms:.1f} ms, "
            f"99th percentile {trial.worst_percent_ms:.1f} ms"
        )
    print(
        f"    packets: {trial.packets:,}, of which {trial.packets - trial.passed:,} failed",
        flush=True,
    )
