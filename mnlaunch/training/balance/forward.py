"""One forward pass that computes no padding, and scores only the labelled tokens.

Everything that depends on the rows is worked out on the host, so the pass never waits for the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from mnlaunch.training.balance.rows import ID, LABEL, POSITION, Row, labels_of, padded, sequences_of
from mnlaunch.training.mesh import to_device
from mnlaunch.training.model.context_parallel.forward import shares_tokens
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.sampler import IGNORED_LABEL

if TYPE_CHECKING:  # a script with a plain Trainer need not import TRL
    from trl.trainer.utils import FusedCausalLMOutput

FORWARD = "lean_forward"  # the key under which a micro-batch carries its `LeanForward` or its `Part`


class LeanForward:
    """The inputs of one such pass, on the device.

    Args:
        sequences: As in a `Row`.
        joins: Whether they lie end to end. Otherwise they are padded to the longest.

    Attributes:
        inputs: The model's arguments. A model shifts `labels` by one, so that has a blank and then the targets.
        scored: Of all tokens of `input_ids`, those that predict a target, and a spare one for the shift.
    """

    def __init__(self, sequences: Sequence[Tensor], joins: bool, device: torch.device) -> None:
        inputs = _end_to_end(sequences) if joins else padded([Row((each,), torch.empty(0)) for each in sequences])
        next_labels = nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        scored = (next_labels != IGNORED_LABEL).nonzero().flatten()
        if not len(scored):  # the head must still take part, since its collectives need every rank
            scored = scored.new_zeros(1)
        inputs["labels"] = nn.functional.pad(next_labels[scored], (1, 0), value=IGNORED_LABEL)[None]
        self.inputs: dict[str, Any] = batch_on_device(inputs, device) | {"use_cache": False}
        self.scored = to_device(nn.functional.pad(scored, (0, 1)), device)

    def scores(self, model: nn.Module, **options: Any) -> "FusedCausalLMOutput":
        """Runs a model that has TRL's fused head. Each score is [1, targets]."""
        from mnlaunch.compat.trl.scoring import tokens_already_selected

        inner = extract_model_from_parallel(model)
        if shares_tokens(inner):
            return self._scores_of_shared_tokens(model, options)
        backbone = unwrapped(inner).base_model
        with backbone.register_forward_hook(self._keep_scored), tokens_already_selected():
            return model(**self.inputs, fused_lm_head=True, **options)

    def _scores_of_shared_tokens(self, model: nn.Module, options: dict[str, Any]) -> "FusedCausalLMOutput":
        """Under context parallelism, each rank picks out its own targets, so they must stand beside their tokens."""
        ids = self.inputs["input_ids"]
        scored = self.scored[:-1]
        targets = torch.full_like(ids, IGNORED_LABEL).put(scored, self.inputs["labels"][0, 1:])
        scores = model(**self.inputs, shift_labels=targets, fused_lm_head=True, **options)
        by_target = {name: values.take(scored)[None] for name, values in scores.items() if values.ndim == 2}
        return type(scores)(**by_target, aux_loss=scores.aux_loss)

    def _keep_scored(self, _backbone: nn.Module, _args: tuple, outputs: Any) -> None:
        outputs.last_hidden_state = outputs.last_hidden_state.flatten(0, 1).index_select(0, self.scored)[None]


def _end_to_end(sequences: Sequence[Tensor]) -> dict[str, Any]:
    """A batch of one line, with the keys by which transformers' attention keeps its examples apart."""
    tokens = torch.cat(list(sequences))
    positions = tokens[:, POSITION]
    is_first = positions == 0
    borders = nn.functional.pad(is_first.nonzero().flatten(), (0, 1), value=len(tokens)).int()
    longest = int(borders.diff().max())
    return {
        "input_ids": tokens[None, :, ID].contiguous(),
        "labels": tokens[:, LABEL].masked_fill(is_first, IGNORED_LABEL)[None],
        "position_ids": positions[None].contiguous(),
        "cu_seq_lens_q": borders,
        "cu_seq_lens_k": borders,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def batch_on_device(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: to_device(value, device) if isinstance(value, Tensor) else value for key, value in batch.items()}


@dataclass(frozen=True)
class Part:
    """One batch's share of a `LeanForward`, for a loss of TRL's that expects scores in the shape of that batch.

    Attributes:
        forward: Of this batch, and of any others that share the pass.
        results: The pass's scores for each model that has run it. The batches share this too.
        start: Where this batch's targets begin among them.
        places: Where each belongs in a flattened tensor of `shape`.
        shape: The batch's, less the first token of each line.
    """

    forward: LeanForward
    results: dict[str, "FusedCausalLMOutput"]
    start: int
    places: Tensor
    shape: torch.Size

    def in_place_of(self, model: nn.Module, role: str = "policy") -> Any:
        """What TRL's loss is to call as its model. The first batch to do so in a `role` runs the pass for all."""

        def call(fused_lm_head: bool = False, **inputs: Any) -> Any:
            if not fused_lm_head:  # a script's metrics want logits
                return model(**inputs)
            if role not in self.results:
                options = {name: inputs[name] for name in inputs.keys() & {"output_router_logits"}}
                self.results[role] = self.forward.scores(model, **options)
            scores = self.results[role]
            by_token = {name: self._spread(values) for name, values in scores.items() if values.ndim == 2}
            return type(scores)(**by_token, aux_loss=scores.aux_loss)

        return call

    def _spread(self, values: Tensor) -> Tensor:
        own = values[0, self.start : self.start + len(self.places)]
        return own.new_zeros(self.shape.numel()).index_copy(0, self.places, own).view(self.shape)


def sharing_a_pass(
    batches: Sequence[Mapping[str, Any]], rows: Sequence[Sequence[Row]], joins: bool, device: torch.device
) -> list[dict[str, Any]]:
    """The batches on the device, each with its `Part` of one pass. `rows` has the rows of each."""
    forward = LeanForward([sequence for own in rows for sequence in sequences_of(own)], joins, device)
    results: dict[str, FusedCausalLMOutput] = {}
    start = 0
    with_parts = []
    for batch in batches:
        is_target = labels_of(batch)[:, 1:] != IGNORED_LABEL
        places = is_target.flatten().nonzero().flatten()
        part = Part(forward, results, start, to_device(places, device), is_target.shape)
        with_parts.append(batch_on_device(batch, device) | {FORWARD: part})
        start += len(places)
    return with_parts


def model_inputs(micro_batch: Any) -> Any:
    """What the model gets of a micro-batch."""
    part = micro_batch.get(FORWARD) if isinstance(micro_batch, Mapping) else None
    return part.forward.inputs if isinstance(part, Part) else micro_batch
