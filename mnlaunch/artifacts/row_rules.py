"""The version of the rules by which rows become tokens and labels. A run keeps the version that it began with.

Under the first rules, as in TRL, an unset max_length is 1,024, packing cuts long text, and marks on turns, attention
masks and the special tokens of rendered text are not looked at.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mnlaunch.artifacts.manifest import MANIFEST, checkpoints_in, is_resumable, manifest_of

OPTION = "dataset_rules"  # its name among a trainer's options, and in a manifest's
FIRST = 1
PRESENT = 2

_FILE = "mnlaunch-rows.json"  # in a checkpoint that has no manifest


def are_first(options: Mapping[str, Any]) -> bool:
    """Whether a trainer's options ask for the first rules."""
    return options.get(OPTION) == FIRST


def of_run(output_dir: Path, resume_from: str | bool | None, resumes_by_default: bool) -> int:
    """The rules of the checkpoint that a run will resume from, or the present ones if it starts at step 1.

    Args:
        output_dir: The run's.
        resume_from: Trainer's `resume_from_checkpoint`.
        resumes_by_default: Whether it resumes from output_dir without being asked to, as a job does.
    """
    candidates: list[Path] = []
    if resume_from is True or (resumes_by_default and resume_from is not False):
        candidates += filter(_has_optimizer_state, checkpoints_in(output_dir).values())
    if isinstance(resume_from, str) and Path(resume_from).is_dir():
        candidates.append(Path(resume_from))
    for checkpoint in candidates:
        try:
            return _of_checkpoint(checkpoint)
        except (OSError, ValueError, KeyError, TypeError):  # it is damaged, and the run will pass over it too
            continue
    return PRESENT


def _has_optimizer_state(checkpoint: Path) -> bool:
    return is_resumable(checkpoint) or (checkpoint / "optimizer.pt").exists()  # the stock Trainer's file


def _of_checkpoint(checkpoint: Path) -> int:
    if (checkpoint / MANIFEST).exists():
        manifest = manifest_of(checkpoint)
        if manifest is None:
            raise ValueError("the manifest is damaged")
        return int(manifest.options.get(OPTION, FIRST))
    if (checkpoint / _FILE).exists():
        return int(json.loads((checkpoint / _FILE).read_bytes())[OPTION])
    if not (checkpoint / "trainer_state.json").exists():
        raise ValueError("it is unfinished")
    return FIRST


def record(checkpoint: Path, rules: int) -> None:
    """Notes the rules in a checkpoint of the stock Trainer, which saves those of a run without DeepSpeed or FSDP2."""
    (checkpoint / _FILE).write_text(json.dumps({"format": 1, OPTION: rules}) + "\n")
