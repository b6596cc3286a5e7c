"""The compiled LDPC decoder beside Sionna's 20-iteration sum-product decoder, on one thread.

Both decode the same noisy BPSK words. Prints Eb/N0 at 10% block errors, then decoding speed.
"""

import argparse
import timeit
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, stats
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

from argand.fec import LdpcCode
from argand.fec.ldpc_decoder import CHANNEL_LIMIT, STEPS_PER_NAT, LdpcDecoder
from argand.kernels import compiled


class Case(NamedTuple):
    """A base graph, lifting size and code rate, with a range of Eb/N0 around their threshold."""

    graph: int
    z: int
    rate: float
    ebno_span_db: tuple[float, float]


CASES = [
    Case(2, 192, 0.2, (-0.2, 0.7)),
    Case(1, 128, 0.54, (1.0, 1.8)),
    Case(1, 128, 0.88, (3.2, 4.1)),
]


def transmit(code, rate, ebno_db, rng):
    """One word at each Eb/N0: Sionna's encoder, its LLRs, ours, and the bits sent."""
    k = code.info_columns * code.z
    encoder = LDPC5GEncoder(k, round(k / rate), bg=f"bg{code.graph}")
    bits = torch.randint(2, (len(ebno_db), k), generator=rng).float()
    sent = 1 - 2 * encoder(bits)
    variance = 1 / (2 * rate * 10 ** (ebno_db[:, None] / 10))
    llr = 2 * (sent + variance.sqrt() * torch.randn(sent.shape, generator=rng)) / variance
    steps = (llr * STEPS_PER_NAT).round().clamp(-CHANNEL_LIMIT, CHANNEL_LIMIT).to(torch.int8)
    steps = torch.nn.functional.pad(steps, (2 * code.z, -llr.shape[1] % code.z))
    return encoder, -llr, steps.unflatten(1, (-1, code.z)), bits


def threshold_db(ebno_db, correct):
    """Eb/N0 at 10% block errors, by a probit fit to which words were decoded correctly."""
    x = ebno_db.numpy()
    sign = 2.0 * correct.numpy() - 1

    def cost(parameters):
        middle, log_width = parameters
        return -stats.norm.logcdf(sign * (x - middle) / np.exp(log_width)).sum()

    middle, log_width = optimize.minimize(cost, [x.mean(), -2], method="Nelder-Mead").x
    return middle + stats.norm.ppf(0.9) * np.exp(log_width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=1000, help="per case")
    words = parser.parse_args().words
    rng = torch.Generator().manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for graph, z, rate, span_db in CASES:
        code = LdpcCode(graph, z)
        ebno_db = torch.linspace(*span_db, words)
        encoder, llr, steps, bits = transmit(code, rate, ebno_db, rng)
        peer = LDPC5GDecoder(encoder, cn_update="boxplus", num_iter=20)
        theirs = torch.cat([peer(part) for part in llr.split(20)])
        ours = compiled(LdpcDecoder(code))(steps).flatten(1)[:, : bits.shape[1]] < 0
        argand_db, sionna_db = (
            threshold_db(ebno_db, (decided == bits).all(1)) for decided in (ours, theirs)
        )
        print(
            f"graph {graph}, z {z}, rate {rate}: "
            f"Argand {argand_db:.2f} dB, Sionna {sionna_db:.2f} dB",
            flush=True,
        )

    # Too noisy to stop early, so that both do exactly six iterations.
    code = LdpcCode(1, 384)
    encoder, llr, steps, bits = transmit(code, 0.54, torch.zeros(16), rng)
    ours = compiled(LdpcDecoder(code, 6))
    peer = LDPC5GDecoder(encoder, cn_update="minsum", num_iter=6)
    seconds = [
        min(timeit.repeat(run, number=1, repeat=n))
        for run, n in ((lambda: ours(steps), 300), (lambda: peer(llr), 4))
    ]
    argand_mbps, sionna_mbps = (bits.numel() / spent_s / 1e6 for spent_s in seconds)
    print(
        f"graph 1, z 384, rate 0.54, 6 iterations: Argand {argand_mbps:.0f} Mbit/s, "
        f"Sionna's min-sum {sionna_mbps:.2f}: {argand_mbps / sionna_mbps:.0f} times"
    )


if __name__ == "__main__":
    main()
