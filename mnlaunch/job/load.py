"""A file and command-line overrides become a Job, or every problem is reported at once."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from mnlaunch.findings import Finding, UsageError, nearest, ok
from mnlaunch.job import overlay, train
from mnlaunch.job.document import Document, KeyPath, dotted, parse
from mnlaunch.job.layout import Layout, arithmetic_findings
from mnlaunch.job.schema import Job
from mnlaunch.job.secrets import holds_secret, is_secret_name
from mnlaunch.job.text import read_text

_TEXT_KEYS = re.compile(r"name|script|cluster\.(master_addr|interface|hosts.*)|env\..*|slurm\..*")
_SIZE_KEYS = {"cluster", "parallel", "batch", "cluster.nodes", "cluster.procs_per_node", "parallel.tp", "batch.micro"}


def load_job(path: str | Path | None, overrides: Iterable[str] = (), *, trains: bool = True) -> Job:
    """Read a job. `overrides` are `key.path=value` texts; without `trains`, it need not name a model and data."""
    document = parse(read_text(path), str(path)) if path is not None else Document("")
    return _build(document, overrides, trains)


def job_from(data: Mapping[str, Any], *, trains: bool = True) -> Job:
    """Validate plain data, such as `job.model_dump()`, as if it were a file."""
    return _build(Document("", dict(data)), (), trains)


def job_of(document: Document, *, trains: bool = True) -> Job:
    """Validate a file that is parsed already."""
    return _build(document, (), trains)


def layout_of(job: Job, nodes: int, procs_per_node: int) -> Layout:
    """The job on a cluster of this size, with the checks that had to wait for the size."""
    layout = Layout.of(job, nodes, procs_per_node)
    if problems := train.contradictions(job, layout) + overlay.contradictions(job, layout):
        raise UsageError(*problems)
    return layout


def _build(document: Document, overrides: Iterable[str], trains: bool) -> Job:
    if not isinstance(document.data, dict | None):
        message, fix = "A job file is a set of `key: value` lines.", "start from `mnlaunch init`."
        raise UsageError(Finding("invalid-value", message, fix, file=document.file, line=1))
    findings = list(document.duplicates)
    locator = Job()
    locator._source = document
    data = _tidy(document.data or {}, Job, (), locator, findings)
    locator._overridden = {_override(data, text, document) for text in overrides}
    data = _as_typed(data, (), document)
    if document.file:
        data.setdefault("name", re.sub(r"[^\w.-]+", "-", Path(document.file).stem))

    job, rejected = _validate(data, locator, findings)
    job._source, job._overridden = document, locator._overridden
    if trains and not job.script:
        named = job.model_copy(update={"train": {key.lower().replace("-", "_"): v for key, v in job.train.items()}})
        findings += train.missing(named)
    update = {"deepspeed": overlay.typed(job.deepspeed)}
    if not job.script:
        spellings = {str(key[1]): text for key, text in document.spellings.items() if key[:-1] == ("train",)}
        update["train"], problems = train.typed(job, spellings)
        findings += problems
    findings += _text_findings(job)
    job = job.model_copy(update=update)
    findings += _consistency(job, rejected)
    if not ok(findings):
        raise UsageError(*sorted(dict.fromkeys(findings), key=lambda finding: finding.line or 0))
    return job


def _fields(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _section(annotation: Any) -> type[BaseModel] | None:
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None


def _tidy(data: dict[str, Any], model: type[BaseModel], path: KeyPath, at: Job, findings: list[Finding]) -> Any:
    """Fold the letter case of our own keys, and let an empty key mean its default."""
    tidy: dict[str, Any] = {}
    for key, value in data.items():
        name = key.strip().lower().replace("-", "_")
        here = (*path, name)
        if name != key:
            _alias_key(at._source, (*path, key), here)
        if name in tidy:
            findings.append(at.finding("duplicate-key", here, f"{dotted(here)} is set twice.", "keep one."))
        section = _section(_fields(model).get(name))
        if value is not None or name not in _fields(model):
            tidy[name] = _tidy(value, section, here, at, findings) if section and isinstance(value, dict) else value
    return tidy


def _alias_key(document: Document, old: KeyPath, new: KeyPath) -> None:
    tables: list[dict[KeyPath, Any]] = [document.lines, document.spellings]
    for table in tables:
        table.update({(*new, *key[len(old) :]): item for key, item in table.items() if key[: len(old)] == old})


def _override(data: dict[str, Any], text: str, document: Document) -> KeyPath:
    key, equals, value = text.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path) or len(path) > 16:
        message = f"--set {key!r:.80} is not of the form key=value."
        raise UsageError(Finding("invalid-value", message, "write it like --set parallel.tp=4.", file="command line"))
    # Only a value that opens like YAML is parsed as such: `a: b` and `x #1` stay text.
    quoted = value if value[:1] in "[{'\"" or re.fullmatch(r"[\w.+~-]*", value) else None
    parsed = parse(quoted, "command line") if quoted is not None and quoted != "-" else Document("", value)
    document.spellings = {old: item for old, item in document.spellings.items() if old[: len(path)] != path}
    document.spellings.update({(*path, *inner): item for inner, item in parsed.spellings.items()})
    for name in path[:-1]:
        if not isinstance(data.get(name), dict):
            data[name] = {}
        data = data[name]
    data[path[-1]] = parsed.data
    if parsed.data is None and path[0] != "train":
        del data[path[-1]]
    return path


def _as_typed(value: Any, path: KeyPath, document: Document) -> Any:
    """Where text is meant, keep it as it was typed: `account: 1.10` is not 1.1. Slurm's switches stay switches."""
    if isinstance(value, dict):
        return {key: _as_typed(item, (*path, key), document) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_typed(item, (*path, index), document) for index, item in enumerate(value)]
    if value is None or (isinstance(value, bool) and path[0] == "slurm") or not _TEXT_KEYS.fullmatch(dotted(path)):
        return value
    return document.spellings.get(path, str(value))


def _validate(data: dict[str, Any], at: Job, findings: list[Finding]) -> tuple[Job, set[str]]:
    """The job without its bad keys, so that the remaining checks can still run, and the names of those keys."""
    try:
        return Job.model_validate(data), set()
    except ValidationError as invalid:
        errors = {error["loc"][: 2 if error["loc"][0] != "name" else 1]: error for error in invalid.errors()}
    for path, error in errors.items():
        if error["type"] == "extra_forbidden":
            findings.append(at.finding("unknown-key", path, f"{dotted(path)} is not a job key.", _suggestion(path)))
        else:
            reason = error["msg"].replace("Input", "it").removeprefix("Value error, ").split(", unable")[0]
            if error["type"] in ("model_type", "dict_type"):
                reason = "it should be a section of indented `key: value` lines"
            shown = "invalid" if path[0] == "env" else f"{error['input']!r:.80}"
            findings.append(at.finding("invalid-value", path, f"{dotted(path)} is {shown}.", f"{reason}."))
        (data[str(path[0])] if len(path) > 1 else data).pop(str(path[-1]), None)
    return Job.model_validate(data), {dotted(path) for path in errors}


def _suggestion(path: KeyPath) -> str:
    name = str(path[-1])
    homes = {key: _section(annotation) for key, annotation in _fields(Job).items()}
    siblings = _fields(homes[str(path[0])] or Job) if len(path) > 1 else homes
    for home, section in homes.items():
        if name in (_fields(section) if section else train.options() if home == "train" else ()):
            return f"move it under `{home}`."
    if name in homes:
        return "move it to the top level, with no indentation."
    guess = nearest(name, siblings)
    return f"did you mean {guess}?" if guess else f"use one of {', '.join(siblings)}."


def _text_findings(job: Job) -> list[Finding]:
    findings = []
    for path, value in overlay.leaves(job.model_dump()):
        if isinstance(value, str) and (holds_secret(value) or (value and is_secret_name(str(path[-1])))):
            message = f"{dotted(path)} holds a secret, and the job is copied into generated files and reports."
            fix = "remove it, and export the secret in your shell (HF_TOKEN for the hub): the ranks inherit it."
            findings.append(job.finding("secret-in-job", path, message, fix))
        elif re.search("[\0\ud800-\udfff]", f"{dotted(path)}{value}"):
            message = f"{dotted(path)} holds a character that no command line can carry."
            findings.append(job.finding("invalid-value", path, message, "remove the character."))
    for section, pattern in (("env", r"[A-Za-z_]\w*"), ("train", r"[A-Za-z_][\w.-]*")):
        for name in getattr(job, section):
            if not re.fullmatch(pattern, name, re.ASCII):
                message = f"{name!r:.80} cannot be a name under `{section}`."
                findings.append(job.finding("invalid-value", (section, name), message, "use letters, digits and _."))
    return findings


def _consistency(job: Job, rejected: set[str]) -> list[Finding]:
    """Keys that are valid alone and not together. A rejected key fell back to its default, which proves nothing."""
    findings = []
    layout = None
    nodes, procs, parallel = job.cluster.nodes, job.cluster.procs_per_node, job.parallel
    if nodes and procs and not rejected & _SIZE_KEYS:
        findings += arithmetic_findings(job, nodes, procs)
        layout = Layout.of(job, nodes, procs) if ok(findings) and "batch.global" not in rejected else None
    if not rejected & {"precision", "batch", "batch.micro", "parallel", "parallel.tp", "parallel.zero_stage"}:
        findings += train.contradictions(job, layout) + overlay.contradictions(job, layout)
    needed = {"none": 0, "optimizer": 1, "all": 3}[parallel.offload]
    if parallel.zero_stage < needed:
        message = f"parallel.offload is {parallel.offload}, which ZeRO stage {parallel.zero_stage} cannot do."
        fix = f"set parallel.zero_stage to {needed}{' or more' if needed < 3 else ''}, or offload less."
        findings.append(job.finding("contradiction", "parallel.offload", message, fix))
    if parallel.sequence_parallel and parallel.tp == 1 and "parallel.tp" not in rejected:
        message = "Sequence parallelism splits activations across a TP group, but parallel.tp is 1."
        fix = "set parallel.tp to 2 or more, or sequence_parallel to false."
        findings.append(job.finding("contradiction", "parallel.sequence_parallel", message, fix))
    return findings
