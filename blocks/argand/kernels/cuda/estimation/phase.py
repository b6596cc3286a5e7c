"""The twin of `PhaseTracker`, on soft decisions or on the pilots among the data."""

from collections.abc import Callable, Iterator
from typing import Any

from argand.kernels.cuda.algebra import ranked
from argand.kernels.cuda.estimation.noise import (
    antenna_pairs,
    store_scatter,
    update_noise,
    whiten_channel,
    whiten_grids,
)
from argand.kernels.cuda.language import Kernel
from argand.kernels.cuda.sites import sites
from argand.kernels.cuda.slots import Step, c64, f32
from argand.kernels.cuda.values import Int, unit, where
from argand.kernels.lanes import Complex, Lanes, total
from argand.kernels.traced.equations import Equations
from argand.kernels.traced.fitting import symbol_equations
from argand.kernels.traced.lmmse import solve
from argand.phy.estimation.basis import TIME_ORDERS
from argand.phy.estimation.phase import MOST_COSINES, WALKS

_PRIOR_INFORMATION = 0.5


def sum_tracking_pilots(k: Kernel, w: Any, streams: int) -> None:
    """Fill `phase_sums` as the traced `decide` does, but from the pilots among the data."""
    for site, work in sites(k, w, w.fresh, w.size.symbol, w.size.bin):
        known = [work.known.planar[site.row, s, :] for s in range(streams)]
        equations = symbol_equations(site, work, streams).times(known)
        for place, value in equations.scaled(work.tracking_bins[:]).packed():
            work.phase_sums.accumulate(value, site.frame, site.row, *place)


def measure_phases(k: Kernel, w: Any, streams: int, frames: str) -> None:
    """Regress each symbol's residual on the streams' signals: apart, and all together."""
    for f, t in k.warps(getattr(w, frames), w.size.symbol):

        def summed(row: int, column: int) -> Lanes:
            return k.warp_sum(w.phase_sums[f, t, row, column, n] for n in k.lanes(w.size.warp))

        gram = [
            [Complex(summed(s, u), summed(u, s) if u < s else k.real(0)) for u in range(s + 1)]
            for s in range(streams)
        ]
        signals = [
            k.sum(gram[s][u] if u <= s else gram[u][s].conj() for u in range(streams))
            for s in range(streams)
        ]
        matched = [
            Complex(summed(s, streams), summed(s, streams + 1)) - signals[s] for s in range(streams)
        ]
        moves, variances = solve(Equations(gram, matched), [k.real(_PRIOR_INFORMATION)] * streams)
        shared_var = 1 / (total(each.re for each in signals).at_least(0) + _PRIOR_INFORMATION)
        moves.append(k.sum(matched).scaled(shared_var))
        with k.when(~k.lane):
            for n, (move, variance) in enumerate(zip(moves, [*variances, shared_var], strict=True)):
                w.moved[f, n, t], w.moved_var[f, n, t] = move, variance.at_least(1e-12)


def _smoother(k: Kernel, w: Any) -> Callable[..., Iterator[tuple[Int, Complex]]]:
    """The twin of `PhaseTracker.smooth`, for one block. It yields each symbol and its value."""
    spectrum, costs = k.shared(c64, MOST_COSINES), k.shared(f32, WALKS)
    symbols, cosines = w.cosines.shape

    def smooth(measured: Callable[[Int], Complex], error_var: Lanes) -> Iterator:
        for n in k.threads(cosines):
            spectrum[n] = k.sum(measured(t).scaled(w.cosines[t, n]) for t in k.range(symbols))
        for walk in k.threads(WALKS):
            pairs = ((spectrum[n], w.walks[walk, n] + error_var) for n in k.range(cosines))
            costs[walk] = k.sum(z.power() / variance + variance.log() for z, variance in pairs)
        least = costs[0] - k.sum((costs[0] - costs[n] for n in k.range(WALKS)), Lanes.at_least)
        for n in k.threads(cosines):
            odds = (((least - costs[walk]).exp(), w.walks[walk, n]) for walk in k.range(WALKS))
            gain, weight = k.sum((each * walk / (walk + error_var), each) for each, walk in odds)
            spectrum[n] = spectrum[n].scaled(gain / weight)
        for t in k.threads(symbols):
            yield t, k.sum(spectrum[n].scaled(w.cosines[t, n]) for n in k.range(cosines))

    return smooth


def smooth_phases(k: Kernel, w: Any, frames: str) -> None:
    """Rotate `phase`. A block has one stream, and smooths the shared part for itself."""
    symbols, together, smooth = w.size.symbol, w.size.stream, _smoother(k, w)
    for f, s in k.blocks(getattr(w, frames), w.size.stream):
        shared_var = ranked(k, lambda t: w.moved_var[f, together, t], symbols, symbols // 2 + 1)
        for t, move in smooth(lambda t: w.moved[f, together, t], shared_var):
            w.shared_move[f, s, t] = move
        own_var = ranked(k, lambda t: w.moved_var[f, s, t], symbols, (symbols + 1) // 2)
        for t, move in smooth(lambda t: w.moved[f, s, t] - w.shared_move[f, s, t], own_var):
            rotation = k.complex(1) + w.shared_move[f, s, t] + move
            w.phase.planar[f, s, t] = unit(rotation * w.phase.planar[f, s, t])


def scatter_tracking_pilots(k: Kernel, w: Any) -> None:
    """Their misfit on each symbol, and a last term for the noise that the other pilots showed."""
    size = w.size
    for f, term, r, q in antenna_pairs(k, w, w.fresh, size.symbol + 1):
        t = term.at_most(size.symbol - 1)

        def misfit(rx: Int, n: Int) -> Complex:
            return w.white.planar[f, t, rx, n] - k.sum(
                w.parts.planar[f, v, s, rx, n].scaled(w.in_time[0, s, t, v])
                * (w.known.planar[t, s, n] * w.phase.planar[f, s, t])
                for s in k.range(size.stream)
                for v in k.range(w.orders[0])
            )

        def product(n: Int) -> Complex:
            noise_var = 1 + k.sum(
                w.in_time[0, s, t, v] ** 2 * w.errors[f, v, s, n]
                for s in k.range(size.stream)
                for v in range(TIME_ORDERS)
            )
            weight = w.tracking_bins[n] * w.tracking_rows[t] / noise_var
            earlier = k.complex(r.equals(q) * w.noise_samples[0] / size.bin)
            return where(term > t, earlier, (misfit(r, n) * misfit(q, n).conj()).scaled(weight))

        store_scatter(k, w, (f, term, r, q), map(product, k.threads(size.bin)))


def measure_tracking_noise(k: Kernel, w: Any) -> None:
    """From `scatter_tracking_pilots`."""
    for f in k.blocks(w.fresh):
        update_noise(k, w, f, w.size.symbol + 1, w.noise_samples[0] + w.size.tracking_elements)


def following_steps(streams: int, frames: str) -> tuple[Step, ...]:
    """From `phase_sums` to `phase`, for one list of frames."""
    return Step(measure_phases, (streams, frames)), Step(smooth_phases, (frames,))


def tracking_steps(streams: int) -> tuple[Step, ...]:
    """Track the phase on any pilots among the data, whose misfit joins the noise."""
    return (
        Step(whiten_grids, ("fresh",)),
        Step(sum_tracking_pilots, (streams,)),
        *following_steps(streams, "fresh"),
        Step(scatter_tracking_pilots),
        Step(measure_tracking_noise),
        Step(whiten_channel, ("fresh",)),
    )
