"""Whether a checkpoint fits the job as it is now, and how the job's present options take effect on it."""

import inspect
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from mnlaunch.artifacts import options
from mnlaunch.artifacts.manifest import FORMAT, Manifest, checkpoints_in, manifest_of
from mnlaunch.findings import Failure, Finding
from mnlaunch.training import inputs

# Other entries of a group can be state, as for FusedAdam and the schedule-free optimizers.
_HYPERPARAMETERS = ("lr", "initial_lr", "weight_decay", "betas", "eps", "momentum", "bias_correction")


def options_of(args: TrainingArguments, model: nn.Module, of_engine: Mapping[str, Any]) -> dict[str, Any]:
    """As a checkpoint records them."""
    values = {name: getattr(args, name) for name in options.RECORDED if hasattr(args, name)}
    adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
    values["use_peft"] = adapter is not None
    values |= {name: getattr(adapter, field) for name, field in options.ADAPTER.items() if hasattr(adapter, field)}
    return dict(json.loads(json.dumps({**values, **of_engine}, default=str)))


def check(checkpoint: Path, saved: Manifest, now: Manifest, present: inputs.Inputs) -> options.Changes:
    """Refuses what could not take effect, and returns the changes that will."""
    was = saved.get("options", {})
    changes = {name: (was[name], value) for name, value in now["options"].items() if was.get(name, value) != value}
    unusable = _unusable(checkpoint, saved, now) or options.other_engine(checkpoint, saved, now["engine"])
    if refusal := unusable or options.refusal(str(checkpoint), changes, now["options"]):
        raise Failure(refusal)
    changed = inputs.changed_since(saved["inputs"], present) if "inputs" in saved else {}
    if changed.pop(inputs.SCRIPT, None):  # `mnlaunch run` has asked for --resume, and a plain launch always does
        scripts = saved["inputs"].get(inputs.SCRIPT, {}), now["inputs"].get(inputs.SCRIPT, {})
        changes["the script's checksum"] = scripts[0].get("whole"), scripts[1].get("whole")
    if changes.keys() & set(options.ROW_CONTENT) and not now["options"].get("packing"):
        changed = {name: text for name, text in changed.items() if not name.startswith(inputs.ROWS)}
    files = {name: text for name, text in changed.items() if not name.startswith(inputs.ROWS)}
    if not files and saved.get("rows", now["rows"]) != now["rows"]:
        message = f"{checkpoint} was trained on {saved['rows']} rows, and there are now {now['rows']}."
        fix = f"restore the data, max_length and any held-out evaluation, or {options.START_AFRESH}"
        raise Failure(Finding("checkpoint-mismatch", message, fix))
    if changed:
        raise Failure(inputs.mismatch(checkpoint, files or changed))
    return changes


def _unusable(checkpoint: Path, saved: Manifest, now: Manifest) -> Finding | None:
    batch, parameters = now["global_batch"], now["parameters"]
    odd = set(saved.get("parameters") or parameters) ^ set(parameters)
    if saved.get("format", FORMAT) > FORMAT:
        message, fix = f"{checkpoint} was written by a newer mnlaunch.", "upgrade mnlaunch."
    elif not saved.get("resumable", True):
        message, fix = f"{checkpoint} holds only weights.", "give it as model_name_or_path instead."
    elif saved.get("global_batch", batch) != batch:
        message = f"{checkpoint} was trained at a global batch of {saved['global_batch']}, and this is {batch}."
        fix = f"set batch.global to {saved['global_batch']}, which keeps the schedule and the place in the data."
    elif now["step"] > now["max_steps"]:
        message = f"{checkpoint} is at step {now['step']}, and this job ends at step {now['max_steps']}."
        fix = "raise max_steps or num_train_epochs, or take the model of an earlier checkpoint with `mnlaunch export`."
    elif odd:
        message = f"{checkpoint} and this job train different parameters: only one of them has {min(odd)}."
        fix = f"set the model and the LoRA options back, or {options.START_AFRESH}"
    else:
        return None
    return Finding("checkpoint-mismatch", message, fix)


def passed_over(named: Path, newest: Path) -> Finding | None:
    """Why output_dir's newest checkpoint may not stand in for the one that resume_from_checkpoint names."""
    origin = (manifest_of(newest) or {}).get("started_from", str(named))
    own = {path.resolve(): step for step, path in checkpoints_in(newest.parent).items()}
    # A later one is damaged, and a script may well have asked for the last.
    if origin == str(named) or own.get(named.resolve(), -1) >= own[newest.resolve()]:
        return None
    message = f"resume_from_checkpoint is {named}, but output_dir holds {newest.name}, which did not start from it."
    return Finding("checkpoint-mismatch", message, f"remove it to go on from {newest.name}, or use another output_dir.")


@contextmanager
def keeping_hyperparameters(optimizer: Optimizer) -> Iterator[None]:
    """Loading an optimizer's state would also bring back the rate, decay, betas and epsilon that it was saved with."""
    kept = [{key: group[key] for key in _HYPERPARAMETERS if key in group} for group in optimizer.param_groups]
    yield
    for group, values in zip(optimizer.param_groups, kept, strict=True):
        group.update(values)


def follows_metrics(scheduler: LRScheduler) -> bool:
    """Such a schedule has a state to load. Any other is a function of the step."""
    return "metrics" in inspect.signature(scheduler.step).parameters


def advance(scheduler: LRScheduler, steps: int) -> None:
    """Take the job's own schedule to this step. Its saved state would hold the old rate."""
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
        for _ in range(steps - getattr(scheduler, "last_epoch", 0)):
            scheduler.step()


def place_in_stream(checkpoint: Path) -> tuple[int, int]:
    """The pass over a stream, from 0, and the steps taken in it.

    Without a length, transformers counts an epoch as the passes so far plus this pass's share of max_steps.
    """
    state = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    passes = max(math.ceil(state["epoch"]) - 1, 0)
    return passes, math.ceil(round((state["epoch"] - passes) * state["max_steps"], 4))
