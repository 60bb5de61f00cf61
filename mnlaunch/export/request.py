"""What to export and where to, checked before torch is imported."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mnlaunch.artifacts import results
from mnlaunch.artifacts.fingerprints import Fingerprint
from mnlaunch.artifacts.manifest import FORMAT, MANIFEST, checkpoints_in, damage, damage_text, manifest_of, record_of
from mnlaunch.export.destination import require_free
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.load import load_job
from mnlaunch.job.schema import Job

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Request:
    """One export.

    Attributes:
        source: The folder with the weights.
        out: The folder to make.
        dtype: torch's name of the dtype to write. None is the stored one, unless that would lose an adapter's update.
        merge: Whether an adapter is merged into its base model.
        job: The job file that named the source, if one did.
        base: The base model that --base gave, a folder or a hub name.
        allows_other_base: Whether an adapter may be merged into a model that it was not trained on.
        shard_bytes: The size of the largest file of weights.
        findings: A warning for each damaged checkpoint that was passed over.
    """

    source: Path
    out: Path
    dtype: str | None
    merge: bool
    job: Job | None
    base: str | None
    allows_other_base: bool
    shard_bytes: int
    findings: tuple[Finding, ...]

    @classmethod
    def of(
        cls,
        source: Path,
        out: Path,
        dtype: str = "auto",
        merge: bool = True,
        base: str | None = None,
        shard_size: str = "5GB",
        overrides: Sequence[str] = (),
        allows_other_base: bool = False,
    ) -> "Request":
        """From the command's arguments. `source` is a job file, an output_dir, a checkpoint or an adapter."""
        wanted_dtype = _dtype(dtype)
        shard_bytes = _bytes(shard_size)
        job = None
        if not source.exists():
            fix = "give a job file, an output_dir, a checkpoint or an adapter."
            raise UsageError(Finding("path-missing", "It does not exist.", fix, file=str(source)))
        if not source.is_dir():
            job = load_job(source, overrides)
            source = Path(job.output_dir)
            if not os.path.lexists(source):
                fix = "train first, or run this in the folder that the job was started in."
                raise Failure(Finding("path-missing", "The job's output_dir does not exist.", fix, file=str(source)))
        elif overrides:
            raise UsageError(Finding("invalid-value", "--set changes a job, and this is a folder.", "remove it."))

        try:
            require_free(out)
            source, findings = _weights_in(source)
        except OSError as error:
            code = "path-missing" if isinstance(error, FileNotFoundError) else "file-unreadable"
            message = f"Cannot read it: {error.strerror}."
            raise Failure(Finding(code, message, "check the path and its mode.", file=str(error.filename))) from None
        return cls(source, out, wanted_dtype, merge, job, base, allows_other_base, shard_bytes, tuple(findings))


def _weights_in(folder: Path) -> tuple[Path, list[Finding]]:
    """The folder itself if it has a model, and else its newest checkpoint whose model is intact, with warnings."""
    candidates = [folder]
    if not (folder / MANIFEST).exists() and not _has_trained_model(folder):
        candidates = list(checkpoints_in(folder).values())
    faults = []
    for candidate in candidates:
        manifest = manifest_of(candidate)
        if manifest and manifest.format > FORMAT:  # its checksums cannot be read
            message = f"{candidate} was written by a newer mnlaunch."
            raise Failure(Finding("checkpoint-mismatch", message, "upgrade mnlaunch."))
        damaged = damage(candidate, only=_is_exported)
        if damaged:
            faults.append(damage_text(candidate, damaged))
        elif results.final_model(candidate):
            instead = f"{candidate.name} was exported instead."
            return candidate, [Finding("checkpoint-damaged", f"{fault}\n{instead}", "", "warning") for fault in faults]
    if faults:
        fix = "restore the files, or give another checkpoint."
        raise Failure(Finding("checkpoint-damaged", "\n".join(faults), fix))
    message = "It holds no model, and no checkpoint with one."
    raise Failure(Finding("path-missing", message, "train first, or give another folder.", file=str(folder)))


def _has_trained_model(folder: Path) -> bool:
    """False also if the folder's model is the one that its checkpoints started from, as when a run trains in place."""
    if not results.final_model(folder):
        return False
    newest = next(filter(None, map(record_of, checkpoints_in(folder).values())), None)
    if newest is None or not newest.inputs:
        return True
    for path in results.weights(folder):
        recorded = newest.inputs.get(f"model/{path.name}")
        if not recorded or not Fingerprint(**recorded).matches(Fingerprint.of_file(path, whole=False)):
            return True
    return False


def _is_exported(name: str) -> bool:
    """False for a checkpoint's training state. The optimizer's shards, which are most of it, lie in a subfolder."""
    return "/" not in name and not name.endswith((".pt", ".pth"))


def _dtype(text: str) -> str | None:
    name = _DTYPES.get(text.lower(), text.lower())
    if name == "auto":
        return None
    if name not in _DTYPES.values():
        message = f"--dtype is {text!r:.80}."
        raise UsageError(Finding("invalid-value", message, "give auto, bfloat16, float16 or float32."))
    return name


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(?P<amount>\d{1,12}(?:\.\d+)?) ?(?P<prefix>[kmgt])(?P<binary>i?)b?", text.strip().lower())
    size = 0
    if match:
        kilo = 1024 if match["binary"] else 1000
        size = int(float(match["amount"]) * kilo ** _POWERS[match["prefix"]])
    if not size:
        message = f"--max-shard-size is {text!r:.80}."
        raise UsageError(Finding("invalid-value", message, "give a size such as 5GB or 500MiB."))
    return size
