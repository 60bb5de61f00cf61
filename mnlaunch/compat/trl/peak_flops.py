"""TRL's table of GPUs' peak rates. It is no `Target`, since a run must not stop for want of an MFU."""

import torch


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The FLOPs a second of dense products in `dtype`. None for a CPU, and for a GPU that the table lacks."""
    if device.type != "cuda":
        return None
    from trl.trainer import utils

    look_up = getattr(utils, "get_peak_flops", None)
    if look_up is None:
        return None
    return look_up(torch.cuda.get_device_name(device), str(dtype).removeprefix("torch."))
