"""The frame message: a JSON header, and then one part for each array. See docs/frame-message.md."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from argand.errors import ArgandError, Misfit
from argand.fec import Decoded
from argand.stream import Frames, Symbols
from argand.waveform import Waveform
from argand.waveform.layout import MAX_ANTENNAS

VERSION = 1
_MAX_HEADER_BYTES = 2**24
_MAX_FRAMES = 4096
_SENT_BYTES = 2**25
_DTYPES = {
    "grid": "<c8",
    "channel": "<c8",
    "channel_var": "<f4",
    "noise_cov": "<c8",
    "symbols": "<c8",
    "error_var": "<f4",
    "llr": "<f4",
}
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Version(msgspec.Struct):
    argand_frames: int


class _Decoded(msgspec.Struct):
    payloads: list[bytes]
    right: list[list[bool]]


class _Header(_Version, omit_defaults=True, forbid_unknown_fields=True):
    arrays: dict[str, Annotated[list[_Count], msgspec.Meta(min_length=1, max_length=5)]]
    sample: list[Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]] | None = None
    cfo_hz: list[float] | None = None
    number: list[_Count | None] | None = None
    snr_db: list[float] | None = None
    rounds: list[_Count] | None = None
    decoded: list[_Decoded] = []
    derotated: bool = False
    live: bool = False


def pack_frames(item: Frames | Symbols) -> Iterator[list[Any]]:
    """Yield frame messages, each as a list of its parts. A large batch takes several."""
    facts: dict[str, Any] = {"sample": item.sample, "cfo_hz": item.cfo_hz, "number": item.number}
    if isinstance(item, Symbols):
        arrays = {"symbols": item.values, "error_var": item.error_var, "llr": item.llr}
        facts |= {"snr_db": item.snr_db, "rounds": item.rounds}
    else:
        tensors = {name: getattr(item, name, None) for name in _DTYPES}
        arrays = {
            name: tensor.numpy(force=True) for name, tensor in tensors.items() if tensor is not None
        }
    frame_bytes = max(array[0].nbytes for array in arrays.values())
    step = max(1, min(_MAX_FRAMES, _SENT_BYTES // frame_bytes))
    for first in range(0, len(item.sample), step):
        some = slice(first, first + step)
        parts = [np.ascontiguousarray(array[some], _DTYPES[name]) for name, array in arrays.items()]
        header = _Header(
            VERSION,
            {name: list(part.shape) for name, part in zip(arrays, parts, strict=True)},
            **{name: column[some] for name, column in facts.items()},
            decoded=[
                _Decoded(user.payloads[some], user.crc_ok[some].tolist())
                for user in getattr(item, "decoded", [])
            ],
            derotated=isinstance(item, Frames),
            live=item.arrived_s is not None,
        )
        yield [msgspec.json.encode(header), *parts]


def unpack_frames(
    parts: Sequence[bytes | memoryview], waveform: Waveform, earlier_frames: int = 0
) -> Frames | Symbols:
    """Check a frame message against the waveform. It gives `Symbols` if it has LLRs.

    A message without sample indices gets those of back-to-back frames, after `earlier_frames`
    others.
    """
    header, arrays = _parse(parts)
    frames = len(next(iter(arrays.values())))
    if not 1 <= frames <= _MAX_FRAMES:
        raise ArgandError(f"a frame message holds {frames} frames, not 1 to {_MAX_FRAMES}")
    for name in ("sample", "cfo_hz", "number", "snr_db", "rounds"):
        if (column := getattr(header, name)) is not None and len(column) != frames:
            raise ArgandError(f"a frame message has {frames} frames, but {len(column)} in {name}")
    counted = range(earlier_frames, earlier_frames + frames)
    facts: dict[str, Any] = {
        "sample": header.sample or [n * waveform.period_samples for n in counted],
        "cfo_hz": header.cfo_hz or [0.0] * frames,
        "number": header.number or [None] * frames,
        "arrived_s": [time.monotonic()] * frames if header.live else None,
    }
    (facts["format"], run), *_ = waveform.runs(facts["number"])
    if run.stop < frames:
        raise ArgandError("the frames of one message must have one format")
    return (_symbols if "llr" in arrays else _frames)(header, arrays, waveform, facts)


def _parse(parts: Sequence[bytes | memoryview]) -> tuple[_Header, dict[str, np.ndarray]]:
    if not parts or len(parts[0]) > _MAX_HEADER_BYTES:
        raise ArgandError("a frame message must start with a JSON header of at most 16 MiB")
    try:
        if (version := msgspec.json.decode(parts[0], type=_Version).argand_frames) != VERSION:
            raise Misfit(f"a frame message has version {version}; this Argand reads {VERSION}")
        header = msgspec.json.decode(parts[0], type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ArgandError(f"a frame message has a bad header: {error}") from None
    if not header.arrays or len(header.arrays) != len(parts) - 1:
        raise ArgandError(
            f"a frame message lists {len(header.arrays)} arrays, and has {len(parts) - 1}"
        )
    arrays = {}
    for (name, shape), part in zip(header.arrays.items(), parts[1:], strict=True):
        if name not in _DTYPES:
            raise ArgandError(f"a frame message has an array {name!r}, not {', '.join(_DTYPES)}")
        dtype = np.dtype(_DTYPES[name])
        if not len(part) or math.prod(shape) * dtype.itemsize != len(part):
            raise ArgandError(f"a frame message's {name} is not {dtype.name} shaped {shape}")
        arrays[name] = np.frombuffer(part, dtype).reshape(shape).copy()
        if not np.isfinite(arrays[name]).all():
            raise ArgandError(f"a frame message's {name} holds NaN or infinite values")
    return header, arrays


def _fitted(arrays: dict[str, np.ndarray], shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Each array at its full shape, as an axis of one stands for any length."""
    fitted = {}
    for name, array in arrays.items():
        if name not in shapes:
            raise ArgandError(f"a frame message cannot have {name} beside {next(iter(shapes))}")
        shape = shapes[name]
        needs_full_shape = name in ("grid", "symbols", "llr")
        if array.shape != shape and (
            needs_full_shape
            or array.ndim != len(shape)
            or any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True))
        ):
            raise ArgandError(
                f"a frame message's {name} is shaped {list(array.shape)}, "
                f"but this waveform needs {list(shape)}"
            )
        fitted[name] = np.require(np.broadcast_to(array, shape), requirements=["C", "W"])
    return fitted


def _frames(
    header: _Header, arrays: dict[str, np.ndarray], waveform: Waveform, facts: dict[str, Any]
) -> Frames:
    import torch

    layout = waveform.layout
    streams = facts["format"].layout.streams
    schedule = waveform.schedule
    frames = len(facts["sample"])
    if "grid" not in arrays or arrays["grid"].ndim != 4:
        raise ArgandError("a frame message needs a grid [frame, rx, symbol, bin]")
    if len(arrays) > 1 and "channel" not in arrays:
        raise ArgandError("a frame message has arrays that only go with a channel")
    if not layout.streams <= (rx := arrays["grid"].shape[1]) <= MAX_ANTENNAS:
        raise ArgandError(
            f"a frame message has {rx} antennas, not {layout.streams} to {MAX_ANTENNAS}"
        )
    for name in arrays.keys() - {"noise_cov"}:
        if arrays[name].shape[-1] == layout.fft_size:
            arrays[name] = arrays[name][..., layout.band]
    if (noise := arrays.get("noise_cov")) is not None and noise.shape[1:] == (1, 1):
        arrays["noise_cov"] = noise * np.eye(rx, dtype=np.complex64)
    face = layout.symbols, len(layout.subcarriers)
    fitted = _fitted(
        arrays,
        {
            "grid": (frames, rx, *face),
            "channel": (frames, rx, streams, *face),
            "channel_var": (frames, streams, *face),
            "noise_cov": (frames, rx, rx),
        },
    )
    if np.min(fitted.get("channel_var", 0)) < 0:
        raise ArgandError("a frame message's channel_var is negative")
    if schedule and not header.derotated:
        if None in facts["number"]:
            raise ArgandError("a frame message needs each slot's number, to know its pilots")
        numbers = np.remainder(facts["number"], len(schedule.starts))
        fitted["grid"] = fitted["grid"] * schedule.rotations[numbers, None].conj()
    facts |= {name: torch.from_numpy(array) for name, array in fitted.items()}
    return Frames(**facts)


def _symbols(
    header: _Header, arrays: dict[str, np.ndarray], waveform: Waveform, facts: dict[str, Any]
) -> Symbols:
    frames = len(facts["sample"])
    streams, bits, elements = facts["format"].llr_shape
    shape = (frames, elements, streams)
    fitted = _fitted(arrays, {"llr": (*shape, bits), "symbols": shape, "error_var": shape})
    if len(fitted) < 3:
        raise ArgandError("a frame message with llr needs symbols and error_var too")
    if header.decoded and [
        ([*map(len, user.payloads)], [*map(len, user.right)]) for user in header.decoded
    ] != [
        ([user.code.payload_bytes] * frames, [user.code.blocks] * frames)
        for user in facts["format"].coded_users
    ]:
        raise ArgandError("a frame message's decoded blocks do not fit this waveform")
    return Symbols(
        **facts,
        values=fitted["symbols"],
        error_var=fitted["error_var"],
        llr=fitted["llr"],
        decoded=[Decoded(user.payloads, np.array(user.right)) for user in header.decoded],
        snr_db=header.snr_db or [0.0] * frames,
        rounds=header.rounds or [0] * frames,
    )
