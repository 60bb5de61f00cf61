"""One input file: its kind, its settings with their lines, and why its real reader would reject it as saved."""

import codecs
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mnlaunch.check.loose_json import Extensions, parse_json
from mnlaunch.check.shell_values import is_known
from mnlaunch.findings import Finding, Severity
from mnlaunch.job.document import Document, KeyPath, as_number, dotted, parse, wrong_file
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.text import decode, read_bytes

MAX_SCRIPT = 128 << 10
YAML_SUFFIXES = (".yaml", ".yml")

# "options" is a YAML file of a training script's options, as TRL, Axolotl and LLaMA-Factory take.
# "rank" is a generated rank.json.
Kind = Literal["accelerate", "deepspeed", "script", "job", "options", "rank"]

# Top-level keys that tell a config's kind. Where several kinds match, the first wins.
_TYPICAL_KEYS: dict[Kind, str] = {
    "accelerate": "compute_environment|distributed_type|num_processes|num_machines|deepspeed_config",
    "job": "cluster|parallel|batch|train|script|supervise|slurm|precision",
    "options": "model_name_or_path|dataset_name|output_dir|per_device_train_batch_size|base_model",
    "deepspeed": r"zero_\w+|train_(micro_)?batch_size\w*|gradient_\w+|b?f(p|loat)?16|tensor_parallel|optimizer",
    "rank": "mlp_tiles",
}
_WHO_REJECTS = {
    "accelerate": "accelerate rejects",
    "deepspeed": "accelerate and transformers reject",
    "options": "the trainer rejects",
}
_JSON_FIXES = {"a comment": "remove it.", "a trailing comma": "remove it.", "a missing comma": "add it."}
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
# A carriage return after the interpreter's name, a line's backslash or a keyword, or as the only line end.
_BROKEN_BY_CR = re.compile(rb"\A#![^\n]*\r|(?:\\|\b(?:then|fi|do|done|esac)|[{}])\r\n|\A[^\n\r]*\r[^\n]+\Z")


@dataclass(frozen=True)
class Setting:
    """A value, with the file and line that set it.

    `Setting()` stands for a setting that no file makes, and is false. So `a or b` is the first of two that is set,
    whatever its value. Throughout this package, a variable named `at` is the setting that a finding will point at.

    The typed views (`text`, `number`, `count`, `switch`) are None where the value is absent, "auto", of another type,
    or known only when a script runs. No rule fires on None.

    Attributes:
        name: The key, flag or variable, as its file spells it.
    """

    name: str = ""
    value: Any = None
    file: str = ""
    line: int | None = None

    def __bool__(self) -> bool:
        return bool(self.name)

    @property
    def text(self) -> str | None:
        text = str(self.value)
        if self.value is None or text == "auto" or not is_known(text):
            return None
        return text

    @property
    def number(self) -> float | None:
        return as_number(self.value)

    @property
    def count(self) -> int | None:
        """The value as an integer from 0."""
        number = self.number
        if number is None or not 0 <= number < 1 << 31 or number != int(number):
            return None
        return int(number)

    @property
    def switch(self) -> bool | None:
        """The value as a boolean."""
        return as_bool(self.value)

    @property
    def place(self) -> str:
        """FILE:LINE, for a message."""
        return f"{self.file}:{self.line}" if self.line else self.file

    def finding(self, code: str, message: str, fix: str, severity: Severity = "error") -> Finding:
        """A finding at this setting's file and line."""
        return Finding(code, message, fix, severity, file=self.file, line=self.line)


class Settings(dict[str, Setting]):
    """Settings by name. A name that is not there gives the false `Setting()`, not a KeyError."""

    def __missing__(self, key: str) -> Setting:
        return Setting()


@dataclass(eq=False)
class SourceFile:
    """A config, script or job file that has been read.

    Attributes:
        document: The parsed values and their lines. It is empty for a script.
        findings: Faults in how the file was saved.
        strict_findings: For a DeepSpeed config, what DeepSpeed's own reader takes and `json.load` rejects.
            Whether those are faults depends on which of the two gets the file.
    """

    file: str
    kind: Kind
    text: str
    document: Document
    findings: list[Finding] = field(default_factory=list)
    strict_findings: list[Finding] = field(default_factory=list)

    @property
    def data(self) -> dict[str, Any]:
        return self.document.data or {}

    def section(self, key: str) -> dict[str, Any]:
        """The mapping under a top-level key; empty if the key is absent or holds something else."""
        value = self.data.get(key)
        return value if isinstance(value, dict) else {}

    def setting(self, path: KeyPath, value: object = None) -> Setting:
        """A setting at the line of the key at `path`."""
        return Setting(dotted(path), value, self.file, self.document.line(path))


def read_source(file: str, expected: Kind | None = None) -> SourceFile:
    """Read and parse a file, and tell its kind.

    Args:
        file: Its path.
        expected: The kind implied by the flag or key that named the file, if any did.

    Raises:
        UsageError: The file cannot be read or parsed, or is of no known kind.
    """
    raw = read_bytes(file)
    text = decode(raw, file)
    if not text.strip():
        raise wrong_file("It is empty.", file)
    if expected == "script" or file.endswith(_SCRIPT_SUFFIXES) or re.search(r"\A\s*+#!|^#SBATCH\s", text, re.M):
        return _script_source(file, text, raw)
    return _config_source(file, text, raw, expected)


def _script_source(file: str, text: str, raw: bytes) -> SourceFile:
    if len(text) > MAX_SCRIPT:
        raise wrong_file(f"It is larger than the limit of {MAX_SCRIPT >> 10} KiB for a script.", file)
    return SourceFile(file, "script", text, Document(file), _script_as_saved(file, text, raw))


def _config_source(file: str, text: str, raw: bytes, expected: Kind | None) -> SourceFile:
    is_json = _is_json(file, text, expected)
    extensions: Extensions = {}
    if is_json:
        document, extensions = parse_json(text, file)
    else:
        document = parse(text, file)

    kind = _kind(document.data, expected)
    if kind is None:
        raise wrong_file("This is not an accelerate config, a DeepSpeed config, a shell script or a job file.", file)
    source = SourceFile(file, kind, text, document)
    if kind == "deepspeed":
        source.strict_findings = _json_findings(source, raw, is_json, extensions)
    elif kind in ("accelerate", "options"):  # mnlaunch's own files are checked when they are loaded
        source.findings = _json_findings(source, raw, is_json, extensions) + _duplicates(source)
    return source


def _is_json(file: str, text: str, expected: Kind | None) -> bool:
    looks_like_json = text.lstrip().startswith(("{", "//", "/*"))
    if file.lower().endswith(YAML_SUFFIXES) and expected != "deepspeed":
        # Some projects keep DeepSpeed's JSON in a .yaml file.
        return looks_like_json and '"zero_optimization"' in text
    return looks_like_json or file.lower().endswith(".json")


def _kind(data: object, expected: Kind | None) -> Kind | None:
    """The expected kind, unless the keys plainly show another. With no expectation, the keys decide."""
    if not isinstance(data, dict):
        return None
    matching: list[Kind] = []
    for kind, pattern in _TYPICAL_KEYS.items():
        if any(re.fullmatch(pattern, key, re.I) for key in data):
            matching.append(kind)
    if not matching:
        return expected
    if expected in ("accelerate", "deepspeed") and expected not in matching and matching[0] != "options":
        return matching[0]
    return expected or matching[0]


def _rejected(file: str, message: str, fix: str, line: int = 1, severity: Severity = "error") -> Finding:
    return Finding("file-rejected", message, fix, severity, file=file, line=line)


def _script_as_saved(file: str, text: str, raw: bytes) -> list[Finding]:
    """Why sbatch or the shell would not run these bytes."""
    is_for_sbatch = bool(re.search(r"^#SBATCH\s", text, re.M))
    refusal = "so sbatch will not run it." if is_for_sbatch else "so the shell will not run it."
    has_bom = raw.startswith(codecs.BOM_UTF8)

    findings = []
    if has_bom:
        message = f"It is saved as UTF-8 with a byte-order mark, {refusal}"
        findings.append(_rejected(file, message, "save it as UTF-8, with no byte-order mark."))
    if b"\r" in raw:
        fix = "save it with LF line endings (dos2unix)."
        if is_for_sbatch or has_bom or _BROKEN_BY_CR.search(raw):
            findings.append(_rejected(file, f"It has Windows or old Mac line endings, {refusal}", fix))
        else:
            message = "It holds carriage returns. The shell runs it, but keeps each as part of the word before it."
            findings.append(_rejected(file, message, fix, severity="warning"))
    if is_for_sbatch and not text.startswith("#!"):
        findings.append(_rejected(file, f"It does not begin with #!, {refusal}", "make `#!/bin/bash` its first line."))
    return findings


def _json_findings(source: SourceFile, raw: bytes, is_json: bool, extensions: Extensions) -> list[Finding]:
    """Why `json.load` would reject the file."""
    who_rejects = _WHO_REJECTS[source.kind]
    findings = []
    if is_json and raw.startswith(codecs.BOM_UTF8):
        message = f"{who_rejects} JSON that begins with a byte-order mark."
        findings.append(_rejected(source.file, message, "save it as UTF-8 without one."))
    if source.kind == "deepspeed" and not is_json:
        message = f"{who_rejects} a DeepSpeed config that is not JSON."
        findings.append(_rejected(source.file, message, "write it as JSON."))
    for extension, lines in extensions.items():
        message = f"{who_rejects} JSON with {extension}"
        if len(lines) > 1:
            message += f" ({len(lines) - 1} more, the next on line {lines[1]})"
        fix = _JSON_FIXES.get(extension, 'write "text", true, false and null.')
        findings.append(_rejected(source.file, f"{message}.", fix, lines[0]))
    return findings


def _duplicates(source: SourceFile) -> list[Finding]:
    """Keys that are set twice, as warnings: YAML readers take the last."""
    findings = []
    for finding in source.document.duplicates:
        message = finding.message
        if finding not in source.document.echoes:
            message += " The last one silently wins."
        findings.append(replace(finding, message=message, severity="warning"))
    return findings
