"""The C++ half: the functions that csrc/device.cpp exports, and its operators."""

import ctypes
import os
from functools import cache

Reporter = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)


@cache
def library():
    loaded = ctypes.PyDLL(os.environ["SIMULATED_CUDA_LIBRARY"])
    loaded.get_allocated_bytes.restype = ctypes.c_int64
    loaded.get_peak_bytes.restype = ctypes.c_int64
    return loaded


def on_host(tensor, op, writes=False):
    """A CPU tensor over a device tensor's memory. The access counts as part of the current stream's latest launch."""
    import torch

    return torch.ops.simulated_cuda.access_on_host(tensor.detach(), writes, op)
