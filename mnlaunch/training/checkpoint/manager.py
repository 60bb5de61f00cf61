"""`CheckpointManager`: a trainer's one way to save checkpoints and to resume from them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import SaveStrategy

from mnlaunch.artifacts import options, results
from mnlaunch.artifacts.manifest import MODEL_RECORD, SHARDS_VERSION, Manifest, manifest_of
from mnlaunch.artifacts.room import SaveSchedule
from mnlaunch.compat.transformers import models
from mnlaunch.configs.rank import RankConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import axes_text
from mnlaunch.methods import MethodSpec
from mnlaunch.training.checkpoint import earlier_results, resuming
from mnlaunch.training.checkpoint.saver import Saver, bytes_of_rank, readers_of_checkpoints
from mnlaunch.training.checkpoint.store import CheckpointStore
from mnlaunch.training.checkpoint.timer import SaveTimer
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.inputs import Inputs
from mnlaunch.training.model.quantized.loading import quantized_base
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.precision import precision_of
from mnlaunch.training.process import this_rank


@dataclass(frozen=True)
class TrainingRun:
    """What one call of `train` trains with, and so what its checkpoints hold.

    Attributes:
        wrapped_model: `model` as accelerate has prepared it. Under DeepSpeed, that is DeepSpeed's engine.
        state: Trainer's. On a resume, it has been read from the checkpoint already.
        rows: In the training set. None for a stream.
    """

    method: MethodSpec | None
    model: nn.Module
    wrapped_model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler
    state: TrainerState
    rows: int | None
    global_batch: int


class CheckpointManager:
    """Saves checkpoints all or nothing, and resumes from them on any layout.

    Each training calls `choose` and `start`, then `resume` if there is a checkpoint, and then `save` as often as it
    likes. Every method is a collective: all ranks must call it, in the same order.

    Attributes:
        timer: A callback that the trainer must have.
    """

    def __init__(self, config: RankConfig, engine: ShardingEngine, args: TrainingArguments) -> None:
        self._config = config
        self._engine = engine
        self._mesh = engine.mesh
        self._args = args
        self._inputs: Inputs = {}
        self._changes: list[dict[str, Any]] = []  # of options, on each resume so far
        self._started_from: str | None = None  # the checkpoint that resume_from_checkpoint names
        self._may_resume = False
        self._was_asked_to_resume = False
        self._named_start: Path | None = None  # the checkpoint to resume from, if it is not output_dir's newest
        self._model_record: Manifest | None = None  # from `start` on
        self.timer = SaveTimer(engine.mesh)
        self._is_saving_to_memory = False

    def follow_output_dir(self) -> None:
        """Forgets the store and the saver of an earlier training, if output_dir has changed since."""
        if "store" in vars(self) and self.store.folder != Path(self._args.output_dir):
            vars(self).pop("store")
            vars(self).pop("saver", None)

    @cached_property
    def store(self) -> CheckpointStore:
        """The folders in output_dir. Its first use is a collective, which finds out what storage the nodes share."""
        store = CheckpointStore(Path(self._args.output_dir), self._mesh, self._args.local_process_index == 0)
        # transformers and DeepSpeed read this to decide who writes.
        self._args.save_on_each_node = not store.storage.is_shared and store.is_writer
        return store

    @cached_property
    def saver(self) -> Saver:
        return Saver(self.store, self._config)

    # Resuming

    def choose(self, requested: str | bool | None, inputs: Inputs) -> Path | None:
        """The checkpoint to resume from, or None to start at step 1.

        A job resumes from the newest in output_dir, unless told not to. A plain launch does only when it is asked to,
        as the stock Trainer does. The newest also comes before a named one: a restart repeats the first command.

        Args:
            requested: Trainer's `resume_from_checkpoint`.
            inputs: What the run trains on, which each checkpoint records.
        """
        self._inputs = inputs
        self._changes = []
        self._started_from = str(requested) if requested and requested is not True else None
        self._may_resume = requested is True or self._config.resumes_by_default
        named = Path(self._started_from) if self._started_from else None
        # Once a script's earlier training has run a step, the checkpoints of its later ones may not follow from it.
        is_stale = this_rank.has_stepped and requested is not True
        newest = self.store.newest() if self._may_resume and requested is not False and not is_stale else None

        checkpoint = newest or named
        self._named_start = None if newest else named
        self._was_asked_to_resume = bool(requested)
        if checkpoint is None:
            if requested is True and not self._config.resumes_by_default:  # `mnlaunch run` has checked this itself
                self._refuse_to_replace_a_model()
            return None
        if not all(self._mesh.gather((checkpoint / TRAINER_STATE_NAME).is_file())):
            message = f"{checkpoint} is to be resumed from, and is not a checkpoint on every node."
            raise Failure(Finding("path-missing", message, "give a checkpoint-N folder, or remove the option."))
        if newest is None:
            self.store.verify(checkpoint)
        elif named:
            resuming.check_continues_from(newest, named)
        return checkpoint

    def _refuse_to_replace_a_model(self) -> None:
        if any(self._mesh.gather(bool(results.final_model(self.store.folder)))):
            message = f"{self.store.folder} has no checkpoint to resume from, and holds a finished model."
            raise Failure(Finding("nothing-to-resume", message, "choose another output_dir."))

    def start(self, run: TrainingRun, checkpoint: Path | None) -> None:
        """Starts the engine, and refuses a `checkpoint` that this run cannot go on from. Nothing is loaded yet."""
        self._run = run
        storage = self.store.storage
        self._engine.start(run.wrapped_model, run.optimizer, storage)
        self._engine.check_optimizer(type(self._engine.optimizer).__name__)  # a script may have made its own
        if not storage.is_shared:
            models.save_on_any_rank(unwrapped(run.model))
        now = self._manifest()
        self._model_record = now.model_copy(update={"parameters": [], "started_from": None})
        if checkpoint:
            saved = self._manifest_of(checkpoint)
            self._changed_options = resuming.check(checkpoint, saved, now, self._inputs)
            if not self._was_asked_to_resume and not self._config.resumes_changed_job:
                resuming.refuse_changes(checkpoint, self._changed_options)
        else:
            self._check_room()

    def _check_room(self) -> None:
        args = self._args
        state = self._run.state
        schedule = SaveSchedule(
            strategy=SaveStrategy(args.save_strategy).value,
            save_steps=args.save_steps,
            limit=args.save_total_limit,
            only_model=args.save_only_model,
            steps=state.max_steps,
            epochs=args.num_train_epochs,
        )
        if schedule.most_at_once > 1:  # or else preflight has known as much
            size = partial(bytes_of_rank, self._run.model, self.store, self._engine.zero_stage)
            self.saver.check_room(schedule, size(only_model=True), size(only_model=False))

    def resume(self, checkpoint: Path) -> Manifest:
        """Loads the checkpoint that `start` has accepted, keeping the job's present options. Returns its manifest."""
        run = self._run
        state = run.state
        saved = self._manifest_of(checkpoint)
        earlier_steps = self._engine.optimizer_summary().optimizer_steps  # of this Trainer's earlier trainings
        with resuming.keeping_hyperparameters(run.optimizer):
            self._load_shards(checkpoint, saved)
        steps = self._engine.optimizer_summary().optimizer_steps - earlier_steps
        resuming.restore_schedule(run.scheduler, run.optimizer, checkpoint, steps)

        state.compute_steps(self._args, state.max_steps)  # or Trainer would log, evaluate and save as it used to
        state.train_batch_size = self._args.train_batch_size
        if self._changed_options.keys() & set(options.BEST_MODEL):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

        self._mesh.say(f"Resuming from {checkpoint}, at step {state.global_step} of {state.max_steps}.")
        if saved.inputs is None:
            self._mesh.say(f"{checkpoint.name} has no checksums, so its files and the inputs are taken on trust.")
        self._changes = list(saved.changes)
        for name, (was, now) in self._changed_options.items():
            self._mesh.say(f"From step {state.global_step + 1}: {options.change_text(name, was, now)}.")
            self._changes.append({"from_step": state.global_step + 1, "option": name, "was": was, "now": now})
        return saved

    def move_earlier_results_aside(self, *, resumed: bool) -> None:
        """Keeps the final model that this run will replace, and the checkpoints that it does not follow from."""
        folder = self.store.folder
        is_first = earlier_results.is_first_training_in(folder)
        if not (is_first or resumed or self._may_resume):  # a script goes on in its own folder, as with a stock Trainer
            return
        resumed_newest = resumed and self._named_start is None
        unrelated = [] if resumed_newest else earlier_results.checkpoints_after(folder, self._named_start)
        stamp = self._mesh.gather(results.new_stamp())[0]
        if self.store.is_writer:
            earlier_results.move_aside(folder, stamp, unrelated, self._run.model, resumed=resumed_newest)
        self._mesh.barrier()
        self.store.disown(unrelated)  # one may have stayed, as the model that the run starts from

    def load_best(self) -> None:
        """For load_best_model_at_end."""
        self.saver.finish()
        best = Path(self._run.state.best_model_checkpoint)
        self.store.verify(best)
        self._load_shards(best, self._manifest_of(best))

    def _manifest_of(self, checkpoint: Path) -> Manifest:
        """A checkpoint without one is the stock Trainer's, which is taken to be DeepSpeed's on this same layout."""
        stock: dict[str, Any] = {**self._layout(), "engine": "deepspeed"}
        return manifest_of(checkpoint) or Manifest(**stock, rows=self._run.rows, shards=SHARDS_VERSION)

    def _load_shards(self, checkpoint: Path, saved: Manifest) -> None:
        is_same_layout = all(getattr(saved, name) == value for name, value in self._layout().items())
        if is_same_layout and not resuming.was_split_differently(saved, self._run.model):
            self._engine.load(checkpoint, saved)
            return
        was = f"{axes_text(saved.tp, saved.cp, saved.dp)}, ZeRO-{saved.zero_stage}, {saved.precision}"
        if not saved.adam or not saved.shared_storage or not self.store.storage.is_shared:
            need = "storage that all nodes share" if saved.adam else "an Adam optimizer"
            message = f"{checkpoint.name} was written with {was}. Resuming on another layout needs {need}."
            raise Failure(Finding("checkpoint-mismatch", message, "resume on the layout that wrote it."))
        self._mesh.say(f"Resharding {checkpoint} from {was} to this layout.")
        self._engine.load_resharded(checkpoint, saved)

    # Saving

    def save(
        self,
        write_own_files: Callable[[Path], None],
        callbacks: Sequence[TrainerCallback],
        control: TrainerControl,
        tokens: int,
        must_block: bool,
        needs_state: bool = False,
    ) -> Path:
        """Saves the present step, in the background where that is safe.

        Args:
            write_own_files: Puts this rank's files into a folder. It may make collective calls.
            callbacks: The trainer's. Their state is saved, and some of them need the folder at once.
            control: The trainer's, which is saved too.
            tokens: How many the run has trained on.
            must_block: Whether no step follows, during which a background save could go on.
            needs_state: Whether a run must be able to resume from it, even under save_only_model.

        Returns:
            The checkpoint's folder, which after a background save appears some steps later.
        """
        step = self._run.state.global_step
        self.saver.finish()
        # An epoch's end may save a step again, and must not replace the state with weights alone.
        needs_state = needs_state or self.timer.saved_step == step
        with self._saving_state_too(needs_state):
            self._save_step(write_own_files, callbacks, control, tokens, must_block)
        return self.store.path(step)

    @contextmanager
    def _saving_state_too(self, needs_state: bool) -> Iterator[None]:
        """Turns save_only_model off for one save. A trainer's methods, and a script's, read the option themselves."""
        only_model = self._args.save_only_model
        self._args.save_only_model = only_model and not needs_state
        try:
            yield
        finally:
            self._args.save_only_model = only_model

    def _save_step(
        self,
        write_own_files: Callable[[Path], None],
        callbacks: Sequence[TrainerCallback],
        control: TrainerControl,
        tokens: int,
        must_block: bool,
    ) -> None:
        best_step = self._note_best_checkpoint()
        manifest = self._manifest(tokens)
        if self.timer.is_extra and best_step != manifest.step:
            manifest = manifest.model_copy(update={"is_interim": True})
        if manifest.resumable:
            self.timer.note_save(manifest.step)

        readers = readers_of_checkpoints(callbacks)
        if self._args.push_to_hub:
            readers.append("push_to_hub")
        size = bytes_of_rank(self._run.model, self.store, self._engine.zero_stage, self._args.save_only_model)
        in_background = self.saver.choose_background(size, readers, must_block)

        write = partial(self._write_files, write_own_files, [*callbacks, control])
        self._is_saving_to_memory = in_background
        self.saver.save(write, manifest, self._args.save_total_limit, best_step, in_background)
        self._is_saving_to_memory = False

    def _note_best_checkpoint(self) -> int | None:
        """Brings the path of the best checkpoint up to date in Trainer's state. Returns that checkpoint's step."""
        state = self._run.state
        best = state.best_global_step
        if best and (best == state.global_step or self.store.path(best).exists()):
            state.best_model_checkpoint = str(self.store.path(best))
        if not state.best_model_checkpoint:
            return None
        return int(state.best_model_checkpoint.rpartition("-")[2])

    def _write_files(self, write_own_files: Callable[[Path], None], callbacks: list[Any], folder: Path) -> None:
        write_own_files(folder)
        if self.store.is_writer:
            state = self._run.state
            stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
            # Making a state is how transformers turns callbacks into JSON.
            state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
            state.save_to_json(str(folder / TRAINER_STATE_NAME))

    def write_optimizer_and_scheduler(self, folder: Path) -> None:
        self._engine.save(folder)
        if self.store.is_writer:
            torch.save(self._run.scheduler.state_dict(), folder / SCHEDULER_NAME)

    def full_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """A model's unsharded weights, on the ranks that write them. It works before `start` too."""
        # A background save must not wait for the storage.
        spill_to = None if self._is_saving_to_memory else Path(self._args.output_dir)
        return self._engine.full_weights(model, self._args.should_save, spill_to)

    def record_training(self, folder: Path, step: int) -> None:
        """Notes beside a saved model what it was trained on, if it has been. It is no collective."""
        if self._args.should_save and self._model_record:
            update = {"step": step, "resumable": False, "changes": self._changes}
            self._model_record.model_copy(update=update).write(folder, MODEL_RECORD)

    def _layout(self) -> dict[str, Any]:
        """The fields of a manifest that decide what each rank's shards hold."""
        layout = self._mesh.layout
        return {
            "engine": self._engine.name,
            "tp": layout.tp,
            "cp": layout.cp,
            "dp": layout.dp,
            "replicas": layout.replicas,
            "zero_stage": self._engine.zero_stage,
            "precision": precision_of(self._args),
        }

    def _manifest(self, tokens: int = 0) -> Manifest:
        """The manifest of a checkpoint that is saved now, before its files are known."""
        run = self._run
        return Manifest(
            **self._layout(),
            shards=SHARDS_VERSION,
            shared_storage=self.store.storage.is_shared,
            step=run.state.global_step,
            max_steps=run.state.max_steps,
            resumable=not self._args.save_only_model,
            started_from=self._started_from,
            global_batch=run.global_batch,
            rows=run.rows,
            num_tokens=tokens,
            options=resuming.recorded_options(self._args, run.model, run.method, self._engine.stored_options()),
            changes=copy.deepcopy(self._changes),
            inputs={name: asdict(found.fingerprint) for name, found in self._inputs.items()},
            quantized_base=quantized_base(run.model, self._args),
            **asdict(self._engine.optimizer_summary()),
        )
