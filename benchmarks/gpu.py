"""Time per slot on a GPU, for 132 resource blocks, two users and four antennas.

From synchronised grids on the device to decoded and checked words on the host.
"""

import timeit

import torch

from argand.receivers import choose_device, load_receiver
from argand.waveform import NrUser, NrWaveform
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.datasets.responses import synchronised
from argand_sim.payloads import random_payloads

BATCHES = (1, 4, 16)
SNR_DB = 14


def main() -> None:
    device = choose_device("auto")
    rng = torch.Generator().manual_seed(0)
    torch.set_num_threads(1)
    users = [NrUser(17, [0], 14), NrUser(42, [2], 14)]
    waveform = NrWaveform(
        carrier_frequency_hz=2.14e9,
        subcarrier_spacing_hz=30e3,
        resource_blocks=132,
        cell_id=1,
        user=users,
    )
    layout = waveform.layout
    payload = random_payloads(waveform.payload_bytes, 0)
    x = layout.fill(waveform.encode([payload(n) for n in range(BATCHES[-1])]))[..., layout.band]
    h = (
        ChannelModel(name="tdl-b", doppler_hz=100)
        .draw(len(x), 4, 2, rng)
        .on_grid(layout, waveform.sample_rate_hz)
    )
    y = receive_grid(synchronised(h, layout), torch.from_numpy(x), 10 ** (-SNR_DB / 10), rng).to(
        device
    )
    print(
        torch.cuda.get_device_name() if device.type == "cuda" else "No GPU: this is one CPU thread."
    )
    for first, packets_only in (("LMMSE", True), ("learned EP", False)):
        receiver = load_receiver("neural", waveform, device, packets_only=packets_only)
        for count in BATCHES:
            result = receiver(y[:count])
            passed = sum(user.crc_ok.all(1).sum() for user in result.decoded)
            seconds = min(
                timeit.repeat(
                    "run(y)", number=1, repeat=30, globals={"run": receiver, "y": y[:count]}
                )
            )
            print(
                f"{first} first, {count} slots at once: {1e3 * seconds / count:.3f} ms per slot, "
                f"{passed} of {2 * count} packets"
            )


if __name__ == "__main__":
    main()
