"""Turns a preference row into the tokens that TRL's DPOTrainer would give it."""

from dataclasses import replace

from mnlaunch.data.cells import BadRow
from mnlaunch.data.formats import Form, method_in
from mnlaunch.data.model import Model
from mnlaunch.data.report import RowFault
from mnlaunch.data.splits import Options
from mnlaunch.data.table import Row
from mnlaunch.data.tokenizing import IGNORED, RowTokenizer, Tokens
from mnlaunch.data.turns import shared_start
from mnlaunch.findings import Failure
from mnlaunch.methods import needs_decoder

_ALIKE = RowFault(
    "data-nothing-to-learn",
    "warning",
    "it has nothing to learn: its chosen and its rejected have the same tokens",
    "correct one of them, or remove the row.",
)


class PairTokenizer(RowTokenizer):
    """Tokenizes a preference pair, each answer as the completion of the prompt.

    The result is the chosen sequence, with the other one as its `rejected`.
    """

    def __init__(self, model: Model, options: Options) -> None:
        if model.config.is_encoder_decoder:
            raise Failure(needs_decoder(method_in(options)))
        super().__init__(model, {**options, "completion_only_loss": True})

    def tokenize_standard(self, form: Form, row: Row) -> Tokens:
        if not self._first_rules and any(_has_masked_turn(row[name]) for name in ("chosen", "rejected")):
            raise BadRow("a message of its chosen or its rejected is marked as not to be trained", "remove the mark.")
        chosen = super().tokenize_standard("prompt and completion", {**row, "completion": row["chosen"]})
        rejected = super().tokenize_standard("prompt and completion", {**row, "completion": row["rejected"]})
        faults = list(dict.fromkeys(chosen.faults + rejected.faults))
        if chosen.input_ids == rejected.input_ids:
            faults.append(_ALIKE)
        # Tokens can merge across the border with one answer alone. Both then start there.
        start = min(chosen.labels.count(IGNORED), rejected.labels.count(IGNORED))
        start = min(start, shared_start(chosen.input_ids, rejected.input_ids))  # the prompt is stored once
        return replace(_trained_from(start, chosen), rejected=_trained_from(start, rejected), faults=faults)


def _has_masked_turn(answer: object) -> bool:
    return isinstance(answer, list) and any(message.get("weight") == 0 for message in answer)


def _trained_from(start: int, tokens: Tokens) -> Tokens:
    return replace(tokens, labels=[IGNORED] * start + tokens.input_ids[start:], faults=[])


def tokenizer_of(model: Model, options: Options) -> RowTokenizer:
    """The tokenizer for the rows of the method that `options` names under "method"."""
    if method_in(options).row_form == "pair":
        return PairTokenizer(model, options)
    return RowTokenizer(model, options)
