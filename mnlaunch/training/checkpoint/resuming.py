"""Whether a checkpoint fits the job as it is now, and how the job's present options take effect on it."""

import inspect
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from mnlaunch.artifacts import options
from mnlaunch.artifacts.manifest import SHARDS_VERSION, Manifest, checkpoints_in, manifest_of
from mnlaunch.families.catalog import had_other_shards
from mnlaunch.findings import Failure, Finding, first_lines
from mnlaunch.methods import MethodSpec
from mnlaunch.training import inputs
from mnlaunch.training.checkpoint.unpickling import load_tensors
from mnlaunch.training.model.towers import has_frozen_towers
from mnlaunch.training.process import this_rank

# Other entries of a group can be state, as for FusedAdam and the schedule-free optimizers.
_HYPERPARAMETERS = ("lr", "initial_lr", "weight_decay", "betas", "eps", "momentum", "bias_correction")
_OWN_OPTIONS = ("dataset_rules", "dataset_overlong", "special_tokens", "freeze")  # the trainer's arguments lack them


def recorded_options(
    args: TrainingArguments, model: nn.Module, method: MethodSpec | None, of_engine: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The options that decide what is learnt, in the form that a manifest holds them."""
    values = {name: getattr(args, name) for name in options.RECORDED if hasattr(args, name)}
    for name in _OWN_OPTIONS:
        if name in this_rank.input_options:
            values[name] = this_rank.input_options[name]
    if method:
        values["method"] = method.name
    adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
    values["use_peft"] = adapter is not None
    for name, peft_name in options.ADAPTER.items():
        if hasattr(adapter, peft_name):
            values[name] = getattr(adapter, peft_name)
    values.update(of_engine or {})
    return json.loads(json.dumps(values, default=str))


def check(checkpoint: Path, saved: Manifest, now: Manifest, present: inputs.Inputs) -> options.Changes:
    """Refuses a checkpoint that this job cannot go on from.

    Args:
        checkpoint: The folder, for messages.
        saved: Its manifest.
        now: The manifest that this job would write at the checkpoint's step.
        present: What this job trains on.

    Returns:
        The options that have changed, and will take effect, each with its old and its new value.
    """
    changes: options.Changes = {}
    for name, value in now.options.items():
        if name in saved.options and saved.options[name] != value:
            changes[name] = (saved.options[name], value)
    refusal = (
        options.unreadable(checkpoint, saved, now.engine)
        or _other_run(checkpoint, saved, now)
        or options.refusal(str(checkpoint), changes, now.options)
    )
    if refusal:
        raise Failure(refusal)

    changed_inputs = {} if saved.inputs is None else inputs.changed_since(saved.inputs, present)
    # A changed script is allowed: `mnlaunch run` has then asked for --resume, and a plain launch always does.
    if changed_inputs.pop(inputs.SCRIPT, None):
        changes["the script's checksum"] = (_script_checksum(saved), _script_checksum(now))
    _check_inputs(checkpoint, saved, now, changed_inputs, changes)
    return changes


def refuse_changes(checkpoint: Path, changes: options.Changes) -> None:
    """For a launch that resumes only the same job unasked, as `mnlaunch run` does without --resume."""
    if changes:
        lines = [options.change_text(name, *change) for name, change in changes.items()]
        message = "\n  ".join([f"{checkpoint} is the result of another job:", *first_lines(lines, 10)])
        fix = "choose another output_dir, or add --resume_from_checkpoint=true to go on from it under the new options."
        raise Failure(Finding("output-taken", message, fix))


def _other_run(checkpoint: Path, saved: Manifest, now: Manifest) -> Finding | None:
    """The refusal of a checkpoint whose steps or parameters are not this job's."""
    unmatched = set(saved.parameters) ^ set(now.parameters)
    if not saved.resumable:
        message = f"{checkpoint} holds only weights."
        fix = "give it as model_name_or_path instead."
    elif saved.global_batch not in (None, now.global_batch):
        message = f"{checkpoint} was trained at a global batch of {saved.global_batch}, and this is {now.global_batch}."
        fix = f"set batch.global to {saved.global_batch}, which keeps the schedule and the place in the data."
    elif now.max_steps is not None and now.step > now.max_steps:
        message = f"{checkpoint} is at step {now.step}, and this job ends at step {now.max_steps}."
        fix = "raise max_steps or num_train_epochs, or take the model of an earlier checkpoint with `mnlaunch export`."
    elif saved.parameters and unmatched:
        message = f"{checkpoint} and this job train different parameters: only one of them has {min(unmatched)}."
        fix = f"set the model, freeze and the LoRA options back, or {options.START_AFRESH}"
    else:
        return None
    return Finding("checkpoint-mismatch", message, fix)


def _script_checksum(manifest: Manifest) -> str | None:
    return (manifest.inputs or {}).get(inputs.SCRIPT, {}).get("whole")


def _check_inputs(
    checkpoint: Path, saved: Manifest, now: Manifest, changed: dict[str, str], changes: options.Changes
) -> None:
    """Refuses changed inputs. It names the most basic cause: a file, then the number of rows, then their content."""
    changed_files = [text for name, text in changed.items() if not name.startswith(inputs.ROWS)]
    changed_rows = [text for name, text in changed.items() if name.startswith(inputs.ROWS)]
    if changes.keys() & set(options.ROW_CONTENT) and not now.options.get("packing"):
        changed_rows = []  # such an option changes the rows' tokens, and keeps their order

    if not changed_files and saved.rows != now.rows:
        message = f"{checkpoint} was trained on {saved.rows} rows, and there are now {now.rows}."
        fix = f"restore the data, max_length and any held-out evaluation, or {options.START_AFRESH}"
        raise Failure(Finding("checkpoint-mismatch", message, fix))
    if changed_files or changed_rows:
        message = "\n  ".join(
            [f"{checkpoint} was trained on other inputs:", *first_lines(changed_files or changed_rows)]
        )
        raise Failure(Finding("input-mismatch", message, f"restore them, or {options.START_AFRESH}"))


def check_continues_from(newest: Path, named: Path) -> None:
    """Refuses to resume from output_dir's `newest` checkpoint in place of a `named` one that it did not start from."""
    manifest = manifest_of(newest)
    if manifest is None or "started_from" not in manifest.model_fields_set or manifest.started_from == str(named):
        return
    # A script may well have named output_dir's last checkpoint. If that is not the `newest`, it is damaged.
    step_of = {path.resolve(): step for step, path in checkpoints_in(newest.parent).items()}
    if step_of.get(named.resolve(), -1) >= step_of[newest.resolve()]:
        return
    message = f"resume_from_checkpoint is {named}, but output_dir holds {newest.name}, which did not start from it."
    fix = f"remove it to go on from {newest.name}, or use another output_dir."
    raise Failure(Finding("checkpoint-mismatch", message, fix))


def was_split_differently(saved: Manifest, model: nn.Module) -> bool:
    """Whether an earlier release gave this model other shards. They must then be read by name, on any layout."""
    if saved.shards == SHARDS_VERSION:
        return False
    if (saved.shards, SHARDS_VERSION) != (1, 2):
        return True
    # Version 2 split some families by head and froze unused towers. Other models keep their shards, and so also
    # resume from node-local storage.
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    return (saved.tp > 1 and had_other_shards(model_type)) or has_frozen_towers(model)


@contextmanager
def keeping_hyperparameters(optimizer: Optimizer) -> Iterator[None]:
    """Loading an optimizer's state would also bring back the rate, decay, betas and epsilon that it was saved with."""
    kept = []
    for group in optimizer.param_groups:
        kept.append({key: group[key] for key in _HYPERPARAMETERS if key in group})
    yield
    for group, values in zip(optimizer.param_groups, kept, strict=True):
        group.update(values)


def restore_schedule(scheduler: LRScheduler, optimizer: Optimizer, checkpoint: Path, steps: int) -> None:
    """Takes the job's present schedule to the checkpoint's step, after `steps` steps of the optimizer."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # without accelerate's wrapper
    follows_metrics = "metrics" in inspect.signature(scheduler.step).parameters
    if follows_metrics:
        scheduler.load_state_dict(load_tensors(checkpoint / SCHEDULER_NAME))
        for group, rate in zip(optimizer.param_groups, scheduler.get_last_lr(), strict=False):
            group["lr"] = rate
        return
    # Any other schedule is a function of the step. Its saved state would hold the old learning rate.
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
        for _ in range(steps - getattr(scheduler, "last_epoch", 0)):
            scheduler.step()


class StreamPosition(NamedTuple):
    """How far a run is in a streamed data set: its epoch, from 0, and the steps that it has taken in that epoch."""

    epoch: int
    steps: int


def place_in_stream(checkpoint: Path) -> StreamPosition:
    """A stream has no length, so Trainer's `epoch` is the finished epochs plus this epoch's share of max_steps."""
    state = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    epoch = max(math.ceil(state["epoch"]) - 1, 0)
    steps = (state["epoch"] - epoch) * state["max_steps"]
    return StreamPosition(epoch, math.ceil(round(steps, 4)))
