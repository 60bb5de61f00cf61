"""Makes a Job of a file and command-line overrides, or reports every problem with them at once."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job import keys, overlay, train
from mnlaunch.job.conflicts import conflicts, text_findings
from mnlaunch.job.document import Document, parse
from mnlaunch.job.layout import Layout
from mnlaunch.job.origin import restore_origin
from mnlaunch.job.overrides import apply_override
from mnlaunch.job.procs import Procs, simplest
from mnlaunch.job.schema import Job
from mnlaunch.job.script import TRL_SCRIPTS
from mnlaunch.job.secrets import redacted
from mnlaunch.job.text import read_job_text
from mnlaunch.methods import METHODS

# A key that gives away each kind of file that is mistaken for a job.
_OTHER_FILES = {"distributed_type": "an accelerate config", "zero_optimization": "a DeepSpeed config"}


def load_job(
    path: str | Path | None, overrides: Iterable[str] = (), *, trains: bool = True, divides: bool = True
) -> Job:
    """Reads and validates a job.

    Args:
        path: The job file, or None for a job made of overrides alone.
        overrides: Texts of the form `key.path=value`, as `--set` gives them.
        trains: Whether the job must name a model and data.
        divides: Whether its layout and batch must divide its cluster.

    Raises:
        UsageError: With a finding for each problem.
    """
    document = Document("")
    if path is not None:
        text = read_job_text(path)
        document = parse(text, str(path))
        restore_origin(document, text)
    return job_of(document, overrides, trains=trains, divides=divides)


def job_from(data: Mapping[str, Any], *, trains: bool = True) -> Job:
    """Validates plain data, such as `job.model_dump()`, as if it were a file."""
    return job_of(Document("", copy.deepcopy(dict(data))), trains=trains)


def job_of(document: Document, overrides: Iterable[str] = (), *, trains: bool = True, divides: bool = True) -> Job:
    """Validates a file that is parsed already. The other arguments are those of `load_job`."""
    _require_job_file(document)
    findings = list(document.duplicates)

    # Until the job exists, an empty one tells where in the file, or on the command line, each key was set.
    locator = Job()
    locator._source = document
    locator._overridden = set(document.overridden)
    data = keys.tidy(document.data or {}, locator, findings)
    for text in overrides:
        locator._overridden.add(apply_override(data, text, document))
    data = keys.as_typed(data, document)
    if document.file:
        data.setdefault("name", re.sub(r"[^\w.-]+", "-", Path(document.file).stem))
    if data.get("script") in [TRL_SCRIPTS + method for method in METHODS]:
        data.setdefault("method", data["script"].removeprefix(TRL_SCRIPTS))

    job, rejected = keys.validate(data, locator, findings)
    job._source = document
    job._overridden = locator._overridden
    job = _with_listed_nodes(job, findings)

    # The sections that the schema leaves open.
    if trains:
        findings += train.missing(job, rejected)
    spellings = {str(key[1]): text for key, text in document.spellings.items() if key[:-1] == ("train",)}
    options, problems = train.typed(job, spellings)
    findings += problems
    findings += text_findings(job)
    script = job.script and os.path.expanduser(job.script)
    job = job.model_copy(update={"train": options, "script": script, "deepspeed": overlay.typed(job.deepspeed)})

    findings += conflicts(job, rejected, divides)
    if not ok(findings):
        by_line = sorted(dict.fromkeys(findings), key=lambda finding: finding.line or 0)
        raise UsageError(*map(redacted, by_line[: train.MAX_FINDINGS]))
    return job


def name_and_output_dir(frozen: Document) -> tuple[str, str] | None:
    """Which job a frozen one is. Nothing else is read, since another release may have written it."""
    data = frozen.data
    if not isinstance(data, dict) or "name" not in data or not isinstance(data.get("train", {}), dict):
        return None
    job = Job(name=str(data["name"]), train=data.get("train", {}))
    return job.name, job.output_dir


def _with_listed_nodes(job: Job, findings: list[Finding]) -> Job:
    """A list under procs_per_node also states the number of nodes. A list of equal counts becomes that one count."""
    counts = job.cluster.procs_per_node
    if not isinstance(counts, tuple):
        return job
    nodes = job.cluster.nodes or len(counts)
    if len(counts) not in (nodes, job.nodes_with_spares):
        message = f"{job.nodes_text}, but cluster.procs_per_node lists {len(counts)}."
        fix = "give one count for each node, or remove cluster.nodes."
        findings.append(job.finding("contradiction", "cluster.procs_per_node", message, fix))
    procs = simplest(counts)
    return job.with_cluster(nodes=len(procs) if isinstance(procs, tuple) else nodes, procs_per_node=procs)


def layout_of(job: Job, nodes: int, procs_per_node: Procs) -> Layout:
    """The job's layout on a cluster of this size, after the checks that had to wait for the size."""
    layout = Layout.of(job, nodes, procs_per_node)
    problems = train.contradictions(job, layout) + overlay.contradictions(job, layout)
    if problems:
        raise UsageError(*problems)
    return layout


def _require_job_file(document: Document) -> None:
    """Refuses another kind of file with one finding, instead of one for each of its keys."""
    if document.data is None:
        return
    if not isinstance(document.data, dict):
        message = "A job file is a set of `key: value` lines."
        raise UsageError(Finding("invalid-value", message, "start from `mnlaunch init`.", file=document.file, line=1))
    for key, kind in _OTHER_FILES.items():
        if key in document.data and "train" not in document.data:
            fix = "make a job of it with `mnlaunch init --from FILE`."
            raise UsageError(Finding("invalid-value", f"This is {kind}, not a job file.", fix, file=document.file))
