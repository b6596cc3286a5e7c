"""The trained parts of a receiver, as one module that is saved and loaded whole."""

from collections.abc import Callable, Mapping
from functools import partial

import msgspec
from torch import nn

from argand.errors import ArgandError, check_range
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.real_ep import RealEpDetector
from argand.phy.estimation.beams import BeamNetwork
from argand.phy.estimation.denoising import Cnn, Denoiser, DenoisingEstimator, Mlp
from argand.phy.estimation.kernel_estimator import KernelEstimator, SpectrumNetwork
from argand.phy.hardware.amplifier import AmplifierNetwork
from argand.waveform import FrameLayout

Classes = Mapping[str, Callable[..., nn.Module]]
"""Networks by name. Each is made with no argument, or with `width` if the design has one."""

PARTS = "estimator", "detector", "amplifier", "beams"
_ESTIMATORS: Classes = {
    "kernel": SpectrumNetwork,
    "mlp": Mlp,
    "cnn": Cnn,
    "real-mlp": partial(Mlp, real=True),
    "real-cnn": partial(Cnn, real=True),
}
_DETECTORS: Classes = {"ep": LearnedEpDetector, "real-ep": RealEpDetector}


class Design(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each network is one of ours, or the name of a user's class. `width` is the estimator's.

    An end-to-end `network` takes the place of the estimator and the detector.
    """

    estimator: str = "kernel"
    detector: str = "ep"
    width: int | None = None
    network: str | None = None


class Networks(nn.Module):
    """The networks that a `Design` names, and the rest of `PARTS`, untrained.

    `user_classes` holds any networks that it names which are not built in.
    """

    def __init__(self, design: Design, user_classes: Classes | None = None) -> None:
        super().__init__()
        self.design = design
        options = {}
        if design.width is not None:
            check_range("the width", design.width, 2, 2048)
            options["width"] = design.width
        estimator = _make(
            "estimator", design.estimator, {**(user_classes or {}), **_ESTIMATORS}, options
        )
        self.estimator = estimator if design.estimator == "kernel" else Denoiser(estimator)
        self.detector = _make(
            "detector", design.detector, {**(user_classes or {}), **_DETECTORS}, {}
        )
        self.amplifier = AmplifierNetwork()
        self.beams = BeamNetwork()
        self.network = None
        if design.network is not None:
            self.network = _make("network", design.network, user_classes or {}, {})

    def estimator_for(self, layout: FrameLayout) -> nn.Module:
        """A channel estimator for this layout, which shares this module's network."""
        kind = KernelEstimator if self.design.estimator == "kernel" else DenoisingEstimator
        return kind(layout, self.estimator)


def _make(role: str, name: str, classes: Classes, options: dict[str, int]) -> nn.Module:
    if name not in classes:
        known = f"none of {', '.join(classes)}" if classes else "not built in"
        raise ArgandError(
            f"the {role} {name!r} is {known}; "
            "if it is a class of your own, give its file with --code"
        )
    try:
        return classes[name](**options)
    except TypeError as error:
        raise ArgandError(f"cannot make the {role} {name}: {error}") from None
