"""The exported dtype, and how much of an adapter's update survives being rounded to it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mnlaunch.export.weights import StoredWeights
from mnlaunch.families.experts import ROUTER_BIAS
from mnlaunch.findings import Failure, Finding

ENOUGH = 0.99  # the share of the update that must survive. The rounding error is then a tenth of the update.

_CHUNK = 1 << 22  # numbers


class Survival:
    """Measures the share of an update that is left once the merged weights are rounded to `dtype`.

    For one tensor it is 1 - |rounding error|² / |update|², which is 0 if every weight is rounded back to the base's.
    For the model it is the mean over the changed tensors, so that a large change to one cannot hide the others' loss.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._shares: dict[str, float] = {}

    def add(self, name: str, before: Tensor, merged: Tensor) -> None:
        """Takes in one tensor, before and after the merge, in fp32."""
        update = 0.0
        error = 0.0
        for old, new in zip(before.flatten().split(_CHUNK), merged.flatten().split(_CHUNK), strict=True):
            rounded = new.to(getattr(torch, self.dtype))
            update += (new - old).square().sum().item()
            error += (new - rounded).square().sum().item()
        if update:
            self._shares[name] = max(1 - error / update, 0)

    @property
    def share(self) -> float:
        if not self._shares:
            return 1.0
        return sum(self._shares.values()) / len(self._shares)

    def is_hopeless(self, tensors: int) -> bool:
        """Whether so much is lost already that, of this many tensors, the rest cannot bring the share up to ENOUGH."""
        lost = len(self._shares) - sum(self._shares.values())
        return lost > (1 - ENOUGH) * tensors

    def finding(self, written: str) -> Finding:
        """What to tell the user if too little survives, when the export's dtype is `written`."""
        message = f"In {self.dtype}, only {self.share:.1%} of the adapter's update survives the rounding"
        if written == self.dtype:
            fix = "leave out --dtype, or serve the adapter beside its base with --no-merge."
            return Finding("export-rounding", f"{message}.", fix, "warning")
        fix = "serve it in float32 too (vLLM: --dtype float32), or serve the adapter beside its base with --no-merge."
        return Finding("export-rounding", f"{message}, so the model is written in {written}.", fix, "info")


def cast(tensors: Iterable[tuple[str, Tensor]], stored: StoredWeights, dtype_name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors in the exported dtype. `stored` shows which of them must keep their own."""
    dtype = getattr(torch, dtype_name)
    is_fp32_model = stored.dtype == torch.float32
    for key, tensor in tensors:
        # A 16-bit model that stores a few tensors in fp32 needs them so. Any model needs its routers' biases so.
        is_kept_in_fp32 = not is_fp32_model and key in stored.meta and stored.meta[key].dtype == torch.float32
        needs_fp32 = is_kept_in_fp32 or key.endswith(ROUTER_BIAS)
        if needs_fp32 or not tensor.is_floating_point() or tensor.dtype == dtype:
            yield key, tensor
            continue
        rounded = tensor.to(dtype)
        if dtype == torch.float16 and rounded.isinf().sum() > tensor.isinf().sum():
            raise Failure(Finding("export-failed", f"{key} is too large for float16.", "use --dtype bfloat16."))
        yield key, rounded


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Writes the dtype into a config, and into each of its sub-configs that names one."""
    sub_configs = [value for value in config.values() if isinstance(value, dict)]
    for section in (config, *sub_configs):
        for key in ("dtype", "torch_dtype"):
            if key in section:
                section[key] = dtype
    config["dtype"] = dtype
