import torch


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, grid):
        return self.gain * grid.lmmse(grid.h).llr
