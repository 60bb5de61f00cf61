"""Words the first cause in a run's logs, and the other errors, as findings. The supervisor asks here too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mnlaunch.explain.catalogue import Signature
from mnlaunch.explain.events import LogEvent
from mnlaunch.explain.lines import CUT_OFF, UNKNOWN, VAGUE
from mnlaunch.explain.origin import numbered
from mnlaunch.explain.own_code import SCRIPT_CHECK, SCRIPT_ERROR
from mnlaunch.explain.ranking import ranked
from mnlaunch.explain.scan import Scan
from mnlaunch.explain.sources import STDIN, chunks, expand
from mnlaunch.findings import Finding, first_lines
from mnlaunch.job.secrets import redact

MAX_QUOTE = 400
MAX_OTHERS = 5

# Each of these is another error, though they share a code. The supervisor words them itself.
_WITHOUT_PATTERN = (UNKNOWN, SCRIPT_ERROR, SCRIPT_CHECK)


def diagnose(text: str) -> Signature | None:
    """The first cause in a rank's or a launcher's output; None when there is no error, or an unknown one."""
    scan = Scan()
    scan.read([text.encode(errors="replace")])
    events = ranked(scan)
    if not events or events[0].signature in (*_WITHOUT_PATTERN, VAGUE, CUT_OFF):
        return None
    return events[0].signature


def explain_logs(paths: Sequence[str]) -> tuple[list[Finding], dict[str, Any]]:
    """Read the logs at `paths`, which may be files, folders or `-`, and name the first cause.

    Returns:
        The findings, and the further keys of the --json object.
    """
    scan = Scan()
    for name in expand(paths):
        scan.read(chunks(name), "standard input" if name == STDIN else name)
    events = ranked(scan)
    if scan.finished and not any(map(_is_fatal, scan.events)):
        warnings = [replace(_cause(event, scan), severity="warning") for event in events if _is_nan(event)]
        findings = [Finding("no-error-found", "The run finished.", severity="info"), *warnings]
        rest = [event for event in events if not _is_nan(event)]
        return _with_others(findings, set(), rest)
    if not events:
        message = (
            "These logs hold no error that mnlaunch can recognise, but do not show the end of training either. "
            "The run may be going on, hung, or killed without a word."
        )
        fix = "pass every node's log, with standard error. If the run hung without a word, run `mnlaunch preflight`."
        return _with_others([Finding("no-error-found", message, fix, "info")], set(), [])
    return _with_others([_cause(events[0], scan)], events[0].origin.ranks, events[1:])


def _is_fatal(event: LogEvent) -> bool:
    """Whether an error counts in a run that reached its end. Ranks that shut down log lost connections."""
    if event.survived or event.superseded or not event.raised or _is_nan(event):
        return False
    return event.exception or event.signature.code not in ("peer-lost", "nccl-failed")


def _is_nan(event: LogEvent) -> bool:
    return event.signature.code.startswith("nan-")


def _with_others(
    findings: list[Finding], ranks: set[int], rest: list[LogEvent]
) -> tuple[list[Finding], dict[str, Any]]:
    """The result of `explain_logs`, from the main findings, the ranks that they concern, and the remaining errors."""
    # A launcher's summary and the start of a traceback come with every error, and add nothing to it.
    repeats = ("rank-failed", "traceback-cut-off", VAGUE.code, findings[0].code)
    others = [event for event in rest if event.signature in _WITHOUT_PATTERN or event.signature.code not in repeats]
    if others:
        lines = first_lines([_brief(event) for event in others], MAX_OTHERS)
        findings = [*findings, Finding("other-errors", "\n".join(lines), severity="info")]
    details = [
        {"code": event.signature.code, "ranks": sorted(event.origin.ranks), "file": event.file, "line": event.line}
        for event in others
    ]
    return findings, {"ranks": sorted(ranks), "others": details}


def _cause(event: LogEvent, scan: Scan) -> Finding:
    signature = event.signature
    origin = event.origin
    lines = [signature.summary]
    if event.text:
        lines.append(f"> {_quote(event.text, MAX_QUOTE)}")
    if event.frame:
        lines.append(f"> at {_quote(event.frame, MAX_QUOTE)}")
    if str(origin):
        lines.append(f"Affected: {origin}.")
    if comparison := _compared_with_other_ranks(event, scan):
        lines.append(comparison)
    if event.superseded and not scan.finished:
        lines.append("This ended an earlier attempt. The last one shows no error, and may be going on.")
    hosts = tuple(sorted(origin.hosts))
    return Finding(
        signature.code, redact("\n".join(lines)), redact(signature.fix), "error", hosts, event.file, event.line
    )


def _compared_with_other_ranks(event: LogEvent, scan: Scan) -> str:
    """A sentence on the ranks that did not report an error, where they may be the ones to look at."""
    signature = event.signature
    ranks = event.origin.ranks
    if not ranks:
        return ""
    all_ranks = scan.everyone.ranks.union(range(max(ranks)))
    silent = all_ranks - ranks
    in_script = signature.code == SCRIPT_ERROR.code
    waited = signature.consequence and signature.code in ("collective-timeout", "peer-lost")
    if silent and (waited or in_script):
        return f"Did not report it: {numbered('rank', silent)}."
    if in_script and len(ranks) > 1:
        return "Every rank in these logs raised it."
    return ""


def _brief(event: LogEvent) -> str:
    """An error's line among the other errors."""
    who = f" on {event.origin}" if str(event.origin) else ""
    if event.superseded:
        what = "in an earlier attempt"
    elif event.signature.kind == "consequence" and not event.survived:
        what = "follows from it"
    else:
        what = _quote(event.text, 100)
    return f"{event.signature.code}{who} ({event.file}:{event.line}): {what}".removesuffix(": ")


def _quote(text: str, most: int) -> str:
    text = redact(text)
    return text if len(text) <= most else f"{text[: most - 3]}..."
