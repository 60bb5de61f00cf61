"""What a line of a log means: an error that the catalogue knows, an unknown one, or a mark such as a restart."""

import re
from dataclasses import dataclass, replace

from mnlaunch.explain.catalogue import Catalogue, Pattern, Signature, catalogue
from mnlaunch.explain.ignored import CHAINING, HEADING
from mnlaunch.explain.tracebacks import EXCEPTION, label_of

MAX_LINE = 4096  # of a longer line, only the part around the catalogue's word is read

UNKNOWN = Signature(
    "unknown-error",
    "mnlaunch does not know this failure. This is the earliest distinct error:",
    "start from this error; those after it usually follow from it.",
    "unknown",
)
VAGUE = replace(UNKNOWN, kind="consequence")
CUT_OFF = Signature(
    "traceback-cut-off",
    "This is part of a traceback, but its error is not in the log.",
    "pass the whole log, and those of the other nodes.",
    "consequence",
)

# Lines that are no errors, but change what others mean.
FINISHED = Signature("finished", "", "")
IGNORED = Signature("ignored", "", "")
CHAINED = Signature("chained", "", "")
STARTED = Signature("started", "", "")
RESTARTED = Signature("restarted", "", "")

# Where mnlaunch begins an attempt: in a rank's or a launcher's log, and in its own output.
_PROCESS_START = Pattern(r"^--- mnlaunch: started \d")
_ATTEMPT_START = Pattern(r"✓ Preflight passed: |: preflight, then the newest checkpoint")

_DIGITS = b"0123456789"
VARYING = _DIGITS + b"bcdef"  # decimal and hexadecimal digits, but for the a of nan
_ERROR_LINE = Pattern(
    r"(?:^|[\s\[:])(?:error:|ERROR\b|FATAL\b|CRITICAL\b|NCCL WARN\b|Fatal Python error|\.(?:cc|h|cu):\d+ WARN\b"
    r"|\w{0,60}(?:Error|Exception): |[a-z]{2,30}(?:error|exception): |panicked at|Assertion .{1,300} failed)"
)
# These show that something failed, and count only where nothing says more.
_VAGUE_LINE = Pattern(
    r"(?:^|[\s\[:])(?:Aborted\b|terminate called|[Ff]atal\b|Permission denied|No such file or directory|\w*Error\("
    r"|[Ff]ailed (?:to|with)\b|(?:failed|FAILED)[.:]?$|non-zero exit|(?:exited on|terminated with) signal"
    r"|[Ee]xit(?:ed)? (?:with )?(?:exit |return )?(?:code|status):? -?[1-9]|\w{0,60}Error ?:"
    r"|SIGABRT|core dumped|have failed|[Uu]nhandled exception|SystemExit: [1-9]"
    r"|(?:^|(?<=: ))Error [a-z]|ERRO\[|Error (?:executing|occurred|while) "
    r"|Exception (?:in thread|raised from)|Root Cause \(first"
    r"|[EF](?:\d{3,4} [\d:.]{8,20}| \d+ \d+\])[ \d]{1,20}\w{1,80}\.(?:cc|cpp|h):\d)"  # glog's and Ray's error levels
)
# A launcher that ends its ranks logs that as a warning, or as information.
_ENDING_RANKS = Pattern(r"Killing subprocess \d|closing signal SIG")
_RAISE = Pattern(r"(?:^|  )raise [\w.]+")
_WARNING = Pattern(r"[Ww]arning|WARNING|\[W\d{0,4} |^W\d{4} |Retrying|thrown while requesting")
OWN_FINDING = Pattern(r"(?:^|[\]:] )✗ ([a-z][a-z0-9-]{2,60})(?:   |$)")
_INDENTED = re.compile(r"(?: *\d+: |\[[\w .-]{1,80}\]:? )?  (.*)")  # perhaps after a launcher's label


@dataclass(frozen=True)
class Match:
    """One reading of a line."""

    signature: Signature
    key: str | bytes  # the same for every line that reports the same error
    raised: bool = True  # false for a warning, and for an unknown error that was only logged
    exception: bool = False  # the line ends a traceback


_VAGUE_MATCH = Match(VAGUE, "vague", raised=False)


def matches_of(text: str, lowered: str, known: Catalogue) -> tuple[Match, ...]:
    """What a line may mean: the signatures that depend on a clue, up to the first that does not, or an unknown error.

    Args:
        text: The line.
        lowered: The same in lower case.
        known: The catalogue, perhaps narrowed.
    """
    if own := OWN_FINDING.search(text):
        code = own[1]
        return (Match(Signature(code, "", ""), code),)
    marks = (
        (HEADING, IGNORED),
        (CHAINING, CHAINED),
        (known.finished, FINISHED),
        (_PROCESS_START, STARTED),
        (_ATTEMPT_START, RESTARTED),
    )
    for pattern, mark in marks:
        if pattern.search(text):
            return (Match(mark, mark.code),)
    exception = EXCEPTION.search(text)
    if not exception and _RAISE.search(text):  # a traceback's source line: its exception may have been cut off
        return (_VAGUE_MATCH,)
    matches = _error_matches(text, lowered, known, exception)
    if matches and not exception and known.harmless.search(text):
        return ()
    return matches


def _error_matches(text: str, lowered: str, known: Catalogue, exception: re.Match[str] | None) -> tuple[Match, ...]:
    matches = []
    is_exception = exception is not None
    is_warning = not is_exception and _WARNING.search(text) is not None
    for signature in known.signatures:
        if not signature.frame and signature.pattern and signature.pattern.search(lowered):
            raised = is_exception if signature.kind == "unknown" else not is_warning
            matches.append(Match(signature, signature.key, raised, is_exception))
            if not signature.needs and not signature.unless:
                return tuple(matches)
    if unknown := _unknown_match(text, lowered, exception, is_warning):
        matches.append(unknown)
    return tuple(matches)


def _unknown_match(text: str, lowered: str, exception: re.Match[str] | None, is_warning: bool) -> Match | None:
    """How a line that no signature knows shows a failure, if it does."""
    if exception:
        return Match(UNKNOWN, _key_of(exception[1], without=_DIGITS), exception=True)
    if "traceback (most recent call last)" in lowered:
        return Match(CUT_OFF, CUT_OFF.code)
    if is_warning:
        return _VAGUE_MATCH if _ENDING_RANKS.search(text) else None
    if logged := _ERROR_LINE.search(text):
        return Match(UNKNOWN, _key_of(text[logged.start() :], without=VARYING), raised=False)
    if _ENDING_RANKS.search(text) or _VAGUE_LINE.search(text):
        return _VAGUE_MATCH
    return None


def _key_of(message: str, without: bytes) -> bytes:
    return message[:200].encode().translate(None, without)


def by_frame(text: str, frame: str, by_text: Signature) -> Signature | None:
    """The signature that knows an exception by where it was raised.

    Args:
        text: The exception's line.
        frame: The innermost frame of its traceback.
        by_text: The signature that the line alone gave.
    """
    for known in catalogue().signatures:
        if known.fallback and by_text is not UNKNOWN:
            continue
        if known.frame and known.pattern and known.pattern.search(text.lower()) and re.search(known.frame, frame):
            return known
    return None


def by_next_line(exception: str, line: bytes, below: bytes) -> tuple[Signature, str] | None:
    """The signature and the text of a message that starts on the line below its exception, or was wrapped onto it.

    Args:
        exception: The error in `line`.
        below: The log after `line`.
    """
    label = label_of(line, exception).strip()
    next_line = next((row for row in below.splitlines()[:3] if row.removeprefix(label).strip()), b"")
    continuation = next_line.removeprefix(label).decode(errors="replace").strip()
    if not next_line.startswith(label) or EXCEPTION.search(continuation) or _WARNING.search(continuation):
        return None
    joined = f"{exception} {continuation}"
    for known in catalogue().signatures:
        if not known.pattern or known.frame or known.needs or known.unless:
            continue
        found = known.pattern.search(joined.lower())
        # What lies wholly on the next line may be another process's, unless the exception had no message.
        if found and (exception.endswith("Error:") or found.start() < len(exception)):
            return known, joined
    return None


def own_finding(code: str, below: bytes) -> Signature:
    """A verdict that mnlaunch printed, as a signature. The indented lines `below` its head are its message and fix."""
    body = []
    for line in below.decode(errors="replace").splitlines()[1:]:
        indented = _INDENTED.match(line)
        if not indented:
            break
        body.append(indented[1])
    summary, _, fix = "\n".join(body).partition("\nFix: ")
    return Signature(code, summary or "mnlaunch reported this.", fix)
