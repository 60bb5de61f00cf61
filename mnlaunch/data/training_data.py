"""The rows of one trainer: prepared and judged before its weights load, and handed over when TRL asks for them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from datasets import Dataset, IterableDataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from trl import DPOConfig, SFTConfig

from mnlaunch.data.cache import Cache
from mnlaunch.data.pairs import tokenizer_of
from mnlaunch.data.preparing import Preparer, is_preparable
from mnlaunch.data.splits import DataSplit, Rows, report_findings
from mnlaunch.data.tokenizing import Model

_CHAT = {"messages": [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}]}


class TrainingData:
    def __init__(self, model: Model, args: SFTConfig | DPOConfig, train: Rows, evaluations: list[Rows]) -> None:
        self._args, options = args, dict(vars(args))
        self._preparer = Preparer(tokenizer_of(model, options), options, Cache.default())
        training = self._preparer.prepare(DataSplit.of(train))
        evaluated = [self._preparer.prepare(DataSplit.of(rows), evaluation=True) for rows in evaluations]
        report_findings(self._preparer.findings(training, evaluated), args.process_index)

        # TRL judges a data set by its first row, which says nothing about a mixture. It gets one that does.
        form, example = ("chat", _CHAT) if training.report.has_chats else ("text", {"text": ""})
        # Without a fingerprint, datasets pickles the table, which fails where pyarrow is outside site-packages.
        row = Dataset(pa.Table.from_pylist([example]), fingerprint=f"mnlaunch-stand-in-{form}")
        self.stand_in: Rows = row.to_iterable_dataset() if isinstance(training.rows, IterableDataset) else row
        self._ready = [(self.stand_in, training), *zip(evaluations, evaluated, strict=True)]

    @classmethod
    def of(
        cls, name: str, args: SFTConfig | DPOConfig, hub_options: Mapping[str, object], arguments: Mapping[str, Any]
    ) -> "TrainingData | None":
        """From the trainer's arguments. None where they ask for something that only TRL's own preparation does."""
        train, given = arguments.get("train_dataset"), arguments.get("eval_dataset")
        evaluations = [] if given is None else list(given.values()) if isinstance(given, dict) else [given]
        needs_columns = arguments.get("data_collator") is not None and not args.remove_unused_columns
        if needs_columns or arguments.get("formatting_func"):
            return None
        if not all(is_preparable(rows, vars(args)) for rows in (train, *evaluations)):
            return None
        model = Model.load(name, vars(args), hub_options, arguments.get("processing_class"))
        return cls(model, args, train, evaluations)

    @contextmanager
    def hiding_options(self) -> Iterator[None]:
        """The labels are made. TRL would refuse assistant_only_loss for a template that it cannot mask itself."""
        wanted, self._args.assistant_only_loss = self._args.assistant_only_loss, False
        try:
            yield
        finally:
            self._args.assistant_only_loss = wanted

    def prepared(self, rows: Rows) -> Rows | None:
        """Rows that are not known yet come from `trainer.evaluate(rows)`."""
        for given, prepared in self._ready:
            if rows is given or rows is prepared.rows:
                return prepared.rows
        if not is_preparable(rows, vars(self._args)):
            return None
        prepared = self._preparer.prepare(DataSplit.of(rows), evaluation=True)
        report_findings(self._preparer.findings(None, [prepared]), self._args.process_index)
        return prepared.rows


def check_trls_rows(
    given: Rows,
    left: Rows,
    processor: PreTrainedTokenizerBase | ProcessorMixin,
    args: SFTConfig | DPOConfig,
    *,
    renders: bool,
    evaluation: bool,
) -> None:
    """A script's own trainer keeps TRL's preparation, which loses rows and tool calls without a word."""
    is_processor = isinstance(processor, ProcessorMixin)
    tokenizer = processor.tokenizer if is_processor else processor
    name = vars(args).get("chat_template_path") or tokenizer.name_or_path
    model = Model(name, PreTrainedConfig(), tokenizer, is_processor)
    preparer = Preparer(tokenizer_of(model, vars(args)), vars(args), Cache.default())
    # A stream may not give its rows twice.
    findings = preparer.warnings(given, left, renders=renders and isinstance(given, Dataset), evaluation=evaluation)
    report_findings(findings, args.process_index)
