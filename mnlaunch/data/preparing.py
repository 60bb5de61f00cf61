"""Tokenizes, cuts and packs a split on all cores into the cache, and judges what is left to train on."""

import hashlib
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, IterableDataset, List, Value, concatenate_datasets
from trl.data_utils import pack_dataset

from mnlaunch.data.cache import Cache, key_of
from mnlaunch.data.formats import method_in
from mnlaunch.data.progress import progress
from mnlaunch.data.report import LISTED_ROWS, DataReport, Fault, Occurrences, finding_of
from mnlaunch.data.sources import IMAGE_COLUMNS
from mnlaunch.data.splits import DataSplit, Options, Rows
from mnlaunch.data.table import PAIR_COLUMNS, Row, rows_of, rows_per_batch
from mnlaunch.data.template import MODEL
from mnlaunch.data.tokenizing import IGNORED, NO_TURNS, RowTokenizer, Tokens
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.mixture import accepted
from mnlaunch.runtime.processes import end_with_parent

SAMPLE_ROWS = 1000  # that are checked of a stream, and by `submit`
CHUNK_BYTES = 1 << 19  # of rows, for one process at a time

_COLUMNS = ("input_ids", "labels")
_TOKENS_FILE, _PACKED_FILE, _DIGESTS_FILE, _REPORT_FILE = "tokens.arrow", "packed.arrow", "digests", "report.json"


@dataclass(frozen=True)
class Fitting:
    """How rows are fitted to max_length: by cutting, or by packing."""

    max_length: int | None
    keep_end: bool
    packing: str | None  # TRL's strategy
    drops_unlabelled: bool
    encoder_decoder: bool
    pairs: bool

    @classmethod
    def of(cls, options: Options, packs: bool, encoder_decoder: bool) -> "Fitting":
        limit = options["max_length"]
        if limit is not None and limit < 1:
            raise Failure(Finding("invalid-value", f"max_length is {limit}.", "give a number of tokens, or null."))
        if encoder_decoder and (packs or options["padding_free"] or options["label_smoothing_factor"]):
            message = "An encoder-decoder trains on `prompt` and `completion` text, unpacked and unsmoothed."
            fix = "leave packing, padding_free and label_smoothing_factor off."
            raise Failure(Finding("data-invalid", message, fix))
        if packs and limit is None:
            raise Failure(Finding("contradiction", "packing is set, and max_length is null.", "set max_length."))
        drops = (limit is not None and not packs) or options.get("assistant_only_loss", False)
        keep_end = options["truncation_mode"] == "keep_end" and not packs
        packing = options["packing_strategy"] if packs else None
        return cls(limit, keep_end, packing, drops, encoder_decoder, pairs=method_in(options).row_form == "pair")

    @property
    def features(self) -> Features:
        return Features(dict.fromkeys(PAIR_COLUMNS if self.pairs else _COLUMNS, List(Value("int32"))))

    def cut(self, tokens: Tokens) -> Tokens:
        """What will be trained of the row. Of the packing strategies, only bfd loses a long row's end."""
        if self.max_length is None or self.packing not in (None, "bfd"):
            return tokens
        rejected = tokens.rejected and self.cut(tokens.rejected)
        return Tokens(self._cut(tokens.input_ids), self._cut(tokens.labels), rejected=rejected)

    def _cut(self, ids: list[int]) -> list[int]:
        limit = self.max_length or len(ids)
        if self.encoder_decoder and len(ids) > limit:  # its tokenizer keeps the closing token
            return [*ids[: limit - 1], ids[-1]]
        return ids[-limit:] if self.keep_end else ids[:limit]

    def stored(self, tokens: Tokens, cut: Tokens) -> Row | None:
        """What goes to the trainer or the packer: the rows that TRL keeps, so that their order is TRL's."""
        if tokens.rejected:
            return self._stored_pair(tokens, tokens.rejected)
        stored = tokens if self.packing else cut
        is_unlabelled = stored.labels.count(IGNORED) == len(stored.labels)
        if not stored.input_ids or (is_unlabelled and self.drops_unlabelled):
            return None
        return {"input_ids": stored.input_ids, "labels": stored.labels}

    def _stored_pair(self, chosen: Tokens, rejected: Tokens) -> Row | None:
        """It stays whole, since TRL's collator cuts it."""
        start = chosen.labels.count(IGNORED)
        if self.max_length is not None and start >= self.max_length and not self.keep_end:
            return None
        parts = chosen.input_ids[:start], chosen.input_ids[start:], rejected.input_ids[start:]
        return dict(zip(PAIR_COLUMNS, parts, strict=True))

    @property
    def cut_fault(self) -> Fault:
        what = f"max_length ({self.max_length}) cuts off its {'start' if self.keep_end else 'end'}"
        return Fault("data-rows-cut", "warning", what, "raise max_length; `mnlaunch data` shows the rows' lengths.")

    @property
    def dropped_fault(self) -> Fault:
        what = f"max_length ({self.max_length}) leaves none of its trained tokens, so it is dropped"
        return Fault("data-rows-dropped", "warning", what, "raise max_length; `mnlaunch data` shows the rows' lengths.")


@dataclass(frozen=True)
class Prepared:
    split: DataSplit
    fitting: Fitting
    rows: Rows  # for the trainer
    report: DataReport
    digests: np.ndarray  # of each row's tokens
    is_sample: bool  # whether the report covers only the first rows


@dataclass(frozen=True)
class _Chunk:
    batch: pa.RecordBatch
    digests: bytes
    report: DataReport


def is_preparable(rows: object, options: Options) -> bool:
    """Images, rows that are packed already and rows that a script makes on the fly are left to TRL."""
    skips = (options.get("dataset_kwargs") or {}).get("skip_prepare_dataset")
    if skips or not isinstance(rows, Dataset | IterableDataset):
        return False
    if isinstance(rows, Dataset) and rows.format["type"] == "custom":
        return False
    return not {*IMAGE_COLUMNS, "seq_lengths"} & set(rows.column_names or next(iter(rows), ()))


class Preparer:
    def __init__(self, tokenize: RowTokenizer, options: Options, cache: Cache) -> None:
        self.tokenize, self._options, self._cache = tokenize, options, cache
        self._encoder_decoder: bool = tokenize.model.config.is_encoder_decoder
        self._shuffles = options.get("shuffle_dataset") and not self._encoder_decoder

    def prepare(self, split: DataSplit, *, evaluation: bool = False) -> Prepared:
        options, fitting = self._options, self._fitting(evaluation)
        if isinstance(split.rows, IterableDataset):
            return self._prepare_stream(split, fitting)
        # TRL's packs depend on the order of the rows, and on how they are shared between processes.
        packs_now = bool(fitting.packing) and not split.streaming
        seed = options["seed"] if self._shuffles else None
        packing = [seed, options["dataset_num_proc"]] if packs_now else None
        key = key_of(split.content_key(), self.tokenize.identity, asdict(fitting), packing)
        folder = self._cache.folder(f"tokens-{key}", partial(self._fill, split.rows, fitting, packs_now))
        rows = _open_rows(folder)
        if split.streaming:
            rows = self._packed_stream(rows.to_iterable_dataset(), fitting)
        elif self._shuffles:
            rows = rows.shuffle(seed=options["seed"], keep_in_memory=True)
        report = DataReport.from_json((folder / _REPORT_FILE).read_text())
        digests = np.memmap(folder / _DIGESTS_FILE, np.uint64, "r") if len(split.rows) else np.empty(0, np.uint64)
        return Prepared(split, fitting, rows, report, digests, is_sample=False)

    def _fill(self, rows: Dataset, fitting: Fitting, packs: bool, folder: Path) -> None:
        report = DataReport()
        with (
            pa.OSFile(str(folder / _TOKENS_FILE), "wb") as file,
            pa.ipc.new_stream(file, fitting.features.arrow_schema) as writer,
            open(folder / _DIGESTS_FILE, "wb") as digests,
            progress(f"Tokenizing {len(rows):,} rows", len(rows)) as advance,
            closing(_chunks(_Work(rows, self.tokenize, fitting), self._options["dataset_num_proc"])) as chunks,
        ):
            for chunk in chunks:
                if len(chunk.batch):
                    writer.write_batch(chunk.batch)
                digests.write(chunk.digests)
                report.add(chunk.report)
                advance(chunk.report.counts.rows)
        if packs and report.counts.sequences:
            report.counts.sequences = self._pack(folder, fitting)
        (folder / _REPORT_FILE).write_text(report.to_json())

    def _pack(self, folder: Path, fitting: Fitting) -> int:
        rows = _open_rows(folder)
        if self._shuffles:
            rows = rows.shuffle(seed=self._options["seed"], keep_in_memory=True)
        settings = {"num_proc": self._options["dataset_num_proc"], "cache_file_name": str(folder / _PACKED_FILE)}
        packed = pack_dataset(rows, fitting.max_length, fitting.packing, {**settings, "desc": "Packing"})
        (folder / _TOKENS_FILE).unlink()
        return len(packed)

    def _prepare_stream(self, split: DataSplit, fitting: Fitting) -> Prepared:
        """Its first rows are checked now, and the others as the trainer reaches them."""
        chunk = _tokenized(islice(split.rows, SAMPLE_ROWS), 0, self.tokenize, fitting)
        tokenize = partial(_stream_row, self.tokenize, fitting, split.files[:1], accepted(self._options))
        rows = split.rows.map(tokenize, with_indices=True).select_columns(list(fitting.features))
        rows = self._packed_stream(rows.filter(_has_tokens), fitting)
        is_sample = chunk.report.counts.rows == SAMPLE_ROWS
        return Prepared(split, fitting, rows, chunk.report, np.frombuffer(chunk.digests, np.uint64), is_sample)

    def warnings(self, given: Rows, left: Rows, *, renders: bool, evaluation: bool) -> list[Finding]:
        """For rows that TRL has prepared: how many are left, and what the template leaves out of the first."""
        noun = "evaluation rows" if evaluation else "training rows"
        fitting = self._fitting(evaluation)
        findings = []
        if isinstance(given, Dataset) and isinstance(left, Dataset) and not fitting.packing and len(left) < len(given):
            message = f"max_length ({fitting.max_length}) leaves {len(left):,} of the {len(given):,} {noun}."
            code = "data-rows-dropped" if len(left) else "data-no-rows"
            findings.append(Finding(code, message, "raise max_length.", "warning" if len(left) else "error"))
        report = _tokenized(islice(given, SAMPLE_ROWS if renders else 0), 0, self.tokenize, fitting).report
        for fault, seen in report.faults.items():
            if fault.code == "data-template-drops":
                fault = fault._replace(severity="warning", fix="use a chat template that renders that.")
                findings.append(
                    finding_of(fault, seen, DataSplit.of(given), report.counts.rows, f"{noun} in the sample")
                )
        return self._named(findings)

    def _named(self, findings: list[Finding]) -> list[Finding]:
        return [replace(item, message=item.message.replace(MODEL, self.tokenize.model.name)) for item in findings]

    def _fitting(self, evaluation: bool) -> Fitting:
        options = self._options
        has_own = evaluation and options.get("eval_packing") is not None
        return Fitting.of(options, bool(options.get("eval_packing" if has_own else "packing")), self._encoder_decoder)

    def _packed_stream(self, rows: IterableDataset, fitting: Fitting) -> IterableDataset:
        if fitting.packing:
            rows = rows.shuffle(seed=self._options["seed"]) if self._shuffles else rows
            rows = pack_dataset(rows, fitting.max_length, fitting.packing)
        return rows.shuffle(seed=self._options["seed"]) if self._shuffles else rows

    def findings(self, train: Prepared | None, evaluations: Iterable[Prepared]) -> list[Finding]:
        findings = _judged(train, "training rows") if train else []
        for evaluation in evaluations:
            findings += _judged(evaluation, "evaluation rows") + (_overlap(train, evaluation) if train else [])
        accepts = accepted(self._options)
        return self._named([replace(item, severity="warning") if item.code in accepts else item for item in findings])


def _open_rows(folder: Path) -> Dataset:
    files = sorted(folder.glob("packed*.arrow")) or [folder / _TOKENS_FILE]
    return concatenate_datasets([Dataset.from_file(str(file)) for file in files])


def _judged(prepared: Prepared, noun: str) -> list[Finding]:
    report, fitting = prepared.report, prepared.fitting
    total = report.counts.rows
    noun = f"{noun} in the sample" if prepared.is_sample else noun
    findings = []
    for fault, seen in report.faults.items():
        if fault == fitting.dropped_fault and 2 * seen.count > total and not prepared.is_sample:
            fix = f"{fault.fix} To go on with the rest, add {fault.code} to dataset_accept."
            fault = fault._replace(severity="error", fix=fix)
        if fault == NO_TURNS and seen.count == total and not prepared.is_sample:
            fault = fault._replace(severity="error")
        findings.append(finding_of(fault, seen, prepared.split, total, noun))
    has_bad_rows = any(fault.severity == "error" for fault in report.faults)
    if not report.counts.trained_tokens and not has_bad_rows and not prepared.is_sample:
        is_cut = fitting.dropped_fault in report.faults
        message = f"None of the {total:,} {noun} is left with a token to train on."
        fix = f"raise max_length, which is {fitting.max_length}." if is_cut else "give the rows something to learn."
        findings.append(Finding("data-no-rows", message, fix, file=next(iter(prepared.split.files), None)))
    return findings


def _overlap(train: Prepared, evaluation: Prepared) -> list[Finding]:
    shared = np.zeros(len(evaluation.digests), bool)
    for start in range(0, len(train.digests), 1 << 22):
        shared |= np.isin(evaluation.digests, train.digests[start : start + (1 << 22)])
    rows = np.flatnonzero(shared & (evaluation.digests != 0))
    if not len(rows):
        return []
    what = "it is evaluated, and the training rows have it too, so the evaluation loss will look better than it is"
    fault = Fault("data-overlap", "warning", what, "remove the repeated rows.")
    seen = Occurrences(len(rows), rows[:LISTED_ROWS].tolist())
    return [finding_of(fault, seen, evaluation.split, len(shared), "evaluation rows")]


def _tokenized(rows: Iterable[Row], first: int, tokenize: RowTokenizer, fitting: Fitting) -> _Chunk:
    report, digests, kept = DataReport(), bytearray(), []
    counts = report.counts
    for index, row in enumerate(rows, first):
        whole = tokenize(row)
        cut = fitting.cut(whole)
        stored = fitting.stored(whole, cut)
        trained = trained_tokens(cut, fitting)
        is_cut = _size(cut) < _size(whole) or len(cut.labels) < len(whole.labels)
        is_lost = is_cut and not trained and trained_tokens(whole, fitting) > 0
        fitting_faults = [fitting.dropped_fault if is_lost else fitting.cut_fault] if is_cut else []
        for fault in whole.faults + fitting_faults:
            report.note(fault, [index])
        report.has_chats |= whole.is_chat
        counts.rows += 1
        counts.rows_cut += is_cut and not is_lost
        counts.rows_dropped += is_lost or stored is None
        if whole.input_ids:
            report.lengths[max(len(each.input_ids) for each in whole.sequences)] += 1
        digests += _digest(whole, fitting)
        if stored:
            kept.append(stored)
            counts.tokens += _size(cut)
            counts.trained_tokens += trained
    counts.sequences = len(kept)
    return _Chunk(pa.RecordBatch.from_pylist(kept, fitting.features.arrow_schema), bytes(digests), report)


def _size(tokens: Tokens) -> int:
    return sum(len(each.input_ids) for each in tokens.sequences)


def trained_tokens(tokens: Tokens, fitting: Fitting) -> int:
    """A decoder has nothing to predict its first token from."""
    labels = tokens.labels if fitting.encoder_decoder else tokens.labels[1:]
    own = len(labels) - labels.count(IGNORED)
    return own + trained_tokens(tokens.rejected, fitting) if tokens.rejected else own


def _digest(tokens: Tokens, fitting: Fitting) -> bytes:
    ids = tokens.input_ids + tokens.labels if fitting.encoder_decoder else tokens.input_ids
    ids = ids + tokens.rejected.input_ids if tokens.rejected else ids
    return hashlib.blake2b(np.array(ids, np.int32), digest_size=8).digest() if ids else bytes(8)


def _stream_row(
    tokenize: RowTokenizer, fitting: Fitting, files: list[str], accepts: tuple[str, ...], row: Row, index: int
) -> Row:
    whole = tokenize(row)
    if errors := [fault for fault in whole.faults if fault.severity == "error" and fault.code not in accepts]:
        message = f"Row {index + 1}: {errors[0].what.replace(MODEL, tokenize.model.name)}."
        raise Failure(Finding(errors[0].code, message, errors[0].fix, file=next(iter(files), None)))
    return fitting.stored(whole, fitting.cut(whole)) or {name: [] for name in fitting.features}


def _has_tokens(row: Row) -> bool:
    return any(row.values())


@dataclass(frozen=True)
class _Work:
    rows: Dataset
    tokenize: RowTokenizer
    fitting: Fitting

    def __call__(self, indices: range) -> _Chunk:
        return _tokenized(rows_of(self.rows, indices), indices.start, self.tokenize, self.fitting)


_work: _Work  # of a tokenizing process, which inherits it: nothing large is pickled


def _start_process(work: _Work, parent: int) -> None:
    global _work
    _work = work
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them


def _work_on(indices: range) -> _Chunk:
    return _work(indices)


def _chunks(work: _Work, processes: int | None) -> Generator[_Chunk]:
    """In order, with only a few in memory."""
    total, step = len(work.rows), rows_per_batch(work.rows, CHUNK_BYTES)
    parts = (range(start, min(start + step, total)) for start in range(0, total, step))
    processes = min(processes or len(os.sched_getaffinity(0)), total // step)
    if processes < 2:
        yield from map(work, parts)
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each process warns that it was forked
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_process, (work, os.getpid()))
    pending: deque[Future[_Chunk]] = deque()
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
