"""A Trainer whose checkpoints are all or nothing, and resume on any layout."""

import copy
import logging
import os
from collections.abc import Callable
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from mnlaunch.artifacts import options, results
from mnlaunch.artifacts.manifest import Manifest, manifest_of
from mnlaunch.compat.transformers.trainer import HookedTrainer
from mnlaunch.families.catalog import had_other_shards
from mnlaunch.findings import Failure, Finding
from mnlaunch.training import inputs
from mnlaunch.training.checkpoint import resuming
from mnlaunch.training.checkpoint.saving import Saver, bytes_of_rank, readers_of_checkpoints
from mnlaunch.training.checkpoint.store import Store
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.towers import has_frozen_towers
from mnlaunch.training.monitoring.metrics import MetricsFile

logger = logging.getLogger("mnlaunch")


def _is_supervised() -> bool:
    return "MNLAUNCH_WORLD_SIZE" in os.environ


def with_engine(method: Callable[..., Any]) -> Callable[..., Any]:
    """Without an engine the stock method runs, and so checkpoints are the stock Trainer's."""

    @wraps(method)
    def choose(trainer: "ResumableTrainer", *args: Any, **kwargs: Any) -> Any:
        if trainer.engine:
            return method(trainer, *args, **kwargs)
        return getattr(super(ResumableTrainer, trainer), method.__name__)(*args, **kwargs)

    return choose


class ResumableTrainer(HookedTrainer):
    mesh: Mesh
    engine: Engine  # None where there is none; see `with_engine`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._inputs: inputs.Inputs = {}
        self._changes: list[dict[str, Any]] = []  # of options, on each resume so far
        self._origin: str | None = None  # the checkpoint that resume_from_checkpoint names
        self._asked_to_resume = False
        self._stream_place: tuple[int, int] | None = None

    @cached_property
    def store(self) -> Store:
        store = Store(Path(self.args.output_dir), self.mesh, self.args.local_process_index == 0)
        # transformers and DeepSpeed read these to decide who writes.
        self.args.save_on_each_node = not store.shared and store.writer
        return store

    @cached_property
    def saver(self) -> Saver:
        return Saver(self.store)

    @with_engine
    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Under mnlaunch, running a job again resumes it. A plain launch resumes when asked to, as stock does."""
        settings = resuming.options_of(self.args, self.model, {})
        self._inputs = inputs.of_trainer(self, getattr(self.model, "config", None), settings, self.mesh)
        self._changes, self._stream_place = [], None
        given = resume_from_checkpoint
        self._origin = str(given) if given and given is not True else None
        self._asked_to_resume = given is True
        checkpoint = self._choose_checkpoint(given is True or (_is_supervised() and given is not False))
        self.remove_callback(MetricsFile)
        self.add_callback(MetricsFile(self.store.folder / results.METRICS if self.store.writer else None))
        saver = self.saver
        output = super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)
        saver.finish()
        return output

    def _choose_checkpoint(self, wants_newest: bool) -> Path | None:
        """A restart goes on from output_dir's newest, although its command names the one that the run began from."""
        newest = self.store.newest() if wants_newest else None
        checkpoint = newest or (Path(self._origin) if self._origin else None)
        if checkpoint and not all(self.mesh.gather((checkpoint / TRAINER_STATE_NAME).is_file())):
            message = f"{checkpoint} is to be resumed from, and is not a checkpoint on every node."
            raise Failure(Finding("path-missing", message, "give a checkpoint-N folder, or remove the option."))
        if newest and self._origin and (refusal := resuming.passed_over(Path(self._origin), newest)):
            raise Failure(refusal)
        if checkpoint and not newest:
            self.store.verify(checkpoint)
        # `mnlaunch run` has decided this already, knowing whose the model is.
        may_replace = self._asked_to_resume and not checkpoint and not _is_supervised()
        if may_replace and any(self.mesh.gather(bool(results.final_model(self.store.folder)))):
            message = f"{self.store.folder} has no checkpoint to resume from, and holds a finished model."
            raise Failure(Finding("nothing-to-resume", message, "choose another output_dir."))
        return checkpoint

    @with_engine
    def hook_prepare_for_training(
        self, max_steps: int, dataloader: DataLoader, resume: str | None, **kwargs: Any
    ) -> Any:
        prepared = super().hook_prepare_for_training(max_steps, dataloader, None, **kwargs)
        self.engine.start(self, self.store)
        if resume is not None:
            self._resume(Path(resume))
            if not has_length(dataloader) and not self.args.ignore_data_skip:
                self._stream_place = resuming.place_in_stream(Path(resume))
        if resume or self._asked_to_resume or _is_supervised():
            model = getattr(getattr(self.model, "config", None), "name_or_path", "")
            if not any(self.mesh.gather(bool(model) and results.holds(self.store.folder, Path(model)))):
                self.store.keep_results(checkpoints=resume is None)
        return prepared

    def _resume(self, checkpoint: Path) -> None:
        saved, state = manifest_of(checkpoint) or {}, self.state
        changes = resuming.check(checkpoint, saved, self.manifest(), self._inputs)
        scheduler: LRScheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)  # unwrapped
        with resuming.keeping_hyperparameters(self.optimizer):
            self.load_checkpoint_state(checkpoint)
        if resuming.follows_metrics(scheduler):
            scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_NAME, weights_only=True))
            for group, rate in zip(self.optimizer.param_groups, scheduler.get_last_lr(), strict=False):
                group["lr"] = rate
        else:
            resuming.advance(scheduler, self.engine.manifest()["optimizer_steps"])
        state.compute_steps(self.args, state.max_steps)  # transformers would log, evaluate and save as it used to
        state.train_batch_size = self.args.train_batch_size
        if changes.keys() & set(options.BEST_MODEL):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

        self.say(f"Resuming from {checkpoint}, at step {state.global_step} of {state.max_steps}.")
        if "inputs" not in saved:
            self.say(f"{checkpoint.name} has no checksums, so its files and the inputs are taken on trust.")
        self._changes = saved.get("changes", [])
        for name, (was, now) in changes.items():
            self.say(f"From step {state.global_step + 1}: {options.change_text(name, was, now)}.")
            self._changes.append({"from_step": state.global_step + 1, "option": name, "was": was, "now": now})

    def hook_run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # stock would train one step more from the last checkpoint
            self.control.should_training_stop = True
            return
        if self._stream_place:  # stock looks for every step so far in the first pass
            passes, steps = self._stream_place
            if kwargs["epoch"] < passes:
                return
            batches = steps * self.args.gradient_accumulation_steps
            kwargs |= {"epochs_trained": passes, "steps_trained_in_current_epoch": batches}
        super().hook_run_epoch(*args, **kwargs)

    def say(self, message: str) -> None:
        if self.is_world_process_zero():
            logger.info(message)

    def layout(self) -> dict[str, Any]:
        precision = "bf16" if self.args.bf16 else "fp16" if self.args.fp16 else "fp32"
        sharding = {"engine": self.engine.name, "zero_stage": self.engine.zero_stage}
        return {**self.mesh.layout.axes, "replicas": self.mesh.layout.replicas, **sharding, "precision": precision}

    def load_checkpoint_state(self, checkpoint: Path) -> None:
        saved = manifest_of(checkpoint) or {}
        same_layout = all(saved.get(key, value) == value for key, value in self.layout().items())
        if same_layout and not self._has_older_shards(saved):
            self.engine.load(checkpoint)
            return
        was = f"tp {saved['tp']} x dp {saved['dp']}, ZeRO-{saved['zero_stage']}, {saved['precision']}"
        if not saved["adam"] or not saved["shared_storage"] or not self.store.shared:
            cause = "storage that all nodes share" if saved["adam"] else "an Adam optimizer"
            message = f"{checkpoint.name} was written with {was}. Resuming on another layout needs {cause}."
            raise Failure(Finding("checkpoint-mismatch", message, "resume on the layout that wrote it."))
        self.say(f"Resharding {checkpoint} from {was} to this layout.")
        self.engine.load_resharded(checkpoint, saved)

    def _has_older_shards(self, saved: Manifest) -> bool:
        """Written before this family was split by head, or before towers were frozen. They are read by name."""
        if not saved or "shards" in saved:
            return False
        model_type = getattr(getattr(self.model, "config", None), "model_type", "")
        return (saved["tp"] > 1 and had_other_shards(model_type)) or has_frozen_towers(self.model)

    @with_engine
    def hook_load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """Stock would load the whole weights now. The engine loads its shards once it has started."""

    @with_engine
    def hook_load_best_model(self) -> None:
        self.saver.finish()
        best = Path(self.state.best_model_checkpoint)
        self.store.verify(best)
        self.load_checkpoint_state(best)

    def manifest(self) -> Manifest:
        return {
            **self.layout(),
            "step": self.state.global_step,
            "global_batch": self.get_total_train_batch_size(self.args),
            "max_steps": self.state.max_steps,
            "rows": len(self.train_dataset) if has_length(self.train_dataset) else None,
            "resumable": not self.args.save_only_model,
            "shared_storage": self.store.shared,
            "started_from": self._origin,
            "shards": 2,  # the version of how models are split
            "options": resuming.options_of(self.args, self.model, self.engine.options()),
            "changes": self._changes,
            "inputs": {name: vars(found.fingerprint) for name, found in self._inputs.items()},
            **self.engine.manifest(),
        }

    @with_engine
    def hook_maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.saver.after_step()
        super().hook_maybe_log_save_evaluate(*args, **kwargs)
        if self.control.should_training_stop:
            self.saver.finish()
        self.saver.before_step()

    @with_engine
    def hook_save_checkpoint(self, *_: Any, **__: Any) -> None:
        state, store = self.state, self.store
        self.saver.finish()
        self.store_flos()
        best = state.best_global_step
        if best and (best == state.global_step or store.path(best).exists()):
            state.best_model_checkpoint = str(store.path(best))
        kept = int(state.best_model_checkpoint.rpartition("-")[2]) if state.best_model_checkpoint else None
        manifest = copy.deepcopy(self.manifest())
        background = self._saves_in_background()
        self.engine.may_spill = not background
        self.saver.save(self._write_checkpoint, manifest, self.args.save_total_limit, kept, background)
        self.engine.may_spill = True
        if self.args.push_to_hub:
            self.push_from_checkpoint(str(store.path(state.global_step)))

    def _saves_in_background(self) -> bool:
        callbacks = self.callback_handler.callbacks
        # Supervision's callback stops the run after this save when a signal has come.
        is_last = self.control.should_training_stop or any(getattr(each, "stops_run", False) for each in callbacks)
        readers = readers_of_checkpoints(callbacks) + ["push_to_hub"] * self.args.push_to_hub
        size = bytes_of_rank(self.model, self.store, self.engine.zero_stage, self.args.save_only_model)
        return self.saver.choose_background(size, readers, must_block=is_last or not self.is_in_train)

    def _write_checkpoint(self, folder: Path) -> None:
        self.save_model(str(folder), _internal_call=True)
        if not self.args.save_only_model:
            self.engine.save(folder)
            self.save_rng_state(str(folder))
        if self.store.writer:
            callbacks = [*self.callback_handler.callbacks, self.control]
            stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
            self.state.stateful_callbacks = type(self.state)(stateful_callbacks=stateful).stateful_callbacks
            self.state.save_to_json(str(folder / TRAINER_STATE_NAME))

    @with_engine
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        weights = self.engine.whole_weights(self.model, self.args.should_save)
        self.save_weights(output_dir or self.args.output_dir, state_dict=weights)
        if self.args.should_save:
            results.follow_umask(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
