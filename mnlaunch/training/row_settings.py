"""Settles how the built-in trainers turn rows into tokens: by today's defaults, or as the run that they resume did."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.artifacts import row_rules
from mnlaunch.training.mesh import Mesh


def settle_rules(args: TrainingArguments, mesh: Mesh, *, resumes_by_default: bool, has_max_length: bool) -> int:
    """A collective that returns the run's row rules, and sets `args.max_length` to their default.

    Args:
        args: The trainer's, as TRL's parser has made them.
        mesh: All its ranks take part, since a node with storage of its own may have no checkpoint.
        resumes_by_default: Whether the run resumes from output_dir without being asked to.
        has_max_length: Whether the flags set max_length.
    """
    own = row_rules.of_run(Path(args.output_dir), args.resume_from_checkpoint, resumes_by_default)
    rules = min(mesh.gather(own))
    if rules != row_rules.FIRST and not has_max_length:
        args.max_length = None
    return rules


class RecordRules(TrainerCallback):
    """Notes the row rules in each checkpoint, for a trainer whose checkpoints have no manifest."""

    def __init__(self, rules: int) -> None:
        self._rules = rules

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and checkpoint.is_dir():
            row_rules.record(checkpoint, self._rules)
