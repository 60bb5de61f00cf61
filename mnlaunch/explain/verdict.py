"""Turns logs into findings: the first cause once, then a line for what else they hold."""

from collections.abc import Sequence
from typing import Any

from mnlaunch.explain.origin import spans
from mnlaunch.explain.scan import Event, Scan
from mnlaunch.explain.signatures import ranked
from mnlaunch.explain.sources import STDIN, chunks, expand
from mnlaunch.findings import Finding
from mnlaunch.job.secrets import redact

MAX_QUOTE = 400
MAX_OTHERS = 5


def explain_logs(paths: Sequence[str]) -> tuple[list[Finding], dict[str, Any]]:
    """The findings, and the same facts as data for --json."""
    scan = Scan()
    for name in expand(paths):
        scan.read(chunks(name), "standard input" if name == STDIN else name)
    events = ranked(scan)
    if not events:
        message = "These logs hold no error that mnlaunch can recognise."
        fix = "pass every node's log, with standard error. If the run hung without a word, run `mnlaunch preflight`."
        return [Finding("no-error-found", message, fix, "info")], {"ranks": [], "others": []}
    first, *rest = events
    # A launcher's summary and the start of a traceback come with every error, and add nothing to it.
    others = [event for event in rest if event.signature.code not in ("rank-failed", "traceback-cut-off")]
    findings = [_cause(first, scan)]
    if others:
        lines = [_brief(event) for event in others[:MAX_OTHERS]]
        lines += [f"and {len(others) - MAX_OTHERS} more"] if len(others) > MAX_OTHERS else []
        findings.append(Finding("other-errors", "\n".join(lines), severity="info"))
    details = [
        {"code": event.signature.code, "ranks": sorted(event.origin.ranks), "file": event.file, "line": event.line}
        for event in others
    ]
    return findings, {"ranks": sorted(first.origin.ranks), "others": details}


def _cause(event: Event, scan: Scan) -> Finding:
    signature, origin = event.signature, event.origin
    lines = [signature.summary]
    if event.text:
        lines.append(f"> {_quote(event.text, MAX_QUOTE)}")
    if event.frame:
        lines.append(f"> at {_quote(event.frame, MAX_QUOTE)}")
    if str(origin):
        lines.append(f"Affected: {origin}.")
    silent = scan.everyone.ranks.union(range(max(origin.ranks, default=0))) - origin.ranks
    if signature.consequence and origin.ranks and silent and signature.code in ("collective-timeout", "peer-lost"):
        lines.append(f"Did not report it: rank{'s' * (len(silent) > 1)} {spans(silent)}.")
    hosts = tuple(sorted(origin.hosts))
    return Finding(
        signature.code, redact("\n".join(lines)), redact(signature.fix), "error", hosts, event.file, event.line
    )


def _brief(event: Event) -> str:
    who = f" on {event.origin}" if str(event.origin) else ""
    what = "follows from it" if event.signature.kind == "consequence" else _quote(event.text, 100)
    return f"{event.signature.code}{who} ({event.file}:{event.line}): {what}".removesuffix(": ")


def _quote(text: str, most: int) -> str:
    text = redact(text)
    return text if len(text) <= most else f"{text[: most - 3]}..."
