"""From named blocks to a running `Flowgraph`, with every mistake reported before it starts."""

import inspect
import math
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from argand.errors import ArgandError, about, check_choice, check_range
from argand.graphs.registry import Maker, check_settings, find_type
from argand.graphs.setup import Reader, Setup, Shared
from argand.graphs.sinks import samples_served
from argand.graphs.stages import fan_out
from argand.io.zeromq.ipc import claim_path
from argand.outputs import check_outputs
from argand.runtime.load import LoadShedder
from argand.runtime.scheduler import LATENCY_S, MAX_LATENCY_MS, MAX_THREADS
from argand.settings import nearest
from argand.stream import Block, Flowgraph, Source
from argand.stream.meters import PacketMeter, SampleMeter
from argand.waveform import Waveform, load_waveform

_ALWAYS_BOUND = fan_out, samples_served


@dataclass(eq=False)
class _Node:
    name: str
    maker: Any
    settings: dict[str, Any]
    setup: Setup
    feed: "_Node | None" = None
    chain: list[Any] = field(default_factory=list)

    def upstream(self) -> Iterator["_Node"]:
        if self.feed:
            yield self.feed
            yield from self.feed.upstream()

    def feed_of(self, kind: str) -> "_Node | None":
        """The last block to give this kind on the way here."""
        readers = (step for step in (self, *self.upstream()) if step.setup.fed == kind)
        return next((reader.feed for reader in readers), None)

    def offers(self) -> list[str]:
        """The kinds that a reader may take from this block. Estimates count as frames too."""
        return self.maker.gives + ["frames"] * ("estimates" in self.maker.gives)

    def bound_urls(self) -> list[str]:
        """The addresses that it will bind."""
        bind = inspect.signature(self.maker).parameters.get("bind")
        binds = self.settings.get("bind", bind.default if bind else self.maker in _ALWAYS_BOUND)
        urls = self.settings.get("url", []) if binds else []
        return [urls] if isinstance(urls, str) else urls


class Graph:
    """A tree of blocks that one source feeds. A graph runs only once.

    Args:
        waveform: a preset's name, a TOML file or a `Waveform`.
        device: `auto`, `cpu` or `cuda`.
        threads: how many process the signal; by default every core, or one fewer when live.
        latency_ms: how long a live source's samples are batched.
        max_delay_ms: the delay at which live frames are dropped. By default, nothing is dropped if
            the sender can be made to wait.
        path: the flowgraph file, if any. The blocks' paths are relative to its folder.
        kept: a cache of loaded receivers, which graphs of one `Waveform` object may share.

    Attributes:
        samples, packets, load: the counters of samples, packets and shed work, where they apply.
    """

    def __init__(
        self,
        waveform: str | Path | Waveform | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        latency_ms: float = 1e3 * LATENCY_S,
        max_delay_ms: float | None = None,
        path: Path | None = None,
        kept: dict[Hashable, Any] | None = None,
    ) -> None:
        check_choice("device", device, ("auto", "cpu", "cuda"))
        check_range("threads", 1 if threads is None else threads, 1, MAX_THREADS)
        check_range("latency_ms", latency_ms, 0, MAX_LATENCY_MS)
        self.load = LoadShedder()
        self._path = path
        self._is_patient = max_delay_ms is None
        if max_delay_ms is not None:
            check_range("max_delay_ms", max_delay_ms, 1, math.inf)
            self.load.max_delay_s = max_delay_ms / 1e3
        folder = path.parent if path else Path()
        kept = {} if kept is None else kept
        self._shared = Shared(waveform, device, threads, latency_ms / 1e3, self.load, folder, kept)
        self.samples: SampleMeter | None = None
        self.packets: PacketMeter | None = None
        self._nodes: dict[str, _Node] = {}
        self._flow: Flowgraph | None = None

    def __getitem__(self, name: str) -> Any:
        """A block, once the graph is built."""
        return self._nodes[name].chain[-1]

    @property
    def source(self) -> Source:
        """The first block, once the graph is built."""
        return self[next(iter(self._nodes))]

    @property
    def urls(self) -> dict[str, str]:
        """Where its sinks send, and a source that binds listens, once the graph is built."""
        return {name: self[name].url for name in self._nodes if getattr(self[name], "url", None)}

    @property
    def slowly_read(self) -> dict[str, Block]:
        """The sinks that have dropped something, as their readers did not take it."""
        return {name: self[name] for name in self._nodes if getattr(self[name], "unread", 0)}

    @property
    def counts(self) -> dict[str, int]:
        """What its blocks have counted besides, such as bad grants."""
        return {name: n for counter in self._shared.counters for name, n in counter().items()}

    def add(
        self,
        kind: str | Maker,
        name: str | None = None,
        feed: str | None = None,
        /,
        **settings: Any,
    ) -> "Graph":
        """Add a block. Its input is `feed`, or the latest block with a matching output."""
        name = name or (kind if isinstance(kind, str) else kind.__name__)
        with about(f"block {name}"):
            if name in self._nodes:
                raise ArgandError("that name is taken")
            maker = find_type(kind) if isinstance(kind, str) else kind
            node = _Node(name, maker, check_settings(maker, settings), Setup(self._shared))
            if node.maker.takes:
                self._wire(node, feed)
            elif feed or self._nodes:
                raise ArgandError("it is a source; a graph has one, which comes first")
        self._nodes[name] = node
        return self

    def check(self) -> None:
        """Refuse a graph with fewer than two blocks, or with an output that nothing reads."""
        if len(self._nodes) < 2:
            raise ArgandError("a graph needs a source and at least one more block")
        for node in self._nodes.values():  # packets are counted, so they need no reader
            if node.maker.gives not in ([], ["packets"]) and not node.setup.readers:
                raise ArgandError(f"block {node.name}: nothing reads its {node.maker.gives[0]}")

    def build(self, force: bool = False) -> Flowgraph:
        """Open inputs and bind sockets. `force` lets outputs replace files that are not inputs."""
        if self._flow:
            return self._flow
        self.check()
        first, *rest = self._nodes.values()
        with ExitStack() as opened:
            self._open_source(first, force)
            # Sinks are quick to make and to check, while the stages take seconds to import.
            for node in sorted(rest, key=lambda node: bool(node.maker.gives)):
                for block in self._make(node, force):
                    opened.callback(block.close, True)
                    opened.callback(block.interrupt)
                blocks = [b for other in rest for b in (*other.chain, *other.setup.taps.values())]
                files = [path for block in blocks for path in block.files]
                check_outputs(files, self._shared.inputs, force)
            opened.pop_all()
        self._flow = Flowgraph(self.source, self._shared.latency_s)
        self._connect(self._flow, rest)
        return self._flow

    def prepare(self, warm_up: bool = True) -> None:
        """Compile kernels, so that no live source has to wait for one.

        Without `warm_up`, each is compiled only if and when the signal needs it.
        """
        self.build()
        shared = self._shared
        steps = [*reversed(shared.warm_ups)] * warm_up + shared.before_start  # which start clocks
        shared.warm_ups, shared.before_start = [], []
        for step in steps:
            step()

    def run(self) -> None:
        """Run until the source ends. An error or Ctrl-C is raised once every output is closed.

        So is `LeftOut`, if a `payload-file` lacks packets.
        """
        self.prepare()
        with ExitStack() as endings:
            for ending in reversed(self._shared.after_end):
                endings.callback(ending)
            try:
                self.build().run()
            except Exception:
                endings.pop_all()
                raise

    def _wire(self, node: _Node, feed: str | None) -> None:
        takes = node.maker.takes
        if feed is not None and feed not in self._nodes:
            hint = nearest(feed, self._nodes, "blocks")
            raise ArgandError(f"its input {feed!r} is not a block before it; {hint}")
        for candidate in [self._nodes[feed]] if feed else reversed(self._nodes.values()):
            if kinds := [kind for kind in takes if kind in candidate.offers()]:
                node.feed = candidate
                node.setup.fed = kinds[0]
                node.setup.upstream = candidate.setup.upstream | {kinds[0]}
                candidate.setup.readers.append(Reader(node.maker, kinds[0]))
                return
        given = " or ".join(self._nodes[feed].maker.gives) if feed else ""
        problem = f"{feed} gives {given or 'nothing'}" if feed else "no block before it gives any"
        raise ArgandError(f"it takes {' or '.join(takes)}, but {problem}")

    def _open_source(self, node: _Node, force: bool) -> None:
        shared = self._shared
        shared.inputs += filter(None, [self._path])
        (source,) = self._make(node, force)
        if shared.waveform is not None and not isinstance(shared.waveform, Waveform):
            shared.waveform = load_waveform(shared.waveform, source.sample_rate_hz)
        shared.source = source
        if source.holds_back and self._is_patient:
            self.load.max_delay_s = math.inf
        shared.inputs += source.files
        shared.inputs += shared.waveform.files if shared.waveform else ()

    def _make(self, node: _Node, force: bool) -> list[Any]:
        blocks = [block for earlier in node.upstream() for block in reversed(earlier.chain)]
        node.setup.feed = blocks[0] if node.feed and node.feed.chain else None
        node.setup.antennas = next((block.antennas for block in blocks if block.antennas), None)
        setup = {"setup": node.setup} if "setup" in inspect.signature(node.maker).parameters else {}
        with self._about(node):
            for url in node.bound_urls():
                claim_path(url, self._shared.inputs, force)
            made = node.maker(**setup, **node.settings)
        node.chain = made if isinstance(made, list) else [made]
        self._shared.tapped |= node.setup.taps.keys()
        return node.chain

    def _about(self, node: _Node) -> AbstractContextManager[None]:
        return about(f"{self._path}: block {node.name}") if self._path else nullcontext()

    def _connect(self, flow: Flowgraph, nodes: list[_Node]) -> None:
        decoder = next((node for node in nodes if node.maker.gives == ["packets"]), None)
        if decoder:
            self.packets = PacketMeter(decoder.setup.loss_tracker())
        counted = None
        self._connect_lookouts(flow, next(iter(self._nodes.values())))
        for node in nodes:
            assert node.feed
            flow.connect(node.feed.chain[-1], *node.chain)
            self._connect_lookouts(flow, node)
            for kind, tap in node.setup.taps.items():
                if feed := node.feed_of(kind):
                    flow.connect(feed.chain[-1], tap)
            if node.setup.fed == "samples":  # what a sink has taken, if it says, is the truest
                metered = node if node.chain[-1].passes_samples else node.feed
                counted = metered.chain[-1]
        if counted:
            self.samples = SampleMeter()
            flow.connect(counted, self.samples)
        if decoder and self.packets:
            flow.connect(decoder.chain[-1], self.packets)

    def _connect_lookouts(self, flow: Flowgraph, feed: _Node) -> None:
        """Readers get each item in the order of their joining, so call this before any other."""
        for node in self._nodes.values():
            for kind, lookout in node.setup.lookouts:
                if node.feed_of(kind) is feed:
                    flow.connect(feed.chain[-1], lookout)
