"""A batch as one line of tokens without padding, which is what a CP group divides."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.training.mesh import to_device
from mnlaunch.training.sampler import IGNORED_LABEL

# The model's arguments that a line stands for.
LINE_KEYS = {"input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "seq_idx"}
LINE_KEYS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


@dataclass(frozen=True)
class Line:
    """Each tensor has one entry for each token.

    Attributes:
        targets: The label of the token that follows.
        bounds: Where each sequence starts, and where the last one ends.
        places: Where each token lies in the flattened batch.
        shape: The batch's.
        last_position: The largest in the batch, padding included.
    """

    ids: Tensor
    positions: Tensor
    targets: Tensor
    bounds: list[int]
    places: Tensor
    shape: torch.Size
    last_position: Tensor

    @classmethod
    def of(cls, batch: Mapping[str, Any]) -> "Line | None":
        """None unless the batch is only tokens, either packed or padded on the right. It waits for the device."""
        tensors = {name for name, value in batch.items() if isinstance(value, Tensor) and value.ndim}
        if "input_ids" not in tensors or not tensors <= LINE_KEYS:
            return None
        ids = batch["input_ids"]
        rows, width = ids.shape
        if "cu_seq_lens_q" in tensors:
            bounds = sorted(set(batch["cu_seq_lens_q"].tolist()))
            places = torch.arange(ids.numel())
            positions = batch["position_ids"]
        elif "position_ids" in tensors:  # the model would look for packed rows in them
            return None
        else:
            mask = batch.get("attention_mask", torch.ones_like(ids)).cpu().bool()
            lengths = mask.sum(1)
            if not torch.equal(mask, torch.arange(width) < lengths[:, None]):
                return None
            bounds = sorted({0, *accumulate(lengths.tolist())})
            places = mask.flatten().nonzero().flatten()
            positions = torch.arange(width, device=ids.device).expand(rows, width)

        targets = batch.get("shift_labels")
        if targets is None:
            targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
        places = to_device(places, ids.device)
        by_token = [each.take(places) for each in (ids, positions, targets)]
        return cls(by_token[0], by_token[1], by_token[2], bounds, places, ids.shape, positions.max())

    def in_batch_shape(self, values: Tensor) -> Tensor:
        """One value for each token, where the batch has that token. The padding gets zeros."""
        return values.new_zeros(self.shape.numel()).index_copy(0, self.places, values).view(self.shape)
