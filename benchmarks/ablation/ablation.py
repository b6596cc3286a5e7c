"""What each network is worth, in SNR at 10% block errors and in CPU time per slot.

The plain networks are trained first, and kept in FOLDER. All receivers then get the same slots.
"""

import argparse
from pathlib import Path

import torch

from argand.models.weights import load_weights
from argand.nn import real_parameters
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.estimation.denoising import Cnn, Mlp
from argand.phy.turbo import Receiver
from argand.receivers import ROUNDS, load_receiver, make_backend
from argand_sim.cli.train import train
from argand_sim.curves import needed_snr_db
from argand_sim.datasets.recipes import Recipe
from argand_sim.evaluation import sweep

HERE = Path(__file__).parent
SNRS_DB = [6.0, 7.0, 8.0, 9.0, 10.0, 11.0]


def plain_networks(folder, steps):
    """Train each kind as complex, as real at equal width, and as real at equal parameter count."""
    for name, kind, width in (("mlp", Mlp, 128), ("cnn", Cnn, 48)):
        size = real_parameters(kind(width))
        narrow = min(range(2, width), key=lambda w: abs(real_parameters(kind(w, True)) - size))
        for design, design_width in (
            (name, width),
            (f"real-{name}", width),
            (f"real-{name}", narrow),
        ):
            path = folder / f"{design}-{design_width}.safetensors"
            if not path.exists():
                data = [str(HERE / "training.toml")]
                train(path, data, estimator=design, width=design_width, steps=steps, force=True)
            count = real_parameters(load_weights(path).estimator.network)
            yield f"{design}, width {design_width}, {count:,} parameters", str(path)


def variant(waveform, rounds, detector=None, imaginary_parts=True):
    """The shipped receiver with another detector, or with its weights' imaginary parts zeroed."""
    networks = load_weights()
    for weight in networks.parameters():
        if weight.is_complex() and not imaginary_parts:
            weight.imag.zero_()
    networks.detector = detector or networks.detector
    return Receiver(waveform, make_backend(networks), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--slots", type=int, default=500, help="per SNR")
    parser.add_argument("--steps", type=int, default=2000, help="of training")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    recipe = Recipe(HERE / "scoring.toml")
    waveform = recipe.waveform
    names = {name: name for name in ("neural", "kernel-neural", "ls-neural", "neural-ep")}
    names |= {name: name for name in ("neural-lmmse", "kernel-ep", "ls-lmmse")}
    names |= dict(plain_networks(args.folder, args.steps))
    makers = {
        label: lambda n, name=name: load_receiver(name, waveform, rounds=n)
        for label, name in names.items()
    }
    makers["neural, untrained detector"] = lambda n: variant(waveform, n, LearnedEpDetector())
    makers["neural, imaginary parts zeroed"] = lambda n: variant(waveform, n, imaginary_parts=False)

    print("| receiver | one pass, dB | ms | with rounds, dB | ms |\n|---|---|---|---|---|")
    for label, make in makers.items():
        cells = [label]
        for points in sweep(
            recipe, {str(n): make(n) for n in (0, ROUNDS)}, SNRS_DB, args.slots
        ).values():
            needed = needed_snr_db(points)
            near = min(points, key=lambda point: abs(point.snr_db - (needed or SNRS_DB[-1])))
            cells += [f"{needed:.2f}" if needed else "out of range", f"{near.cpu_ms_per_frame:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
