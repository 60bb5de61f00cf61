"""Takes a collator's batch apart into its rows, on the host, and puts rows together again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mnlaunch.training.sampler import IGNORED_LABEL

ID, LABEL, POSITION = range(3)  # the columns of a sequence
COLUMNS = 3
REFERENCE_KEYS = ("ref_chosen_logps", "ref_rejected_logps")

# The keys of the batches that are understood. With any other, such as an image, a batch is left as it is.
_EXAMPLES = {"input_ids", "labels", "attention_mask"}
_PAIRS = {"input_ids", "completion_mask", "attention_mask", *REFERENCE_KEYS}
_BORDERS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_PACKS = {"input_ids", "labels", "position_ids", *_BORDERS}


@dataclass(frozen=True)
class Row:
    """What must stay in one micro-batch: an example, a pack of examples, or a preference pair.

    Attributes:
        sequences: One, or a pair's chosen and rejected. Each is [tokens, COLUMNS], without padding.
        reference: A pair's precomputed log-probabilities, in the order of `REFERENCE_KEYS`. Otherwise it is empty.
    """

    sequences: tuple[Tensor, ...]
    reference: Tensor

    @property
    def lengths(self) -> list[int]:
        return [len(sequence) for sequence in self.sequences]

    def encoded(self) -> Tensor:
        """The row as integers, to send to other ranks."""
        tokens = [sequence.flatten().int() for sequence in self.sequences]
        return torch.cat([*tokens, self.reference.view(torch.int32)])

    @classmethod
    def decoded(cls, numbers: Tensor, lengths: Sequence[int]) -> "Row":
        end = COLUMNS * sum(lengths)
        tokens = numbers[:end].view(-1, COLUMNS).long()
        return cls(tokens.split(list(lengths)), numbers[end:].view(torch.float32))


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether the collator has put several examples in one line of the batch, and said where they end."""
    return "cu_seq_lens_q" in batch


def labels_of(batch: Mapping[str, Any]) -> Tensor:
    if "completion_mask" in batch:
        return batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORED_LABEL)
    return batch["labels"]


def rows_of(batch: Any, splits_packs: bool = False) -> list[Row] | None:
    """A batch's rows, or None if taking it apart could change its loss.

    Args:
        batch: On the host.
        splits_packs: Whether each example of a packed batch is a row, as under `padding_free`.
    """
    if not _is_understood(batch):
        return None
    ids = batch["input_ids"]
    labels = labels_of(batch)
    places = torch.arange(ids.shape[1]).expand_as(ids)
    positions = batch.get("position_ids", places)
    is_labelled = labels != IGNORED_LABEL
    if is_packed(batch):
        if is_labelled[positions == 0].any():  # one example's last token would learn the next one's first
            return None
        lengths = (places * is_labelled).amax(1) + 1  # what follows the last label is padding, or counts as little
    else:
        mask = batch.get("attention_mask", torch.ones_like(ids)).bool()
        lengths = mask.sum(1)
        is_padded_on_the_right = torch.equal(mask, places < lengths[:, None])
        if not is_padded_on_the_right or is_labelled[~mask].any() or not lengths.all():
            return None

    lines = torch.stack([ids.long(), labels.long(), positions.long()], dim=2)
    sequences = [line[:length] for line, length in zip(lines, lengths.tolist(), strict=True)]
    if is_packed(batch) and splits_packs:
        sequences = [example for pack in sequences for example in _examples_of(pack)]
    if "completion_mask" not in batch:
        return [Row((sequence,), torch.empty(0)) for sequence in sequences]

    pairs = len(sequences) // 2
    references = torch.empty(pairs, 0)
    if REFERENCE_KEYS[0] in batch:
        references = torch.stack([batch[key] for key in REFERENCE_KEYS], dim=1).float()
    return [Row((sequences[pair], sequences[pairs + pair]), references[pair]) for pair in range(pairs)]


def _is_understood(batch: Any) -> bool:
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return False
    keys = set(batch)
    if is_packed(batch):
        has_known_keys = {"labels", "position_ids"} <= keys <= _PACKS
    else:
        has_known_keys = ("labels" in keys and keys <= _EXAMPLES) or ("completion_mask" in keys and keys <= _PAIRS)
    if not has_known_keys:
        return False
    ids = batch["input_ids"]
    by_token = [batch[key] for key in keys - _BORDERS - set(REFERENCE_KEYS)]
    if not all(isinstance(each, Tensor) and each.is_cpu and not each.is_floating_point() for each in by_token):
        return False
    return ids.ndim == 2 and ids.numel() > 0 and all(each.shape == ids.shape for each in by_token)


def _examples_of(pack: Tensor) -> list[Tensor]:
    starts = (pack[:, POSITION] == 0).nonzero().flatten().tolist()
    return list(pack.tensor_split(starts[1:]))


def sequences_of(rows: Sequence[Row]) -> list[Tensor]:
    """In the order of a batch's lines: of pairs, all the chosen sequences come before all the rejected ones."""
    return [row.sequences[side] for side in range(len(rows[0].sequences)) for row in rows]


def padded(rows: Sequence[Row]) -> dict[str, Any]:
    """The batch that a collator would make of rows that are not packs. No token attends to the padding."""
    sequences = sequences_of(rows)
    labels = pad_sequence([each[:, LABEL] for each in sequences], batch_first=True, padding_value=IGNORED_LABEL)
    batch = {
        "input_ids": pad_sequence([each[:, ID] for each in sequences], batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(each[:, ID]) for each in sequences], batch_first=True),
    }
    if len(rows[0].sequences) == 1:
        return batch | {"labels": labels}
    batch["completion_mask"] = (labels != IGNORED_LABEL).long()
    if len(rows[0].reference):
        references = torch.stack([row.reference for row in rows], dim=1)
        batch.update(zip(REFERENCE_KEYS, references, strict=True))
    return batch
