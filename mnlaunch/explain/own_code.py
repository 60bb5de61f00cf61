"""Tells from its traceback that an exception was raised in the user's own code, and not in a library."""

import re
from dataclasses import replace

from mnlaunch.explain.catalogue import Signature
from mnlaunch.explain.tracebacks import FRAME, traceback_rows

SCRIPT_ERROR = Signature(
    "script-error",
    "The script's own code raised this, not an installed library.",
    "print that line's values. If every rank raises it, reproduce it in one process. If only some do, look at their "
    "data, and at what only the main rank sets.",
    "unknown",
)
SCRIPT_CHECK = replace(
    SCRIPT_ERROR,
    summary="A check in the script's own code failed, not one in an installed library.",
    fix="read the condition at that line, and change the setting or the data that it refuses. If only some ranks "
    "raise it, look at what differs for them.",
)

# Not RuntimeError or OSError: torch's C++ and the kernel raise those with no frame of their own.
_PYTHON_ERROR = re.compile(r"(?:Key|Index|Type|Value|Attribute|Assertion|NotImplemented)Error\b")
_RAISE = re.compile(rb"\sraise\b")
_LIBRARY = re.compile(
    rb"-packages/|/lib/python|/Lib/|\.egg/|transformers_modules/|unsloth_compiled_cache/|torchinductor"
    # These are often run from a checkout.
    rb"|(?:^|/)(?:torch|transformers|accelerate|deepspeed|trl|peft|diffusers|vllm|apex|flash_attn|bitsandbytes|megatron"
    rb"|nemo|llamafactory|llmtuner|axolotl|swift|verl|unsloth|mnlaunch|datasets/src)/"
)
_MAX_SOURCE_LINES = 8  # Python 3.13 prints several lines of a statement, and marks under them


def raised_in_own_code(exception: str, line: bytes, before: bytes) -> Signature | None:
    """The signature for an error in the user's script, if the traceback proves that it is one.

    Args:
        exception: The error in `line`.
        before: The log above `line`.
    """
    if not _PYTHON_ERROR.match(exception):
        return None
    rows = traceback_rows(exception, line, before)
    if _is_interleaved(rows):
        return None
    source: list[bytes] = []  # the lines between the innermost frame and the exception
    for row in reversed(rows[-_MAX_SOURCE_LINES - 1 :]):
        if frame := FRAME.search(row):
            path = frame[1].replace(b"\\", b"/")
            if not path.endswith(b".py") or _LIBRARY.search(path):
                return None
            is_check = exception.startswith("AssertionError") or any(map(_RAISE.search, source))
            return SCRIPT_CHECK if is_check else SCRIPT_ERROR
        if not row.startswith(b"  "):  # something else was printed between the frame and the exception
            return None
        source.append(row)
    return None


def _is_interleaved(rows: list[bytes]) -> bool:
    """Ranks with no label print their tracebacks into each other, and the last frame may then be anyone's."""
    open_tracebacks = 0
    for row in rows:
        open_tracebacks += row.count(b"Traceback (most recent call last)")
        if open_tracebacks and re.match(rb" ?[\w.]{1,200}(?:Error|Exception)\b", row):
            open_tracebacks -= 1
    return open_tracebacks > 1
