"""Tokenizes, cuts and packs a split on all cores into the cache, and judges what is left to train on."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset, concatenate_datasets
from trl.data_utils import pack_dataset

from mnlaunch.artifacts import row_rules
from mnlaunch.data import skipping
from mnlaunch.data.cache import Cache, key_of
from mnlaunch.data.fitting import Fitting, TokenizedChunk, tokenize_rows
from mnlaunch.data.image_survey import has_image_column, images_key
from mnlaunch.data.image_tokens import ImageRowTokenizer
from mnlaunch.data.progress import progress
from mnlaunch.data.report import LISTED_ROWS, DataReport, Occurrences, RowFault, finding_of
from mnlaunch.data.skipping import SkippedRow
from mnlaunch.data.splits import DataSplit, Options, Rows, column_names
from mnlaunch.data.table import Row, rows_of, rows_per_batch
from mnlaunch.data.template import MODEL
from mnlaunch.data.tokenizing import NO_TURNS, NOTHING_TO_LEARN, RowTokenizer
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.mixture import accepted
from mnlaunch.runtime.processes import end_with_parent

SAMPLE_ROWS = 1000  # that are checked of a stream, and by `submit`
CHUNK_BYTES = 1 << 19  # of rows, for one process at a time
CHUNK_ROWS_WITH_IMAGES = 32  # opening an image takes far longer than tokenizing its row

_TOKENS_FILE = "tokens.arrow"
_PACKED_FILE = "packed.arrow"
_DIGESTS_FILE = "digests"
_REPORT_FILE = "report.json"
_DIGESTS_AT_ONCE = 1 << 22  # of the training rows, when they are compared with the evaluation rows
_FIRST_RULES = Finding(
    "data-earlier-rules",
    "This run was begun by an earlier release, so its rows are read, cut and labelled as they were then.",
    "none, to finish it as it began. A run in a new output_dir gets today's rules.",
    "info",
)


@dataclass(frozen=True)
class Prepared:
    """A split that is ready for the trainer, with what was learnt about it.

    Attributes:
        split: The rows as they were read.
        fitting: How they were fitted to max_length.
        rows: The tokenized rows, for the trainer.
        report: Their counts and faults.
        digests: A hash of the tokens of each row that was checked.
        is_sample: Whether only the first rows were checked.
    """

    split: DataSplit
    fitting: Fitting
    rows: Rows
    report: DataReport
    digests: np.ndarray
    is_sample: bool

    @property
    def sequence_length(self) -> int:
        """The most tokens of a sequence that the trainer gets: a full pack's, or the longest row's."""
        longest = self.report.longest_sequence
        return self.fitting.pack_length(longest) if self.fitting.packing else longest


def is_preparable(rows: object, options: Options) -> bool:
    """Whether we tokenize these rows. Packed rows and rows that a script makes on the fly are left to TRL."""
    if (options.get("dataset_kwargs") or {}).get("skip_prepare_dataset"):
        return False
    if not isinstance(rows, Dataset | IterableDataset):
        return False
    if isinstance(rows, Dataset) and rows.format["type"] == "custom":
        return False
    if row_rules.are_first(options) and has_image_column(rows):  # TRL prepared them when the run began
        return False
    return "seq_lengths" not in column_names(rows)


class Preparer:
    """Turns splits into the rows that TRL's own preparation would give, and reports what is wrong with them.

    Args:
        tokenize: The tokenizer of the method's rows.
        options: TRL's options by name, with "method" and "dataset_accept".
        cache: Where the tokens of a table are stored.
    """

    def __init__(self, tokenize: RowTokenizer, options: Options, cache: Cache) -> None:
        self.tokenize = tokenize
        self._options = options
        self._cache = cache
        self._shuffles = options.get("shuffle_dataset") and not tokenize.model.config.is_encoder_decoder

    @cached_property
    def tokenize_with_images(self) -> ImageRowTokenizer:
        """The tokenizer of a split that has images. Raises a Failure if the job cannot train on any."""
        return ImageRowTokenizer(self.tokenize.model, self._options)

    def tokenizer_for(self, fitting: Fitting) -> RowTokenizer:
        return self.tokenize_with_images if fitting.images else self.tokenize

    def prepare(self, split: DataSplit, *, evaluation: bool = False) -> Prepared:
        """Tokenizes a split, unless the cache has it. A bad row raises nothing here: see `findings`."""
        has_tower = "vision_config" in self.tokenize.model.config.sub_configs
        images = images_key(split, self._options, self._cache, has_tower=has_tower)
        fitting = replace(self._fitting(evaluation), images=images is not None)
        tokenize = self.tokenizer_for(fitting)
        if isinstance(split.rows, IterableDataset):
            return self._prepare_stream(split, fitting)

        packs_now = bool(fitting.packing) and not split.streaming
        packing_inputs = None
        if packs_now:  # TRL's packs depend on the order of the rows, and on how they are shared between processes
            seed = self._options["seed"] if self._shuffles else None
            packing_inputs = [seed, self._options["dataset_num_proc"]]
        key = key_of(split.content_key(), tokenize.identity, asdict(fitting), packing_inputs, images)
        folder = self._cache.folder(f"tokens-{key}", partial(self._fill, split, fitting, packs_now))

        rows = _open_rows(folder)
        report = DataReport.from_json((folder / _REPORT_FILE).read_text())
        if split.streaming:
            stream = rows.to_iterable_dataset()
            rows = self._packed_stream(stream, fitting, report)
        else:
            rows = self._shuffled(rows)
        digests = np.empty(0, np.uint64)
        if len(split.rows):  # an empty file cannot be mapped
            digests = np.memmap(folder / _DIGESTS_FILE, np.uint64, "r")
        return Prepared(split, fitting, rows, report, digests, is_sample=False)

    def findings(self, train: Prepared | None, evaluations: Iterable[Prepared]) -> list[Finding]:
        """What is wrong with prepared splits, and which evaluation rows are trained on too."""
        train, evaluations, findings = _without_bad_rows(train, list(evaluations), skipping.allowance(self._options))
        if train:
            findings += _judged(train, "training rows")
            if row_rules.are_first(self._options):
                findings.append(_FIRST_RULES)
        for evaluation in evaluations:
            findings += _judged(evaluation, "evaluation rows")
            if train:
                findings += _overlap(train, evaluation)
        accepted_codes = accepted(self._options)
        if row_rules.are_first(self._options):  # it was a warning when the run began
            accepted_codes += (NOTHING_TO_LEARN.code,)
        for index, finding in enumerate(findings):
            if finding.code in accepted_codes:
                findings[index] = replace(finding, severity="warning")
        return self._with_model_name(findings)

    def warnings(self, given: Rows, left: Rows, *, renders: bool, evaluation: bool) -> list[Finding]:
        """What TRL has lost of rows that it prepared itself.

        Args:
            given: The rows that TRL was given.
            left: The rows that it made of them.
            renders: Whether to render the first rows, to find what the chat template leaves out.
            evaluation: Whether they are evaluation rows.
        """
        noun = "evaluation rows" if evaluation else "training rows"
        fitting = self._fitting(evaluation)
        findings = []
        are_countable = isinstance(given, Dataset) and isinstance(left, Dataset) and not fitting.packing
        if are_countable and len(left) < len(given):
            message = f"max_length ({fitting.max_length}) leaves {len(left):,} of the {len(given):,} {noun}."
            if len(left):
                findings.append(Finding("data-rows-dropped", message, "raise max_length.", "warning"))
            else:
                findings.append(Finding("data-no-rows", message, "raise max_length."))

        if renders:
            report = tokenize_rows(islice(given, SAMPLE_ROWS), 0, self.tokenize, fitting).report
            split = DataSplit.of(given)
            for fault, seen in report.faults.items():
                if fault.code == "data-template-drops" and fault.severity != "info":
                    warning = fault._replace(severity="warning", fix="use a chat template that renders that.")
                    findings.append(finding_of(warning, seen, split, report.counts.rows, f"{noun} in the sample"))
        return self._with_model_name(findings)

    def _fitting(self, evaluation: bool) -> Fitting:
        packs = self._options.get("packing")
        if evaluation and self._options.get("eval_packing") is not None:
            packs = self._options["eval_packing"]
        return Fitting.of(self._options, bool(packs), self.tokenize.model.config)

    def _fill(self, split: DataSplit, fitting: Fitting, packs: bool, folder: Path) -> None:
        """Writes the tokens, the digests and the report into a folder of the cache."""
        report = DataReport()
        rows = split.rows
        work = _Work(split, self.tokenizer_for(fitting), fitting)
        with (
            pa.OSFile(str(folder / _TOKENS_FILE), "wb") as file,
            pa.ipc.new_stream(file, fitting.features.arrow_schema) as writer,
            open(folder / _DIGESTS_FILE, "wb") as digests,
            progress(f"Tokenizing {len(rows):,} rows", len(rows)) as advance,
            closing(_chunks(work, self._options["dataset_num_proc"])) as chunks,
        ):
            for chunk in chunks:
                if len(chunk.batch):
                    writer.write_batch(chunk.batch)
                digests.write(chunk.digests)
                report.add(chunk.report)
                advance(chunk.report.counts.rows)
        if packs and report.counts.sequences:
            report.counts.sequences = self._pack(folder, fitting, report)
        (folder / _REPORT_FILE).write_text(report.to_json())

    def _pack(self, folder: Path, fitting: Fitting, report: DataReport) -> int:
        """Replaces the folder's tokens with packs of them, and returns the number of packs."""
        rows = self._shuffled(_open_rows(folder))
        map_options = {
            "num_proc": self._options["dataset_num_proc"],
            "cache_file_name": str(folder / _PACKED_FILE),
            "desc": "Packing",
        }
        packed = pack_dataset(rows, fitting.pack_length(report.longest_sequence), fitting.packer, map_options)
        (folder / _TOKENS_FILE).unlink()
        return len(packed)

    def _prepare_stream(self, split: DataSplit, fitting: Fitting) -> Prepared:
        """A stream's first rows are checked now, and the others as the trainer reaches them."""
        sample = tokenize_rows(islice(split.rows, SAMPLE_ROWS), 0, self.tokenize, fitting)
        is_sample = sample.report.counts.rows == SAMPLE_ROWS
        if fitting.packing and not fitting.max_length and is_sample and sample.report.has_unsplittable_rows:
            message = "A stream's longest row is not known beforehand, so packing it needs max_length."
            raise Failure(Finding("missing-key", message, "set max_length.", file=split.first_file))
        tokenize = partial(_stream_row, self.tokenize, fitting, split.first_file, accepted(self._options))
        rows = split.rows.map(tokenize, with_indices=True).select_columns(list(fitting.features))
        rows = self._packed_stream(rows.filter(_has_tokens), fitting, sample.report)
        digests = np.frombuffer(sample.digests, np.uint64)
        return Prepared(split, fitting, rows, sample.report, digests, is_sample)

    def _packed_stream(self, rows: IterableDataset, fitting: Fitting, report: DataReport) -> IterableDataset:
        """As in TRL, the rows are shuffled before they are packed, and the packs again."""
        if fitting.packing:
            rows = pack_dataset(self._shuffled(rows), fitting.pack_length(report.longest_sequence), fitting.packer)
        return self._shuffled(rows)

    def _shuffled(self, rows: Rows) -> Rows:
        """The rows in the order that `shuffle_dataset` gives them."""
        if not self._shuffles:
            return rows
        if isinstance(rows, Dataset):
            return rows.shuffle(seed=self._options["seed"], keep_in_memory=True)
        return rows.shuffle(seed=self._options["seed"])

    def _with_model_name(self, findings: list[Finding]) -> list[Finding]:
        name = self.tokenize.model.name
        return [replace(finding, message=finding.message.replace(MODEL, name)) for finding in findings]


def _open_rows(folder: Path) -> Dataset:
    """The packs in a folder of the cache, which has a file for each packing process, or else its tokens."""
    files = sorted(folder.glob("packed*.arrow")) or [folder / _TOKENS_FILE]
    return concatenate_datasets([Dataset.from_file(str(file)) for file in files])


def _without_bad_rows(
    train: Prepared | None, evaluations: list[Prepared], allowed: int
) -> tuple[Prepared | None, list[Prepared], list[Finding]]:
    """Applies `dataset_skip_invalid` to the rows that could be read, and not tokenized.

    Returns:
        The splits, without those rows' faults if no more than `allowed` rows are bad, and the findings on that.
    """
    splits = [train, *evaluations] if train else evaluations
    if not allowed or not any(prepared.report.bad_rows for prepared in splits):
        return train, evaluations, []
    count = 0
    first_rows = []
    for prepared in splits:
        report = prepared.report
        count += prepared.split.count_distinct(report.bad_rows)
        for index, reason in zip(report.bad_rows, report.bad_reasons, strict=False):
            origin = prepared.split.origin(index)
            first_rows.append(SkippedRow(origin.file, origin.line, origin.row, reason))
    if count + sum(prepared.split.skipped for prepared in splits) > allowed:
        return train, evaluations, [skipping.too_many(allowed)]

    def cleared(prepared: Prepared) -> Prepared:
        faults = {fault: seen for fault, seen in prepared.report.faults.items() if not fault.is_bad_row}
        return replace(prepared, report=replace(prepared.report, faults=faults))

    finding = skipping.skipped_finding(list(dict.fromkeys(first_rows)), count)
    return train and cleared(train), [cleared(prepared) for prepared in evaluations], [finding]


def _judged(prepared: Prepared, noun: str) -> list[Finding]:
    """A finding for each fault in a split. Some become errors when they are the rule among all its rows."""
    report = prepared.report
    fitting = prepared.fitting
    total = report.counts.rows
    is_complete = not prepared.is_sample
    if prepared.is_sample:
        noun += " in the sample"
    findings = []
    for fault, seen in report.faults.items():
        is_unasked_drop = fault == fitting.dropped_fault and fitting.overlong != "drop"
        if is_complete and (is_unasked_drop or fault == NOTHING_TO_LEARN) and seen.count > total / 2:
            fix = f"{fault.fix} To go on all the same, add {fault.code} to dataset_accept."
            fault = fault._replace(severity="error", fix=fix)
        elif is_complete and fault == NO_TURNS and seen.count == total:
            fault = fault._replace(severity="error")
        findings.append(finding_of(fault, seen, prepared.split, total, noun))

    has_bad_rows = any(fault.severity == "error" for fault in report.faults)
    if is_complete and not report.counts.trained_tokens and not has_bad_rows:
        message = f"None of the {total:,} {noun} is left with a token to train on."
        fix = "give the rows something to learn."
        if fitting.dropped_fault in report.faults:
            fix = f"raise max_length, which is {fitting.max_length}."
        findings.append(Finding("data-no-rows", message, fix, file=prepared.split.first_file))
    return findings


def _overlap(train: Prepared, evaluation: Prepared) -> list[Finding]:
    """A warning for the evaluation rows whose tokens a training row has too."""
    is_shared = np.zeros(len(evaluation.digests), bool)
    for start in range(0, len(train.digests), _DIGESTS_AT_ONCE):
        is_shared |= np.isin(evaluation.digests, train.digests[start : start + _DIGESTS_AT_ONCE])
    has_tokens = evaluation.digests != 0
    rows = np.flatnonzero(is_shared & has_tokens)
    if not len(rows):
        return []
    what = "it is evaluated, and the training rows have it too, so the evaluation loss will look better than it is"
    fault = RowFault("data-overlap", "warning", what, "remove the repeated rows.")
    seen = Occurrences(len(rows), rows[:LISTED_ROWS].tolist())
    return [finding_of(fault, seen, evaluation.split, len(is_shared), "evaluation rows")]


def _stream_row(
    tokenize: RowTokenizer, fitting: Fitting, file: str | None, accepted_codes: tuple[str, ...], row: Row, index: int
) -> Row:
    """One row of a stream, for the trainer. A dropped row has empty columns, and a bad one stops the run."""
    full = tokenize(row)
    fitted = fitting.fit(full)
    for fault in (*full.faults, *fitted.faults):
        if fault.severity == "error" and fault.code not in accepted_codes:
            message = f"Row {index + 1}: {fault.what.replace(MODEL, tokenize.model.name)}."
            raise Failure(Finding(fault.code, message, fault.fix, file=file))
    return fitted.stored or {name: [] for name in fitting.features}


def _has_tokens(row: Row) -> bool:
    return any(row.values())


@dataclass(frozen=True)
class _Work:
    """A table to tokenize. Called with a range of its rows, it gives their chunk."""

    split: DataSplit
    tokenize: RowTokenizer
    fitting: Fitting

    def __call__(self, indices: range) -> TokenizedChunk:
        return tokenize_rows(
            rows_to_tokenize(self.split, indices, self.fitting), indices.start, self.tokenize, self.fitting
        )


def rows_to_tokenize(split: DataSplit, indices: range, fitting: Fitting) -> Iterable[Row]:
    """These rows of a table. Those that may have images also say where their paths start."""
    return split.rows_with_files(indices) if fitting.images else rows_of(split.rows, indices)


_work: _Work  # of a tokenizing process, which inherits it: nothing large is pickled


def _start_process(work: _Work, parent: int) -> None:
    global _work
    _work = work
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them


def _work_on(indices: range) -> TokenizedChunk:
    return _work(indices)


def _chunks(work: _Work, processes: int | None) -> Generator[TokenizedChunk]:
    """Tokenizes on `processes` cores, or on all. The chunks come in order, with only a few in memory at a time."""
    total = len(work.split.rows)
    step = rows_per_batch(work.split.rows, CHUNK_BYTES)
    if work.fitting.images:
        step = min(step, CHUNK_ROWS_WITH_IMAGES)
    parts = (range(start, min(start + step, total)) for start in range(0, total, step))
    processes = min(processes or len(os.sched_getaffinity(0)), total // step)
    if processes < 2:
        yield from map(work, parts)
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each process warns that it was forked
    fork = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, fork, initializer=_start_process, initargs=(work, os.getpid()))
    pending: deque[Future[TokenizedChunk]] = deque()
    try:
        for part in parts:
            pending.append(pool.submit(_work_on, part))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        message = f"One of the {processes} tokenizing processes was killed, most likely for lack of memory."
        raise Failure(Finding("data-process-killed", message, "set dataset_num_proc to fewer.")) from None
    finally:
        pool.shutdown(cancel_futures=True)
