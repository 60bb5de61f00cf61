"""Which tensors an engine gathers for `save_pretrained`."""

from collections.abc import Callable

from accelerate.utils import is_peft_model
from torch import Tensor, nn

from mnlaunch.training.model.towers import is_in_adapter


def whole_state_dict(model: nn.Module, gather: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
    """The weights, or the adapter. Every rank calls `gather` for each, which returns None on a rank that keeps none."""
    state: dict[str, Tensor] = {}
    seen: dict[int, Tensor | None] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if is_peft_model(model) and isinstance(value, nn.Parameter) and not is_in_adapter(value):
            continue
        if id(value) not in seen:  # tied weights stay one tensor
            seen[id(value)] = gather(value)
        if (whole := seen[id(value)]) is not None:
            state[name] = whole
    return state
