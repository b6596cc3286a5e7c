"""The compiled LDPC decoder beside Sionna's 20-iteration sum-product decoder, on one thread.

Both decode the same noisy BPSK words. Prints Eb/N0 at 10% block errors, then decoding speed.
"""

import argparse
import timeit

import numpy as np
import torch
from scipy import optimize, stats
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

from argand.fec import LdpcCode
from argand.kernels import compiled
from argand.phy.decoding.ldpc import CHANNEL_LIMIT, STEPS_PER_NAT, LdpcDecoder

# Base graph, lifting size, rate, and a range of Eb/N0 in dB around the threshold.
CASES = [(2, 192, 0.2, -0.2, 0.7), (1, 128, 0.54, 1.0, 1.8), (1, 128, 0.88, 3.2, 4.1)]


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


def threshold_db(ebno_db, right):
    """By a probit fit."""
    x, sign = ebno_db.numpy(), 2.0 * right.numpy() - 1

    def cost(p):
        return -stats.norm.logcdf(sign * (x - p[0]) / np.exp(p[1])).sum()

    middle, log_width = optimize.minimize(cost, [x.mean(), -2], method="Nelder-Mead").x
    return middle + stats.norm.ppf(0.9) * np.exp(log_width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=1000, help="per case")
    words, rng = parser.parse_args().words, torch.Generator().manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for graph, z, rate, *span_db in CASES:
        code, ebno_db = LdpcCode(graph, z), torch.linspace(*span_db, words)
        encoder, llr, steps, bits = transmit(code, rate, ebno_db, rng)
        peer = LDPC5GDecoder(encoder, cn_update="boxplus", num_iter=20)
        theirs = torch.cat([peer(part) for part in llr.split(20)])
        ours = compiled(LdpcDecoder(code))(steps).flatten(1)[:, : bits.shape[1]] < 0
        needs = [threshold_db(ebno_db, (decided == bits).all(1)) for decided in (ours, theirs)]
        print(
            f"graph {graph}, z {z}, rate {rate}: "
            f"Argand {needs[0]:.2f} dB, Sionna {needs[1]:.2f} dB",
            flush=True,
        )

    # Too noisy to stop early, so that both do exactly six iterations.
    code = LdpcCode(1, 384)
    encoder, llr, steps, bits = transmit(code, 0.54, torch.zeros(16), rng)
    ours, peer = (
        compiled(LdpcDecoder(code, 6)),
        LDPC5GDecoder(encoder, cn_update="minsum", num_iter=6),
    )
    seconds = [
        min(timeit.repeat(run, number=1, repeat=n))
        for run, n in ((lambda: ours(steps), 300), (lambda: peer(llr), 4))
    ]
    rates = [bits.numel() / own / 1e6 for own in seconds]
    print(
        f"graph 1, z 384, rate 0.54, 6 iterations: Argand {rates[0]:.0f} Mbit/s, "
        f"Sionna's min-sum {rates[1]:.2f}: {rates[0] / rates[1]:.0f} times"
    )


if __name__ == "__main__":
    main()
