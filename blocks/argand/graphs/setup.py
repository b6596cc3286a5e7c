"""What makes something a block type, and what it is told of its place in a graph."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from argand.errors import ArgandError, check_choice
from argand.runtime.items import CONTENT_AXES
from argand.runtime.load import LoadShedder
from argand.stream import Block, Source
from argand.stream.headers.packets import HeaderTracker
from argand.stream.meters import Tap
from argand.stream.tracking import LossTracker
from argand.stream.transmitting import Transmitter
from argand.stream.uplink.packets import BlockTracker
from argand.waveform import Waveform, load_waveform
from argand.waveform.headers import HeaderWaveform
from argand.waveform.nr.scheduled import NrCell

KINDS = ("payloads", "samples", "frames", "estimates", "symbols", "packets")
"""What an edge can carry. Estimates are frames that have a channel."""
_FRAME_KINDS = ("frames", "estimates", "symbols")
_Made = TypeVar("_Made")
_Maker = TypeVar("_Maker", bound=Callable[..., Any])


def block_type(*, takes: str = "", gives: str = "") -> Callable[[_Maker], _Maker]:
    """Mark a class or function as a block type. It makes a `Source`, a `Block` or a list of blocks.

    Its parameters are the block's settings, except that one named `setup` receives a `Setup`.

    Args:
        takes, gives: the kinds of its input and output, separated by spaces. They are payloads,
            samples, frames, estimates, symbols and packets. A source takes none; a sink gives none.
    """

    def mark(maker: Any) -> Any:
        maker.takes, maker.gives = takes.split(), gives.split()
        for kind in maker.takes + maker.gives:
            check_choice("what a block takes or gives", kind, KINDS)
        return maker

    return mark


def edit_times(files: Iterable[Path]) -> list[int | None]:
    """What changes when one of these files does, so that what was read from it is read again."""
    return [file.stat().st_mtime_ns if file.exists() else None for file in files]


@dataclass
class Shared:
    """What all blocks of a graph have in common."""

    waveform: str | Path | Waveform | None
    device: str
    threads: int | None
    latency_s: float
    load: LoadShedder
    folder: Path
    kept: dict[Hashable, Any]
    transmitter: Transmitter | None = None
    wants_channel: bool = False
    tapped: set[str] = field(default_factory=set)  # the kinds that some sink taps
    source: Source = field(default_factory=Source)
    inputs: list[Path] = field(default_factory=list)
    for_gpu: list[Callable[[], object]] = field(default_factory=list)  # if samples will go to one
    counters: list[Callable[[], dict[str, int]]] = field(default_factory=list)  # for the status
    explainers: list[Callable[[], str]] = field(default_factory=list)  # of why nothing decodes
    warm_ups: list[Callable[[], object]] = field(default_factory=list)  # which compile kernels
    before_start: list[Callable[[], object]] = field(default_factory=list)
    after_end: list[Callable[[], object]] = field(default_factory=list)

    def keep(self, make: Callable[..., _Made], *arguments: Hashable, version: object = 0) -> _Made:
        """make(*arguments), made once for all graphs that share `kept`. It must hold no stream.

        It is made again if its `version` has changed.
        """
        entry = self.kept.get(key := (make, arguments))
        if entry is None or entry[0] != version:
            entry = self.kept[key] = version, make(*arguments)
        return entry[1]


class Reader(NamedTuple):
    """A downstream block: its type, and the kind of item that it takes."""

    maker: Any
    kind: str


@dataclass
class Setup:
    """What a block type is told of its place in a graph.

    Attributes:
        graph: `graph.before_start` takes preparations, which run once all has been checked.
            `graph.after_end` takes what should follow a run that had no error.
        fed, feed: the kind of its input, and, except for a sink, the block that gives it.
        antennas: how many that input has, where it is known.
        upstream: the kinds that pass on their way here.
        readers: the type of each block that reads this one, and the kind that it takes.
        taps: blocks that also want to see the last of a kind in `upstream`.
        lookouts: such blocks that are inline, see each item before its readers do, and take frames
            raw or not.
    """

    graph: Shared
    fed: str = ""
    feed: Source | Block | None = None
    antennas: int | None = None
    upstream: set[str] = field(default_factory=set)
    readers: list[Reader] = field(default_factory=list)
    taps: dict[str, Block] = field(default_factory=dict)
    lookouts: list[tuple[str, Block]] = field(default_factory=list)

    @property
    def waveform(self) -> Waveform:
        """The graph's waveform. It is an error to ask if there is none."""
        if self.graph.waveform is None:
            raise ArgandError("it needs a waveform, and the graph has none")
        if isinstance(self.graph.waveform, Waveform):
            return self.graph.waveform
        return load_waveform(self.graph.waveform)

    def fixed_waveform(self, block_type: str) -> Waveform:
        """The same, for a type of block that takes neither grants nor headers."""
        waveform = self.waveform
        waveform.require_fixed_format(block_type)
        return waveform

    def feeds_only(self, kind: str, *makers: Any) -> bool:
        """Whether nothing but blocks of these types will see its output of this kind."""
        return kind not in self.graph.tapped and all(each.maker in makers for each in self.readers)

    def ask_for_channel(self) -> None:
        """Have the `Symbols` that come here hold their channel. Only a sink may ask."""
        if not self.upstream & {"frames", "estimates"}:
            raise ArgandError("it needs the channel, and these symbols come without their frames")
        self.graph.wants_channel = True

    def sample_axes(self, content: str) -> int:
        """Ask for this content of `Symbols`. Returns how many of its last axes make one sample.

        That is none for soft bits, and wherever frames differ in their streams.
        """
        check_choice("content", content, CONTENT_AXES)
        if content == "channel":
            self.ask_for_channel()
        is_varied = self.graph.waveform is not None and self.waveform.varies_by
        return 0 if is_varied else {"llrs": 0, "symbols": 1, "channel": 2}[content]

    def loss_tracker(self) -> LossTracker:
        """A tracker for the packets here, which is shown all that is lost on their way."""
        waveform = None if self.graph.waveform is None else self.waveform
        tracker: LossTracker
        if isinstance(waveform, HeaderWaveform):
            tracker = HeaderTracker(waveform.frame_numbers)
        elif isinstance(waveform, NrCell):
            tracker = BlockTracker()
        else:
            tracker = LossTracker(waveform, self.graph.source.whole)
        found = next((kind for kind in _FRAME_KINDS if kind in self.upstream), "")
        self.lookouts += [("samples", Tap(tracker.see_samples)), (found, Tap(tracker.see_frames))]
        self.graph.load.watchers.append(tracker.see_loss)
        return tracker

    def path(self, name: str) -> Path:
        """Resolve a path setting. Those in a flowgraph file are relative to its folder."""
        if "\0" in name:
            raise ArgandError(f"the path {name!r} has a NUL character")
        return self.graph.folder / os.path.expanduser(name)  # noqa: PTH111 (Path raises for ~typo)

    def input(self, name: str) -> Path:
        """Resolve the path of a file that is read, and note that no output may replace it."""
        self.graph.inputs.append(self.path(name))
        return self.path(name)
