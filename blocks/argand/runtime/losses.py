"""How a loss of packets is described, wherever in the receiver it happens."""

from enum import StrEnum
from typing import NamedTuple, Self


class Cause(StrEnum):
    """Why packets are absent. Each value follows their count in a message."""

    failed = "failed the CRC"
    missing = "missing"
    dropped = "dropped"
    broken = "broken"
    damaged = "with a damaged header"
    unsupported = "in frames that cannot be received"
    doubtful = "in doubt"
    unread = "lost to a slow reader"
    no_samples = "in lost, bad or skipped samples"


class Loss(NamedTuple):
    """Packets that are absent for one cause.

    Attributes:
        packets: how many; 0 for `no_samples`, which may have held any number.
        first_sample, last_sample: where, counted as a packet's `sample` is.
        frames: the first and last frame numbers, where they are known.
    """

    cause: Cause
    packets: int
    first_sample: int
    last_sample: int
    frames: tuple[int, int] | None = None

    def through(self, later: Self) -> Self:
        """One loss that stands for this and a later one."""
        numbers = [*(self.frames or ()), *(later.frames or ())]
        return self._replace(
            packets=self.packets + later.packets,
            last_sample=later.last_sample,
            frames=(numbers[0], numbers[-1]) if numbers else None,
        )


class Losses(dict[Cause, Loss]):
    """The losses between two packets: one for each cause, however many there were."""

    def add(self, loss: Loss) -> None:
        """Take in a loss that is later than those so far."""
        earlier = self.get(loss.cause)
        self[loss.cause] = earlier.through(loss) if earlier else loss

    def packets(self, *causes: Cause) -> int:
        """How many are known to be absent for these causes, or by default for any."""
        return sum(loss.packets for loss in self.values() if not causes or loss.cause in causes)
