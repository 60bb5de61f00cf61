"""Spares a packed batch the wait for the device with which transformers finds out that it is packed."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from mnlaunch.compat.targets import Target

_FIND_SEQUENCES = Target("transformers.masking_utils:find_packed_sequence_indices", "position_ids")


@cache
def skip_test_for_packing(is_packed: Callable[[], object]) -> None:
    """From now on, the positions are not read on the host whenever `is_packed` knows the answer."""
    stock = _FIND_SEQUENCES.get()

    def number_sequences(position_ids: Tensor) -> Tensor | None:
        if not is_packed():
            return stock(position_ids)
        steps = position_ids.diff(prepend=position_ids[:, :1] - 1)
        return (steps != 1).cumsum(-1)

    _FIND_SEQUENCES.replace(number_sequences)
