"""A job's data as the ranks will see it, found on a login node: with no GPU, no weights and no process group."""

import dataclasses
import logging
import pkgutil
import re
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

from datasets import Dataset
from trl import ScriptArguments

from mnlaunch import hub
from mnlaunch.artifacts import row_rules
from mnlaunch.data.cache import Cache
from mnlaunch.data.cells import plain_name
from mnlaunch.data.formats import CONVERSATIONS
from mnlaunch.data.image_survey import images_key
from mnlaunch.data.messages import ANSWERS, QUESTIONS
from mnlaunch.data.model import TEMPLATE_SUFFIXES, Model, adapters_processor
from mnlaunch.data.pairs import tokenizer_of
from mnlaunch.data.preparing import SAMPLE_ROWS, Prepared, Preparer, is_preparable, rows_to_tokenize
from mnlaunch.data.reading import FormUsed
from mnlaunch.data.splits import Options, RowOrigin, Splits, open_splits
from mnlaunch.data.table import Row
from mnlaunch.data.tokenizing import IGNORED, RowTokenizer, Tokens
from mnlaunch.families.adapter import SavedAdapter
from mnlaunch.findings import Failure, Finding, listed
from mnlaunch.job.mixture import sources_of
from mnlaunch.job.schema import Job
from mnlaunch.job.train import present_name, row_rules_of
from mnlaunch.methods import METHODS

logger = logging.getLogger("mnlaunch")

MOST_BINS = 12
_LEADING_TOKENS = 8


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of a row, as text, that are all trained or all not."""

    text: str
    trained: bool


@dataclass(frozen=True)
class RenderedRow:
    """A row as the model will see it, after the chat template and max_length."""

    place: RowOrigin
    spans: list[Span]
    rejected: list[Span] | None = None  # of a preference pair, where `spans` are the chosen sequence's


@dataclass(frozen=True)
class Bin:
    """A bar of the histogram: the number of rows whose length in tokens is in this range."""

    shortest: int
    longest: int
    rows: int


@dataclass(frozen=True)
class SourceReading:
    """How a data set's rows were read.

    Attributes:
        file: Its one file, or else its name.
        form: The name of the form that they came in.
        chat_template: Whether the chat template renders them.
        columns: The columns that were read.
        unused_columns: The others.
    """

    file: str
    form: str
    chat_template: bool
    columns: list[str]
    unused_columns: list[str]


@dataclass(frozen=True)
class Preview:
    """What `mnlaunch data` shows: the findings, the prepared splits, and a few training rows."""

    findings: list[Finding]
    splits: dict[str, Prepared] = dataclasses.field(default_factory=dict)  # train, and evaluation if the job has it
    rows: list[RenderedRow] = dataclasses.field(default_factory=list)
    readings: list[SourceReading] = dataclasses.field(default_factory=list)
    notes: list[Finding] = dataclasses.field(default_factory=list)  # on the readings


def options_of(job: Job) -> Options:
    """The options that the ranks' parser will give.

    TRL's config itself cannot be made here, since it wants the job's devices.
    """
    config_class = pkgutil.resolve_name(METHODS[job.method].config_class)
    options: dict[str, object] = {"method": job.method, "cp": job.parallel.cp}
    for field in (*dataclasses.fields(ScriptArguments), *dataclasses.fields(config_class)):
        options[field.name] = field.default
    if not job.script:
        options[row_rules.OPTION] = row_rules_of(job)
        if not row_rules.are_first(options):
            options["max_length"] = None
    for key, value in job.train.items():
        name = present_name(key)
        if value is not None or name == "max_length":  # for the others, null means the default
            options[name] = value
    return options


def preview(job: Job, shown_rows: int) -> Preview:
    """Checks and tokenizes every row, and renders `shown_rows` of them. The tokens stay in the cache for the ranks."""
    options = options_of(job)
    cache = Cache.default()
    splits = open_splits(options, cache)
    if not is_preparable(splits.train.rows, options):
        return Preview([*splits.findings, _left_to_trl(job)])
    model = _model(job, options, fetch=True)
    preparer = Preparer(tokenizer_of(model, options), options, cache)
    prepared = _prepared(preparer, splits)
    train, *evaluations = prepared.values()
    findings = splits.findings + preparer.findings(train, evaluations)

    has_template = bool(model.tokenizer.chat_template)
    has_own_format = any(source.format for source in sources_of(options))  # which is there to replace the template
    readings = []
    notes = []
    for split in prepared.values():
        for file, form in split.split.forms:
            readings.append(SourceReading(file, form.name, form.is_chat and has_template, form.read, form.unused))
            if has_template and split is train and not has_own_format:
                notes += _without_template(file, form)
    rows = _rendered(train, preparer.tokenizer_for(train.fitting), shown_rows)
    return Preview(findings, prepared, rows, readings, notes)


def _without_template(file: str, form: FormUsed) -> list[Finding]:
    """A note where rows that look like a conversation do not go through the model's chat template."""
    if form.is_chat or form.name == "tokens":
        return []
    if form.name != "text":
        message = (
            "The model's chat template is not applied: as in TRL, the prompt and what follows it are plain text, "
            "and are joined with nothing between them."
        )
        fix = "for a chat model, rename prompt to question, with `rename` in an entry of `datasets`."
        return [Finding("data-template-unused", message, fix, "info", file=file)]
    turns = [name for name in form.unused if plain_name(name) in (*QUESTIONS, *ANSWERS, *CONVERSATIONS)]
    if not turns:
        return []
    message = (
        f"The column {form.read[0]} is trained, all of it, and not {listed(turns)}. "
        "So the model's chat template is not applied."
    )
    fix = "to train on those columns as a conversation, list them under `columns` in an entry of `datasets`."
    return [Finding("data-template-unused", message, fix, "info", file=file)]


def sample_findings(job: Job) -> list[Finding]:
    """What is wrong with the first rows of each data set. It uses neither the network nor the cache."""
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
        prepared = list(_prepared(preparer, splits).values())
        rows_read = sum(split.report.counts.rows for split in prepared)
        # A sample of a mixture ignores its slices and fractions, so it never is the job's data.
        if rows_read >= SAMPLE_ROWS or "datasets" in job.train:
            prepared = [replace(split, is_sample=True) for split in prepared]
        train, *evaluations = prepared
        return splits.findings + preparer.findings(train, evaluations)


def sample_has_images(job: Job) -> bool:
    """Whether any of the first training rows has an image. False for rows that cannot be read: `preview` says why."""
    options = options_of(job)
    with tempfile.TemporaryDirectory(prefix="mnlaunch-data-") as scratch:
        cache = Cache(Path(scratch))
        try:
            split = open_splits(options, cache, SAMPLE_ROWS).train
        except Failure:
            return False
        return images_key(split, options, cache, has_tower=True) is not None


def prepared_splits(job: Job, *, sample: bool) -> dict[str, Prepared]:
    """The job's splits as in a `Preview`, for their counts and lengths. It does not use the network.

    Args:
        job: The job.
        sample: Whether to measure only the first rows of each data set. Otherwise the tokens stay in the cache.

    Returns:
        Nothing if the rows are left to TRL.
    """
    options = options_of(job)
    with tempfile.TemporaryDirectory(prefix="mnlaunch-data-") as scratch:
        cache = Cache(Path(scratch)) if sample else Cache.default()
        splits = open_splits(options, cache, SAMPLE_ROWS if sample else None)
        if not is_preparable(splits.train.rows, options):
            return {}
        preparer = Preparer(tokenizer_of(_model(job, options, fetch=False), options), options, cache)
        return _prepared(preparer, splits)


def _left_to_trl(job: Job) -> Finding:
    message = "These rows go to TRL as they are, since they are packed, or skip_prepare_dataset is set."
    return job.finding("data-not-checked", "train", message, "", "info")


def _prepared(preparer: Preparer, splits: Splits) -> dict[str, Prepared]:
    prepared = {"train": preparer.prepare(splits.train)}
    if splits.evaluation:
        prepared["evaluation"] = preparer.prepare(splits.evaluation, evaluation=True)
    return prepared


def _model(job: Job, options: Options, fetch: bool) -> Model:
    """The job's config and tokenizer. Without `fetch`, those on the hub must be in its cache."""
    name = options.get("model_name_or_path")
    if not name:
        raise Failure(job.finding("missing-key", "train", "train.model_name_or_path is not set.", "set it."))
    loading = {"trust_remote_code": bool(options["trust_remote_code"])}
    template = options.get("chat_template_path") or ""
    if hub.is_hub_name(template) and not template.endswith(TEMPLATE_SUFFIXES):
        options = {**options, "chat_template_path": _folder(hub.HubModel(template), fetch)}
    on_hub = hub.HubModel.of(job.train, job.env)
    folder = _folder(on_hub, fetch) if on_hub else name
    processor = None
    if adapter := SavedAdapter.named_by(job.train, job.env):
        base_on_hub = hub.HubModel.of(adapter.on_base(job.train), job.env)
        folder = _folder(base_on_hub, fetch) if base_on_hub else adapter.base
        processor = adapters_processor(adapter, folder, loading)
    model = Model.load(folder, options, loading, processor)
    return replace(model, name=template or name)


def _folder(model: hub.HubModel, fetch: bool) -> str:
    folder = model.fetch(logger.info, weights=False) if fetch else model.cached(weights=False)
    if folder is None:
        raise Failure(Finding("path-missing", f"{model.name} is neither a folder here nor in the hub's cache."))
    return str(folder)


def _rendered(prepared: Prepared, tokenize: RowTokenizer, count: int) -> list[RenderedRow]:
    rendered = []
    for index, row in _spread(prepared, count):
        tokens = prepared.fitting.fit(tokenize(row)).kept
        if not tokens.input_ids:
            continue
        rejected = _spans(tokens.rejected, tokenize.model) if tokens.rejected else None
        rendered.append(RenderedRow(prepared.split.origin(index), _spans(tokens, tokenize.model), rejected))
    return rendered


def _spread(prepared: Prepared, count: int) -> list[tuple[int, Row]]:
    """Rows with their indices: a stream's first, or a table's evenly spread, so that each part of a mixture shows."""
    split = prepared.split
    rows = split.rows
    if not isinstance(rows, Dataset):
        return list(enumerate(islice(rows, count)))
    last = len(rows) - 1
    gaps = max(count - 1, 1)
    indices = sorted({last * step // gaps for step in range(count)})
    return [
        (index, row) for index in indices for row in rows_to_tokenize(split, range(index, index + 1), prepared.fitting)
    ]


def _spans(tokens: Tokens, model: Model) -> list[Span]:
    if model.config.is_encoder_decoder:
        ids = tokens.input_ids + tokens.labels
        trained = [False] * len(tokens.input_ids) + [True] * len(tokens.labels)
    else:
        ids = tokens.input_ids
        trained = [False] + [label != IGNORED for label in tokens.labels[1:]]  # nothing predicts the first token
    spans = []
    start = 0
    for is_trained, run in groupby(trained):
        end = start + len(list(run))
        # With some tokens before them, since a tokenizer drops the space before the first token that it decodes.
        lead = max(start - _LEADING_TOKENS, 0)
        before = _decoded(ids[lead:start], model)
        text = _decoded(ids[lead:end], model)[len(before) :]
        spans.append(Span(_with_short_images(text, model) if tokens.images else text, is_trained))
        start = end
    return spans


def _with_short_images(text: str, model: Model) -> str:
    """The text with each image's tokens counted, as in `<image_soft_token> x 256`."""
    token = model.tokenizer.convert_ids_to_tokens(model.config.image_token_id)
    return re.sub(f"(?:{re.escape(token)} ?)+", lambda run: f"{token} x {run[0].count(token)}", text)


def _decoded(ids: list[int], model: Model) -> str:
    """The tokens' text, without a last character that they only begin."""
    return model.tokenizer.decode(ids, clean_up_tokenization_spaces=False).rstrip("\ufffd")


def histogram(lengths: Counter[int]) -> list[Bin]:
    """At most MOST_BINS bins of one width, a power of two, from the number of rows of each length.

    The last bin also takes the longest hundredth of the rows, which would squeeze the others together.
    """
    if not lengths:
        return []
    shortest = min(lengths)
    usual = _percentile(lengths, 0.99)
    width = 1
    while _bin_index(usual, width) - _bin_index(shortest, width) >= MOST_BINS:
        width *= 2
    first = _bin_index(shortest, width)
    last = _bin_index(usual, width)

    rows: Counter[int] = Counter()
    for length, count in lengths.items():
        rows[min(_bin_index(length, width), last)] += count
    bins = [Bin(index * width + 1, (index + 1) * width, rows[index]) for index in range(first, last + 1)]
    bins[-1] = replace(bins[-1], longest=max(bins[-1].longest, max(lengths)))
    return bins


def _bin_index(length: int, width: int) -> int:
    """Bin 0 holds the lengths from 1 to `width`."""
    return (length - 1) // width


def _percentile(lengths: Counter[int], share: float) -> int:
    """The least length that this share of the rows stay within."""
    wanted = share * lengths.total()
    rows = 0
    for length in sorted(lengths):
        rows += lengths[length]
        if rows >= wanted:
            break
    return length
