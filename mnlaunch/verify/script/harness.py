"""Runs the user's script for `verify`: `python -m mnlaunch.verify.script.harness PLAN`.

That command is the reference, one stock process. The layout is a job that has this module for its `script`. Both then
see the same shrunken models, rows and options, and neither can reach the real job's files or the network.
"""

import contextlib
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import datasets
import transformers
from huggingface_hub.errors import OfflineModeIsEnabled

# `Target.wrap` would import these two. Named here, the fork server imports them once for all ranks.
from trl import GRPOTrainer, RLOOTrainer  # noqa: F401

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.script import run_as_main
from mnlaunch.training.process import this_rank
from mnlaunch.training.sampling import sample_by_row
from mnlaunch.verify.script.fence import Fence
from mnlaunch.verify.script.models import Twins
from mnlaunch.verify.script.outputs import Outputs
from mnlaunch.verify.script.plan import Plan, Record, is_users
from mnlaunch.verify.script.rows import cut_on_loading
from mnlaunch.verify.script.trainers import Trainers

_COMPILERS_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "TORCH_EXTENSIONS_DIR")
_MOST_BLOCKED = 20


def main(plan: Plan) -> None:
    record = Record()
    if not plan.is_reference:
        this_rank.script = plan.script_file
        _run(plan, record)
        return
    sample_by_row()
    try:
        _run(plan, record)
    except Exception as error:
        traceback.print_exc()
        record.failure = _explained(error, record)
        sys.exit(1)
    finally:
        record.write(plan)


def _run(plan: Plan, record: Record) -> None:
    def note_blocked(finding: Finding) -> None:
        if finding not in record.blocked and len(record.blocked) < _MOST_BLOCKED:
            record.blocked.append(finding)

    def note_cut() -> None:
        record.has_cut_rows = True

    sys.dont_write_bytecode = True
    datasets.disable_caching()  # `map` would write beside a data set that was loaded from disk
    writable = [plan.folder, plan.models, plan.temporary, *_caches(), Path("/dev"), Path("/proc")]
    record.is_fenced = Fence(writable, note_blocked).install()

    outputs = Outputs(plan, writable)
    twins = Twins(plan, outputs)
    outputs.install()
    twins.install()
    Trainers(plan, outputs, record).install()
    if plan.cuts_rows:
        cut_on_loading(note_cut)
    flags = _with_trials_paths(plan.flags, outputs, twins)

    # What a script draws without a seed differs between the ranks, as in a real run. Rank 0 draws as the reference.
    transformers.set_seed(int(os.environ.get("RANK", "0")))
    run_as_main(plan.script, flags)


def _caches() -> list[Path]:
    """The libraries' caches, which the script may fill as it would in any run."""
    folders = [datasets.config.HF_DATASETS_CACHE, Path.home() / ".cache/torch_extensions"]
    folders += [os.environ[name] for name in _COMPILERS_CACHES if os.environ.get(name)]
    paths = [Path(folder).expanduser().resolve() for folder in folders]
    for path in paths:
        with contextlib.suppress(OSError):
            path.mkdir(parents=True, exist_ok=True)
    return paths


def _with_trials_paths(flags: list[str], outputs: Outputs, twins: Twins) -> list[str]:
    """Replaces the job's model and output_dir. A model that cannot be shrunk is refused before the script runs."""
    options = {}
    for flag in flags:
        name, _, value = flag.partition("=")
        options[name] = value
    replaced = {}
    if folder := options.get("--output_dir"):
        replaced["--output_dir"] = outputs.for_writing(folder)
    if model := options.get("--model_name_or_path"):
        replaced["--model_name_or_path"] = twins.folder_of(model, {"revision": options.get("--model_revision")})

    changed = []
    for flag in flags:
        name = flag.partition("=")[0]
        changed.append(f"{name}={replaced[name]}" if name in replaced and "=" in flag else flag)
    return changed


def _explained(error: Exception, record: Record) -> list[Finding]:
    """Why the script ended with `error`: something that `verify` forbids, or else a fault of its own."""
    if isinstance(error, Failure):
        return error.findings
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    text = " ".join(map(str, causes))
    for blocked in reversed(record.blocked):
        if blocked.message in text:
            return [blocked]

    summary = traceback.format_exception_only(error)[0].strip()[:500]
    finding = Finding("verify-failed", f"The script fails in one process: {summary}", "pass --keep DIR to see its log.")
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in causes) or "OfflineModeIsEnabled" in text:
        message = f"The script needs the hub, which verify does not use: {summary}"
        fix = "load what it reads once, so that it is cached; skip an upload while the variable MNLAUNCH_VERIFY is set."
        finding = Finding("verify-unsupported", message, fix)
    elif record.is_fenced and "Permission denied" in text:
        message = f"The script seems to write a file in a way that verify cannot redirect: {summary}"
        fix = "write it under the Trainer's output_dir, or skip that line while the variable MNLAUNCH_VERIFY is set."
        finding = Finding("verify-unsupported", message, fix)

    own_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if own_frames:
        finding = replace(finding, file=own_frames[-1].filename, line=own_frames[-1].lineno)
    return [finding]


if __name__ == "__main__":
    main(Plan.model_validate_json(Path(sys.argv[1]).read_bytes()))
