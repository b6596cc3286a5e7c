"""Which of a slot's grants are received together, and the format that they then have."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np

from argand.waveform.constellation import Constellation
from argand.waveform.format import FrameFormat, UserFormat
from argand.waveform.joint import JointFormat, Patch, Share
from argand.waveform.layout import MAX_STREAMS, FrameLayout
from argand.waveform.nr.carrier import BLOCK_BINS, Carrier, centred_layout
from argand.waveform.nr.dmrs import Dmrs
from argand.waveform.nr.pusch import Pilots, Pusch, symbols_of


def collide(one: Pusch, other: Pusch) -> bool:
    """Whether two grants have any element in common."""
    ours, theirs = one.pilots.symbols, other.pilots.symbols
    return _share_blocks(one, other) and ours.start < theirs.stop and theirs.start < ours.stop


def _share_blocks(one: Pusch, other: Pusch) -> bool:
    return one.grant.shares_blocks(other.grant)


def _are_orthogonal(one: Pusch, other: Pusch) -> bool:
    """Whether their pilots keep clear of each other's data, and can be told apart."""
    ours, theirs = one.pilots, other.pilots
    if ours.pilot_symbols != theirs.pilot_symbols or set(ours.ports) & set(theirs.ports):
        return False
    if _pattern_keys(ours.dmrs) != _pattern_keys(theirs.dmrs):
        return False
    return not ours.groups & theirs.groups or _sequence_keys(one) == _sequence_keys(other)


def _pattern_keys(dmrs: Dmrs) -> tuple[int, int, int]:
    return dmrs.dmrs_type, dmrs.dmrs_length, dmrs.cdm_groups_without_data


def _sequence_keys(pusch: Pusch) -> tuple:
    pilots = pusch.pilots
    if pilots.papr_group is None:
        return pilots.dmrs.dmrs_scrambling_id, pilots.dmrs.dmrs_nscid
    return pilots.papr_group, pusch.grant.rb_start, pusch.grant.rb_count


def clusters(puschs: Sequence[Pusch], users: Sequence[int], antennas: int) -> list[list[int]]:
    """Group some `users` of a slot, so that those who collide are together wherever they can be.

    They cannot if their pilots are not orthogonal, or their layers outnumber the antennas.
    """
    groups = [[user] for user in users]
    for one, other in combinations(users, 2):
        if collide(puschs[one], puschs[other]):
            ours, theirs = (next(g for g in groups if user in g) for user in (one, other))
            if ours is not theirs and _fit_together([puschs[n] for n in ours + theirs], antennas):
                ours += theirs
                groups.remove(theirs)
    return groups


def _fit_together(puschs: list[Pusch], antennas: int) -> bool:
    sharing = (pair for pair in combinations(puschs, 2) if _share_blocks(*pair))
    most_layers = max(
        sum(len(each.pilots.ports) for each in puschs if each.bins.start <= edge < each.bins.stop)
        for edge in (pusch.bins.start for pusch in puschs)
    )
    return most_layers <= min(antennas, MAX_STREAMS) and all(_are_orthogonal(*p) for p in sharing)


class Member(NamedTuple):
    """What a cluster's format needs of one user. `blocks` count from the cluster's lowest."""

    pilots: Pilots
    blocks: range
    bits: int


def cluster_format(carrier: Carrier, puschs: Sequence[Pusch]) -> tuple[JointFormat, int]:
    """That of a cluster, and the carrier's subcarrier from which its patches count."""
    lowest = min(pusch.grant.rb_start for pusch in puschs)
    members = tuple(
        Member(
            pilots,
            range(grant.rb_start - lowest, grant.rb_start - lowest + grant.rb_count),
            codeword.block.bits_per_symbol,
        )
        for grant, pilots, codeword, _ in puschs
    )
    make = _lone_format if len(members) == 1 else _shared_format
    return make(carrier.fft_size, carrier.guard_samples, members), BLOCK_BINS * lowest


def joint_format(fft_size: int, guard_samples: int, members: tuple[Member, ...]) -> JointFormat:
    """Cut the members' resource blocks into patches, wherever one begins or ends."""
    edges = sorted({edge for each in members for edge in (each.blocks.start, each.blocks.stop)})
    patches: list[Patch] = []
    shares: list[list[Share]] = [[] for _ in members]
    for first, end in pairwise(edges):
        users = tuple(n for n, member in enumerate(members) if first in member.blocks)
        sending = tuple((members[n].pilots, members[n].bits) for n in users)
        frame_format, symbols, is_sent = _patch_format(
            fft_size, guard_samples, sending, end - first
        )
        for n, user in zip(users, frame_format.users, strict=True):
            share = Share(len(patches), user.streams)
            if members[n].blocks != range(first, end) or members[n].pilots.symbols != symbols:
                share = _part_of(share, members[n], frame_format.layout, symbols, range(first, end))
            shares[n].append(share)
        bins = slice(BLOCK_BINS * first, BLOCK_BINS * end)
        patches.append(
            Patch(frame_format, slice(symbols.start, symbols.stop), bins, users, is_sent)
        )
    return JointFormat(tuple(patches), tuple(map(tuple, shares)))


_lone_format = lru_cache(1024)(joint_format)
_shared_format = lru_cache(64)(joint_format)  # these hold long indices, and seldom recur


def _part_of(
    share: Share, member: Member, layout: FrameLayout, symbols: range, blocks: range
) -> Share:
    """The share of a member who has only some of a patch's symbols, or more than its blocks."""
    by_symbol = layout.data.sum(1)
    before, after = (
        edge - symbols.start for edge in (member.pilots.symbols.start, member.pilots.symbols.stop)
    )
    counts = by_symbol[before:after]
    places = np.arange(counts.sum())
    # On each symbol, its elements on the lower and the higher blocks are skipped.
    per_block = counts // len(blocks)
    skipped = (per_block.cumsum() - per_block) * (len(member.blocks) - len(blocks))
    skipped += per_block * (blocks.start - member.blocks.start)
    elements = places + np.repeat(skipped, counts)
    return share._replace(elements=elements, places=places + by_symbol[:before].sum())


@lru_cache(1024)
def _patch_format(
    fft_size: int, guard_samples: int, sending: tuple[tuple[Pilots, int], ...], blocks: int
) -> tuple[FrameFormat, range, np.ndarray | None]:
    """Its format, its symbols, and `Patch.is_sent`."""
    all_pilots = [pilots for pilots, _ in sending]
    symbols = symbols_of(all_pilots)
    ports = tuple(port for pilots in all_pilots for port in pilots.ports)
    rows = tuple(symbol - symbols.start for symbol in all_pilots[0].pilot_symbols)
    shape = fft_size, guard_samples, len(symbols), blocks
    layout = _patch_layout(_pattern_keys(all_pilots[0].dmrs), ports, rows, *shape)
    edges = pairwise(accumulate((len(pilots.ports) for pilots in all_pilots), initial=0))
    users = (
        UserFormat(range(*streams), Constellation(bits))
        for streams, (_, bits) in zip(edges, sending, strict=True)
    )
    is_sent = np.array([np.isin(symbols, each.symbols) for each in all_pilots for _ in each.ports])
    patch_format = FrameFormat(layout, tuple(users), is_single=True)
    return patch_format, symbols, None if is_sent.all() else is_sent


@lru_cache(256)
def _patch_layout(
    pattern_keys: tuple[int, int, int],
    ports: tuple[int, ...],
    rows: tuple[int, ...],
    fft_size: int,
    guard_samples: int,
    symbols: int,
    blocks: int,
) -> FrameLayout:
    """It is the same wherever a patch lies in the slot, so the receiver's tables are too."""
    dmrs_type, length, groups = pattern_keys
    dmrs = Dmrs(dmrs_type=dmrs_type, dmrs_length=length, cdm_groups_without_data=groups)
    known, data = dmrs.pattern(ports, rows, symbols, BLOCK_BINS * blocks)
    return centred_layout(known, data, fft_size, np.full(symbols, guard_samples))
