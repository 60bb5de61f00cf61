"""A job's data as the ranks will see it, found on a login node: with no GPU, no weights and no process group."""

import dataclasses
import logging
import pkgutil
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice
from pathlib import Path

from datasets import Dataset
from trl import ScriptArguments

from mnlaunch import hub
from mnlaunch.data.cache import Cache
from mnlaunch.data.pairs import tokenizer_of
from mnlaunch.data.preparing import SAMPLE_ROWS, Prepared, Preparer, is_preparable
from mnlaunch.data.splits import Options, Place, Splits, open_splits
from mnlaunch.data.table import rows_of
from mnlaunch.data.tokenizing import IGNORED, Model, RowTokenizer, Tokens
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.schema import Job
from mnlaunch.job.train import present_name
from mnlaunch.methods import METHODS

logger = logging.getLogger("mnlaunch")

MOST_BINS = 12


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class RenderedRow:
    place: Place
    spans: list[Span]
    rejected: list[Span] | None = None  # of a preference pair, where `spans` are the chosen sequence's


@dataclass(frozen=True)
class Bin:
    shortest: int
    longest: int
    rows: int


@dataclass(frozen=True)
class Preview:
    findings: list[Finding]
    splits: dict[str, Prepared] = dataclasses.field(default_factory=dict)  # train, and evaluation if the job has it
    rows: list[RenderedRow] = dataclasses.field(default_factory=list)


def options_of(job: Job) -> Options:
    """What the ranks' parser gives. TRL's config itself cannot be made here, since it wants the job's devices."""
    groups = ScriptArguments, pkgutil.resolve_name(METHODS[job.method].config_class)
    defaults = {item.name: item.default for group in groups for item in dataclasses.fields(group)}
    defaults["method"] = job.method
    given = {present_name(name): value for name, value in job.train.items()}
    return defaults | {name: value for name, value in given.items() if value is not None or name == "max_length"}


def preview(job: Job, shown_rows: int) -> Preview:
    """Checks every row, and leaves the tokens in the cache."""
    options, cache = options_of(job), Cache.default()
    splits = open_splits(options, cache)
    if not is_preparable(splits.train.rows, options):
        return Preview([*splits.findings, _left_to_trl(job)])
    preparer = Preparer(tokenizer_of(_model(job, options, fetch=True), options), options, cache)
    prepared = _prepared(preparer, splits)
    findings = splits.findings + preparer.findings(prepared["train"], [*prepared.values()][1:])
    return Preview(findings, prepared, _rendered(prepared["train"], preparer.tokenize, shown_rows))


def sample_findings(job: Job) -> list[Finding]:
    """Of the first rows of each data set. It uses neither the network nor the cache."""
    options = options_of(job)
    with tempfile.TemporaryDirectory(prefix="mnlaunch-data-") as scratch:
        cache = Cache(Path(scratch))
        splits = open_splits(options, cache, SAMPLE_ROWS)
        if not is_preparable(splits.train.rows, options):
            return [*splits.findings, _left_to_trl(job)]
        try:
            model = _model(job, options, fetch=False)
        except Failure as failure:
            if failure.findings[0].code != "path-missing":
                raise
            message = f"A sample of the rows was read, but not tokenized. {failure.findings[0].message}"
            fix = "run `mnlaunch data JOB` where the tokenizer is, or can be fetched."
            return [*splits.findings, job.finding("data-not-checked", "train", message, fix, "info")]
        preparer = Preparer(tokenizer_of(model, options), options, cache)
        prepared = [*_prepared(preparer, splits).values()]
        if sum(part.report.counts.rows for part in prepared) >= SAMPLE_ROWS or "datasets" in job.train:
            prepared = [replace(part, is_sample=True) for part in prepared]
        return splits.findings + preparer.findings(prepared[0], prepared[1:])


def _left_to_trl(job: Job) -> Finding:
    message = "These rows go to TRL as they are, since they have images, are packed, or skip_prepare_dataset is set."
    return job.finding("data-not-checked", "train", message, "", "info")


def _prepared(preparer: Preparer, splits: Splits) -> dict[str, Prepared]:
    prepared = {"train": preparer.prepare(splits.train)}
    if splits.evaluation:
        prepared["evaluation"] = preparer.prepare(splits.evaluation, evaluation=True)
    return prepared


def _model(job: Job, options: Options, fetch: bool) -> Model:
    name = options.get("model_name_or_path")
    if not name:
        raise Failure(job.finding("missing-key", "train", "train.model_name_or_path is not set.", "set it."))
    loading = {"trust_remote_code": bool(options["trust_remote_code"])}
    template = options.get("chat_template_path") or ""
    if hub.is_hub_name(template) and not template.endswith((".jinja", ".j2")):
        options = {**options, "chat_template_path": _folder(hub.HubModel(template), fetch)}
    on_hub = hub.HubModel.of(job.train, job.env)
    model = Model.load(_folder(on_hub, fetch) if on_hub else name, options, loading)
    return replace(model, name=template or name)


def _folder(model: hub.HubModel, fetch: bool) -> str:
    folder = model.fetch(logger.info, weights=False) if fetch else model.cached(weights=False)
    if folder is None:
        raise Failure(Finding("path-missing", f"{model.name} is neither a folder here nor in the hub's cache."))
    return str(folder)


def _rendered(prepared: Prepared, tokenize: RowTokenizer, count: int) -> list[RenderedRow]:
    """Evenly spread, so that each part of a mixture has its chance."""
    rows = prepared.split.rows
    if isinstance(rows, Dataset):
        last = len(rows) - 1
        indices = sorted({last * step // max(count - 1, 1) for step in range(count)})
        chosen = [(index, next(rows_of(rows, range(index, index + 1)))) for index in indices]
    else:
        chosen = list(enumerate(islice(rows, count)))
    cut = [(index, prepared.fitting.cut(tokenize(row))) for index, row in chosen]
    return [
        RenderedRow(prepared.split.place(index), *(_spans(each, tokenize.model) for each in row.sequences))
        for index, row in cut
        if row.input_ids
    ]


def _spans(tokens: Tokens, model: Model) -> list[Span]:
    ids, trained = tokens.input_ids, [False, *(label != IGNORED for label in tokens.labels[1:])]
    if model.config.is_encoder_decoder:
        ids, trained = ids + tokens.labels, [False] * len(ids) + [True] * len(tokens.labels)
    spans, end, shown = [], 0, ""
    for is_trained, run in groupby(trained):
        end += len(list(run))
        # From the start each time, since a tokenizer drops the space before the first token that it decodes.
        text = model.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False).rstrip("\ufffd")
        spans.append(Span(text[len(shown) :], is_trained))
        shown = text
    return spans


def histogram(lengths: Counter[int]) -> list[Bin]:
    """Bins of one round width. The last also takes the longest hundredth, which would squeeze the others together."""
    if not lengths:
        return []
    ordered, total = sorted(lengths), lengths.total()
    running = accumulate(lengths[length] for length in ordered)
    usual = next(length for length, rows in zip(ordered, running, strict=True) if rows >= 0.99 * total)
    width = 1
    while (usual - 1) // width - (ordered[0] - 1) // width >= MOST_BINS:
        width *= 2
    first, last = (ordered[0] - 1) // width, (usual - 1) // width
    rows: Counter[int] = Counter()
    for length, count in lengths.items():
        rows[min((length - 1) // width, last)] += count
    bins = [Bin(index * width + 1, (index + 1) * width, rows[index]) for index in range(first, last + 1)]
    return [*bins[:-1], replace(bins[-1], longest=max(bins[-1].longest, ordered[-1]))]
