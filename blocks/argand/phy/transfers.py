"""Copies between the host and a GPU, through pinned memory and beside the GPU's tensor work."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor


@cache
def _copier(device: torch.device, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting. Later work on the current stream waits for the copy."""
    if values.device.type == device.type:
        return values
    if device.type != "cuda":
        return values.to(device)
    copier = _copier(device, "up")
    worker = torch.cuda.current_stream(device)
    with torch.cuda.stream(copier):
        result = values.pin_memory().to(device, non_blocking=True)
    worker.wait_stream(copier)
    result.record_stream(worker)
    return result


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring all to the host, with one wait for the GPU."""
    if not tensors[0].is_cuda:
        return list(tensors)
    copier = _copier(tensors[0].device, "down")
    copier.wait_stream(torch.cuda.current_stream(tensors[0].device))
    with torch.cuda.stream(copier):
        results = [torch.empty(x.shape, dtype=x.dtype, pin_memory=True) for x in tensors]
        for result, tensor in zip(results, tensors, strict=True):
            result.copy_(tensor, non_blocking=True)
    copier.synchronize()
    return results


@cache
def constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Nested tuples as a tensor that is uploaded once, as a copy in mid-batch would stall a GPU."""
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(values)).to(device, dtype)
