"""Modules whose constants follow from a layout."""

import numpy as np
import torch
from torch import nn


class Tables(nn.Module):
    def keep(self, **tables: np.ndarray) -> None:
        """Make each array an attribute that follows `.to(device)` and is never saved."""
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table.copy()), persistent=False)
