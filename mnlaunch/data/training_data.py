"""The rows of one trainer: prepared and checked before its weights load, and handed over when TRL asks for them.

`options` are the trainer's, with "method" and "dataset_accept". `rank` is this rank's: only rank 0 shows warnings.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from mnlaunch.data.cache import Cache
from mnlaunch.data.context import context_of
from mnlaunch.data.image_survey import has_image_column
from mnlaunch.data.image_tokens import ImageInputs
from mnlaunch.data.model import Model
from mnlaunch.data.pairs import tokenizer_of
from mnlaunch.data.preparing import Preparer, is_preparable
from mnlaunch.data.splits import DataSplit, Rows, report_findings
from mnlaunch.findings import Failure, Finding


class TrainingData:
    """A trainer's training and evaluation sets, tokenized by mnlaunch.

    Attributes:
        training_rows: The tokenized training set.
        has_chats: Whether the chat template rendered any of its rows.
        longest_sequence: The most tokens of a sequence in any of the sets. None if a stream may have longer ones.
        image_inputs: What turns the rows' images into the model's inputs. None if no set has any.
        trains_on_images: Whether the training set has any.
        most_image_tokens: The most tokens that the images of one row take.
    """

    def __init__(
        self, model: Model, options: Mapping[str, Any], train: Rows, evaluations: list[Rows], rank: int
    ) -> None:
        self._options = options
        self._rank = rank
        self._preparer = Preparer(tokenizer_of(model, options), options, Cache.default())
        training = self._preparer.prepare(DataSplit.of(train))
        evaluated = [self._preparer.prepare(DataSplit.of(rows), evaluation=True) for rows in evaluations]
        report_findings(self._preparer.findings(training, evaluated), rank)

        self.training_rows = training.rows
        self.has_chats = training.report.has_chats
        splits = [training, *evaluated]
        self.longest_sequence: int | None = None
        if not any(split.is_sample for split in splits):
            self.longest_sequence = max(split.sequence_length for split in splits)
        self.trains_on_images = training.fitting.images
        self.most_image_tokens = max(split.report.most_image_tokens for split in splits)
        self.image_inputs: ImageInputs | None = None
        if any(split.fitting.images for split in splits):
            self.image_inputs = self._preparer.tokenize_with_images.inputs
        self._given_and_prepared = [(training.rows, training), *zip(evaluations, evaluated, strict=True)]

    @classmethod
    def of(
        cls,
        name: str,
        options: Mapping[str, Any],
        hub_options: Mapping[str, object],
        arguments: Mapping[str, Any],
        rank: int,
    ) -> "TrainingData | None":
        """Prepares the sets among a trainer's keyword `arguments`, for the model `name`.

        Returns:
            None where the arguments ask for something that only TRL's own preparation does.
        """
        collator_needs_columns = arguments.get("data_collator") is not None and not options["remove_unused_columns"]
        if collator_needs_columns or arguments.get("formatting_func"):
            return None
        train = arguments.get("train_dataset")
        evaluations = _evaluation_sets(arguments.get("eval_dataset"))
        if not all(is_preparable(rows, options) for rows in (train, *evaluations)):
            return None
        has_own_collator = arguments.get("data_collator") is not None
        if has_own_collator and any(map(has_image_column, (train, *evaluations))):  # it will want the images
            return None
        model = Model.load(name, options, hub_options, arguments.get("processing_class"))
        data = cls(model, options, train, evaluations, rank)
        if has_own_collator and data.image_inputs:
            message = "The rows' messages have images, which the script's own data_collator would not be given."
            raise Failure(
                Finding("images-unsupported", message, "remove it, or give the images in an `images` column.")
            )
        return data

    def prepared(self, rows: Rows) -> Rows | None:
        """The tokenized form of `rows`, or None if they are left to TRL."""
        for given, prepared in self._given_and_prepared:
            if rows is prepared.rows or rows is given:
                return prepared.rows
        # These are new: they come from `trainer.evaluate(rows)`.
        if not is_preparable(rows, self._options):
            return None
        prepared = self._preparer.prepare(DataSplit.of(rows), evaluation=True)
        report_findings(self._preparer.findings(None, [prepared]), self._rank)
        if prepared.fitting.images and self.image_inputs is None:
            message = "These evaluation rows have images, and the trainer was made for text."
            raise Failure(Finding("images-unsupported", message, "give them to make_trainer, as its eval_dataset."))
        return prepared.rows


def _evaluation_sets(given: Rows | dict[str, Rows] | None) -> list[Rows]:
    if given is None:
        return []
    return list(given.values()) if isinstance(given, dict) else [given]


def check_context(rows: object, config: PreTrainedConfig) -> None:
    """Refuses rows that TRL has tokenized with no max_length, if one is longer than the model's context."""
    context = context_of(config)
    if context is None or not isinstance(rows, Dataset) or "input_ids" not in rows.column_names:
        return
    longest = pc.max(pc.list_value_length(rows.data.column("input_ids"))).as_py() or 0
    if longest > context.length:
        message = f"A formatted row has {longest:,} tokens, and the model's context is {context.length:,}."
        raise Failure(Finding("data-too-long", message, f"set max_length to {context.length} or less, to cut it."))


def check_trls_rows(
    given: Rows,
    left: Rows,
    processor: PreTrainedTokenizerBase | ProcessorMixin,
    options: Mapping[str, Any],
    rank: int,
    *,
    renders: bool,
    evaluation: bool,
) -> None:
    """Reports what TRL's own preparation, which a script's trainer keeps, has lost without a word: rows and tool calls.

    Args:
        given: The rows that TRL was given.
        left: What it made of them.
        renders: Whether TRL rendered them with the chat template, and not with a formatting function.
        evaluation: Whether they are an evaluation set.
    """
    is_processor = isinstance(processor, ProcessorMixin)
    tokenizer = processor.tokenizer if is_processor else processor
    name = options.get("chat_template_path") or tokenizer.name_or_path
    model = Model(name, PreTrainedConfig(), tokenizer, processor if is_processor else None)
    preparer = Preparer(tokenizer_of(model, options), options, Cache.default())
    # A stream may not give its rows twice.
    findings = preparer.warnings(given, left, renders=renders and isinstance(given, Dataset), evaluation=evaluation)
    report_findings(findings, rank)
