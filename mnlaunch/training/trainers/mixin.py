"""`ParallelTrainer`: the one mixin that makes a transformers Trainer right on every layout.

It overrides some of Trainer's private methods, under their real names. `mnlaunch.compat.transformers.trainer` declares
each of them, so that a release of transformers that changes one is refused at start.
"""

import math
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, has_length

from mnlaunch.artifacts import results
from mnlaunch.compat import hub, startup
from mnlaunch.compat.transformers import mean_loss
from mnlaunch.compat.transformers.loop import LOOP_METHODS, LOSS_METHODS, STEP_METHODS, own_method
from mnlaunch.data.training_data import TrainingData
from mnlaunch.methods import MethodSpec
from mnlaunch.planning.room import Room
from mnlaunch.supervision.rank.progress import SupervisedCallback
from mnlaunch.training import inputs, length_groups, portable_save, script_checks, workers
from mnlaunch.training.balance.balancer import SKIPPED, BalancedStep, Balancer
from mnlaunch.training.balance.forward import model_inputs
from mnlaunch.training.checkpoint import earlier_results, final_model, model_card
from mnlaunch.training.checkpoint.manager import CheckpointManager, TrainingRun
from mnlaunch.training.checkpoint.ownership import leasing_output_dir
from mnlaunch.training.checkpoint.resuming import StreamPosition, place_in_stream, recorded_options
from mnlaunch.training.checkpoint.several_trainings import own_output_dir
from mnlaunch.training.checkpoint.stock_checkpoints import StockCheckpoints
from mnlaunch.training.checkpoint.timer import SaveTimer
from mnlaunch.training.context import RankContext
from mnlaunch.training.engines.base import Engine, ShardingEngine
from mnlaunch.training.loss import token_scores
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.kernels.setup import adapt_options
from mnlaunch.training.model.prepare import prepare_model
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import split_of
from mnlaunch.training.model.towers import freeze_on_text
from mnlaunch.training.monitoring import tracking
from mnlaunch.training.monitoring.expert_load import ExpertLoad
from mnlaunch.training.monitoring.guard import Guard, GuardAudit
from mnlaunch.training.monitoring.layer_debug import LayerWatch
from mnlaunch.training.monitoring.metrics import MetricsFile
from mnlaunch.training.monitoring.speed import SpeedMeter
from mnlaunch.training.process import this_rank
from mnlaunch.training.real_rows import EvaluationLoader, RealRows, scale_loss
from mnlaunch.training.room import room_of
from mnlaunch.training.sampler import LoaderPlan, exact_loader
from mnlaunch.training.script_model.held_model import held_models
from mnlaunch.training.script_model.keeper import ModelKeeper

if TYPE_CHECKING:  # a script need not import TRL
    from mnlaunch.training.trainers.trl_inputs import TRLInputs


class ParallelTrainer(Trainer):
    """Trains what one process would, on any mix of TP and ZeRO or FSDP2.

    It goes last among a trainer's bases, as in `class SFTTrainer(trl.SFTTrainer, ParallelTrainer)`. TRL's `__init__`
    has then loaded the model and added any adapter before this class's `__init__` splits and shards it.

    The methods are in the order in which a run reaches them.

    Attributes:
        method_spec: The method that a subclass implements. None for any other Trainer of a script.
        splits_head: Whether TP splits the head and the embeddings. By default it does, unless a script has its own
            loss, which may read the head's weight.
        rank_context: The config, the mesh and the engine.
        room: What the device has memory for, beyond the layout's needs. It is the same on all ranks.
        checkpoint_manager: None without DeepSpeed or FSDP2, where Trainer writes its own checkpoints.
        model_keeper: Gives a script the model in its ordinary form, outside the methods that need its shards.
        guard: Stops all ranks when a step has gone wrong.
        has_stock_steps: Whether no script has replaced a method that makes, counts or scores the batches, other than
            a loss that `WeighsOwnLoss` wraps.
        real_rows: How many rows of each micro-batch are not padding samples.
        balancer: Regroups the rows of each step.
        balanced_step: What it has made of the running step. None if the micro-batches are the loader's.
    """

    method_spec: ClassVar[MethodSpec | None] = None
    splits_head: bool | None = None
    rank_context: RankContext
    room: Room
    checkpoint_manager: CheckpointManager | None = None
    balanced_step: BalancedStep | None = None
    current_flos: float
    optimizer: Any
    lr_scheduler: Any
    gather_function: Callable[[Any], Any]
    _trl_inputs: "TRLInputs | None" = None
    _scripts_scheduler: LRScheduler | None = None
    _scripts_optimizer: Optimizer | None = None
    _supervision: SupervisedCallback | None = None
    _stock_checkpoints: StockCheckpoints  # if there is no checkpoint_manager
    _save_timer: SaveTimer
    _best_step_loaded: int | None = None
    _sent_flos: Callable[[], list[list[float]]] | None = None

    # Construction

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        startup.check()
        super().__init__(*args, **kwargs)  # which calls create_accelerator_and_postprocess
        context = self.rank_context
        mesh = context.mesh
        if this_rank.script:
            script_checks.check_trainer(self, context.config)

        if self._trl_inputs:
            self._trl_inputs.finish(self.model)
        self.prepare_towers()
        if self.splits_head is None:
            self.splits_head = not any(own_method(type(self), name) for name in LOSS_METHODS)
        self.balancer = Balancer(self)
        self.model_keeper = ModelKeeper(self, self._prepare_model)
        self.model_keeper.take_model()
        if isinstance(context.engine, ShardingEngine):
            self.checkpoint_manager = CheckpointManager(context.config, context.engine, self.args)
            self._save_timer = self.checkpoint_manager.timer
            self.accelerator.second_models = self
        else:
            self._stock_checkpoints = StockCheckpoints(self.args, mesh)
            self._save_timer = self._stock_checkpoints.timer
        self.add_callback(self._save_timer)
        if "trl" in sys.modules:  # a script need not import it
            self._adapt_trl()
        hub.never_upload(results.PRIVATE)
        model_card.spare_users_card(self)
        self._stream_position: StreamPosition | None = None
        self.has_stock_steps = not any(own_method(type(self), name) for name in STEP_METHODS)
        self.real_rows = RealRows(mesh)
        self._micro_batch = 0  # its number in the running step
        self._is_in_micro_batch = False
        self._loaded_batches: Iterator[Any] = iter(())  # those of the running step, as the loader gave them
        self._add_monitors()

    def prepare_towers(self) -> None:
        """Decides what becomes of a multimodal model's other towers, before the model is split."""
        freeze_on_text(unwrapped(self.model), self.data_collator)

    def _prepare_model(self) -> nn.Module:
        self._expert_load = ExpertLoad(self.model, self.mesh)  # it counts the experts before TP splits them
        data = self._training_data
        longest = data.longest_sequence if data else None
        image_tokens = data.most_image_tokens if data else 0
        self.room = room_of(self.rank_context, self.args, self.model, self._has_stock_loss(), longest, image_tokens)
        return self._prepare(self.model, self.room, frozen=False)

    def _prepare(self, model: nn.Module, room: Room, frozen: bool) -> nn.Module:
        balances = self.balancer.applies()
        return prepare_model(model, self.rank_context, self.args, room, frozen, bool(self.splits_head), balances)

    def _has_stock_loss(self) -> bool:
        """Whether the loss is TRL's for SFT or DPO, whose memory is known."""
        has_own_method = any(own_method(type(self), name) for name in LOSS_METHODS)
        return self.method_spec is not None and self.compute_loss_func is None and not has_own_method

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        if self.checkpoint_manager:  # `train` has called it, and not `__init__`
            self.model = model
            self.model_keeper.take_model()
        return model

    def _adapt_trl(self) -> None:
        from mnlaunch.compat.trl import checkpointing, modules, scoring

        checkpointing.keep_options_across_pauses()
        modules.prepare_second_models_by_accelerator()
        scoring.score_only_labelled_tokens()
        if self.mesh.tp.size > 1:
            scoring.score_heads_with(token_scores, applies_to=split_of)

    @torch.enable_grad()  # the kernels' check needs gradients, and the first use may be in an evaluation
    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        """Gives a reference, a teacher or a reward model the layout of the trained one. Returns the module to call."""
        room = self.room if self._has_stock_loss() else Room()  # only DPO's reference has been counted
        return self._prepare(model, room, frozen=True)

    def create_context(self, args: TrainingArguments) -> RankContext:
        """Builds `rank_context`, unless a subclass has already needed it to load the model."""
        if not hasattr(self, "rank_context"):
            held_models.wait_for_all("a new Trainer")
            self.rank_context = RankContext.create(args)
        return self.rank_context

    def create_accelerator_and_postprocess(self) -> None:
        context = self.create_context(self.args)
        adapt_options(self.args, context.mesh, context.config)
        super().create_accelerator_and_postprocess()
        context.engine.adapt_accelerator(self.accelerator, self.plan_loader)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        is_trained = model is getattr(self, "model", model)  # a subclass may move its teacher this way
        if not is_trained or not isinstance(self.engine, ShardingEngine):  # which moves only this rank's part
            super()._move_model_to_device(model, device)

    def _add_monitors(self) -> None:
        mesh = self.mesh
        self._layer_watch: LayerWatch | None = None
        self.guard = Guard(self.engine, self.args)
        # At tp 1 a script may run the steps its own way, and so go without the guard.
        has_own_loop = any(own_method(type(self), name) for name in LOOP_METHODS)
        self.add_callback(GuardAudit(self.guard, required=mesh.tp.size > 1 or not has_own_loop))

        config = getattr(self.model, "config", None)
        self._speed_meter = SpeedMeter(mesh, config, is_peft_model(self.model), self.count_tokens)
        self.add_callback(self._speed_meter)

        if this_rank.heartbeat:
            self._supervision = SupervisedCallback(this_rank.heartbeat)
            self._call_supervision_last()

    def add_callback(self, callback: type[TrainerCallback] | TrainerCallback) -> None:
        super().add_callback(callback)
        self._call_supervision_last()

    def _call_supervision_last(self) -> None:
        if self._supervision:
            self._supervision.move_to_end(self.callback_handler)

    @property
    def mesh(self) -> Mesh:
        return self.rank_context.mesh

    @property
    def engine(self) -> Engine:
        return self.rank_context.engine

    @property
    def has_batch_loss(self) -> bool:
        """Whether a stock loss depends on which rows share a micro-batch."""
        return False

    @property
    def _training_data(self) -> TrainingData | None:
        """The rows that mnlaunch has prepared. None if TRL or a script has prepared them."""
        return self._trl_inputs.data if self._trl_inputs else None

    @property
    def has_chats(self) -> bool:
        """Whether mnlaunch has prepared its rows, and rendered some with the chat template."""
        data = self._training_data
        return data is not None and data.has_chats

    @property
    def has_images(self) -> bool:
        """Whether mnlaunch has prepared its rows, and found images in them."""
        data = self._training_data
        return data is not None and data.image_inputs is not None

    @property
    def adds_to_checkpoints(self) -> bool:
        """Whether a subclass may write into a checkpoint's folder once it is saved, so that the save must block."""
        return own_method(type(self), "_save_checkpoint") is not None

    def get_tp_size(self) -> int:
        """Trainer divides its counts of processes by this. Under our TP and CP they count workers already."""
        return 1 if self.mesh.worker_size > 1 else super().get_tp_size()

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        if self.mesh.worker_size == 1:
            return super().get_total_train_batch_size(args)
        return self._train_batch_size * args.gradient_accumulation_steps * self.mesh.batch.size

    def count_tokens(self) -> int:
        """The tokens that all ranks have trained on. TRL's trainers keep one of these two counts."""
        return int(getattr(self, "_total_train_tokens", 0) or self.state.num_input_tokens_seen)

    # The start of training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Trainer's `train`, from the checkpoint that `CheckpointManager.choose` picks."""
        manager = self.checkpoint_manager
        self._best_step_loaded = None
        if manager is None:
            with leasing_output_dir(self.args, self.mesh):
                self._stock_checkpoints.start(self.model, self.method_spec, self._compare_inputs())
                earlier_results.move_aside_without_engine(self.args, self.model, resume_from_checkpoint)
                return super().train(resume_from_checkpoint, *args, **kwargs)

        with (
            self.model_keeper.sharded("train"),  # before any collective: another rank may still need this one's shards
            leasing_output_dir(self.args, self.mesh),
            own_output_dir(self.args, self.rank_context, continues=resume_from_checkpoint is True),
        ):
            self.accelerator.keeps_engine = self.deepspeed is not None and self.model_init is None
            manager.follow_output_dir()
            checkpoint = manager.choose(resume_from_checkpoint, self._compare_inputs())
            store = manager.store
            self.remove_callback(MetricsFile)
            self.add_callback(MetricsFile(store.folder / results.METRICS if store.is_writer else None))
            output = super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)
            manager.saver.finish()
        return output

    def _compare_inputs(self) -> inputs.Inputs:
        options = recorded_options(self.args, self.model, self.method_spec)
        model_config = getattr(self.model, "config", None)
        return inputs.of_run(model_config, self.processing_class, self.train_dataset, options, self.mesh)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.checkpoint_manager is None:  # an engine loads its own shards, once it has started
            super()._load_from_checkpoint(*args, **kwargs)

    def plan_loader(self, for_training: bool) -> LoaderPlan:
        """How the Accelerator is to deal one loader's batches to the ranks."""
        args = self.args
        return LoaderPlan(
            seed=args.seed,
            data_seed=args.seed if args.data_seed is None else args.data_seed,
            micro_batches=args.gradient_accumulation_steps if for_training else None,
            masks_padding=self.model_accepts_loss_kwargs,
            on_host=self.balancer.applies(),
        )

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        return length_groups.for_all_ranks(sampler, self) if self.checkpoint_manager else sampler

    def loader_for_the_loop(self, loader: DataLoader) -> DataLoader:
        """The exact twin of a training loader, unless a script's own steps may need batches of one size."""
        # A router's auxiliary loss is over all rows of a batch, with labels or without, so it cannot be masked.
        has_router_loss = self.method_spec is not None and self.aux_loss_enabled
        if self.has_stock_steps or has_router_loss:
            exact = exact_loader(loader)
            if exact is not None:
                return exact
        return loader

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader, resume_from_checkpoint: str | None, **kwargs: Any
    ) -> tuple[nn.Module, DataLoader]:
        """Here Trainer makes the optimizer and the scheduler, and accelerate wraps them and the model."""
        manager = self.checkpoint_manager
        stock_resume = resume_from_checkpoint if manager is None else None
        is_second_training = isinstance(self.optimizer, AcceleratedOptimizer)  # they are then the first one's
        self._scripts_optimizer = None if is_second_training else self.optimizer
        self._scripts_scheduler = None if is_second_training or self._created_lr_scheduler else self.lr_scheduler
        with self.model_keeper.starting_engine():
            if manager and self.accelerator.keeps_engine:
                model, loader = self._prepare_to_train_again(max_steps, train_dataloader)
            else:
                model, loader = super()._prepare_for_training(max_steps, train_dataloader, stock_resume, **kwargs)
        if manager:
            checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
            self._start_engine_and_resume(manager, checkpoint, is_stream=not has_length(train_dataloader))

        tracking.continue_runs(self)
        self.balancer.start()
        self.guard.start(self.model, self.state.global_step)
        if self.rank_context.config.debug_layers:
            self._layer_watch = LayerWatch(self.model, self.mesh)
        self._call_supervision_last()  # a resume may have restored other callbacks
        return model, self.loader_for_the_loop(loader)

    def _prepare_to_train_again(self, max_steps: int, loader: DataLoader) -> tuple[nn.Module, DataLoader]:
        """As in one process, the optimizer goes on and the schedule starts again. DeepSpeed would drop both."""
        assert isinstance(self.engine, ShardingEngine)
        if self.deepspeed.lr_scheduler is not None:
            message = "A second train() cannot restart the schedule that DeepSpeed has made from its config."
            raise script_checks.refusal(message, "make a new Trainer.")
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        self.callback_handler.lr_scheduler = self.create_scheduler(max_steps, self.engine.optimizer)
        self.callback_handler.train_dataloader = loader
        return self.model_wrapped, loader

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """Under DeepSpeed, Trainer has just dropped any optimizer that the script gave it. This puts it back."""
        if self.optimizer is None:
            self.optimizer = self._scripts_optimizer
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> LRScheduler:
        """The same for a script's schedule."""
        if self.lr_scheduler is None:
            self.lr_scheduler = self._scripts_scheduler
        return super().create_scheduler(*args, **kwargs)

    def _start_engine_and_resume(self, manager: CheckpointManager, checkpoint: Path | None, is_stream: bool) -> None:
        run = TrainingRun(
            method=self.method_spec,
            model=self.model,
            wrapped_model=self.model_wrapped,
            optimizer=self.optimizer,
            scheduler=self.lr_scheduler,
            state=self.state,
            rows=len(self.train_dataset) if has_length(self.train_dataset) else None,
            global_batch=self.get_total_train_batch_size(self.args),
        )
        manager.start(run, checkpoint)
        self.prepare_second_models(checkpoint)
        self._stream_position = None
        if checkpoint:
            manifest = manager.resume(checkpoint)
            self._load_optimizer_and_scheduler(str(checkpoint))  # a subclass may load state of its own there
            if hasattr(self, "_total_train_tokens"):
                self._total_train_tokens = manifest.num_tokens
            if is_stream and not self.args.ignore_data_skip:
                self._stream_position = place_in_stream(checkpoint)
        manager.move_earlier_results_aside(resumed=checkpoint is not None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.checkpoint_manager is None:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with workers.counting_ranks():
            super()._load_rng_state(checkpoint)

    def prepare_second_models(self, checkpoint: Path | None) -> None:
        """For a subclass with a reference. The engine has started, and the model still has its first weights."""

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Stock would train one step more from the checkpoint at which a run has ended, or has stopped early.
        if self.state.global_step >= self.state.max_steps or self.control.should_training_stop:
            self.control.should_training_stop = True
            return
        if position := self._stream_position:  # stock would skip all steps so far in the stream's first epoch
            if kwargs["epoch"] < position.epoch:
                return
            kwargs["epochs_trained"] = position.epoch
            kwargs["steps_trained_in_current_epoch"] = position.steps * self.args.gradient_accumulation_steps
        # That filter waits for the device twice in each micro-batch, and the guard lets no such loss pass anyway.
        filters = self.args.logging_nan_inf_filter
        self.args.logging_nan_inf_filter = filters and self.args.fp16
        try:
            super()._run_epoch(*args, **kwargs)
        finally:
            self.args.logging_nan_inf_filter = filters

    # One step

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        """Fetches the step's micro-batches, and balances them, and counts the labels of all ranks."""
        batches = list(islice(self.real_rows.noting_step(epoch_iterator), num_batches))
        self.guard.check_batches(batches, self.state.global_step + 1, on_host=self.balancer.is_on)
        self._micro_batch = 0
        self._loaded_batches = iter(batches)
        step = self.balanced_step = self.balancer.step(batches, self.real_rows.of_step)
        if step is None:
            batches, label_count = super().get_batch_samples(iter(batches), num_batches, device)
        else:
            label_count = torch.full((), float(step.labels), device=device) if "labels" in batches[0] else None
            batches = step.batches
            self.real_rows.note_regrouped(step.real_rows)
        weights = self.mean_loss_weights(batches) if label_count is None else None
        if weights:
            self.real_rows.weigh_means(weights, total=step.rows if step and not self.has_batch_loss else None)
        return batches, label_count

    def mean_loss_weights(self, batches: list[Any]) -> list[int] | None:
        """How much each of this rank's micro-batches counts, where its loss is a mean. None if all count alike."""
        counts = [count for count in self.real_rows.of_step if count is not None]
        return counts or None

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | None:
        """The number of labels that a summed loss is divided by, before it is multiplied by the number of DP ranks."""
        if self.real_rows.is_evaluating:
            # As in one process, each batch's loss is its own mean.
            count = self._count_own_labels(batch_samples)
            return None if count is None else count * self._ranks_sharing_the_count()
        return super()._get_num_items_in_batch(self.real_rows.without_padding_labels(batch_samples), device)

    def _count_own_labels(self, batches: list[Any]) -> Tensor | None:
        with self.accelerator.gathering("local"):
            return super()._get_num_items_in_batch(batches, self.args.device)

    def _ranks_sharing_the_count(self) -> int:
        return self.accelerator.num_processes if self.args.average_tokens_across_devices else 1

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if inputs is SKIPPED:
            self._micro_batch += 1
            return torch.zeros((), device=self.args.device)
        return self.run_micro_batch(super().training_step, model, inputs, *args, **kwargs)

    def run_micro_batch(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Calls `step`, which is a `training_step`, for the forward and backward pass of one micro-batch."""
        if self._is_in_micro_batch:  # a subclass's step has called Trainer's
            return step(model, inputs, *args, **kwargs)
        if isinstance(self.engine, ShardingEngine):
            # Dropout is then alike in a TP group, unlike between TP groups, and the same after a resume.
            tp_group = self.mesh.rank // self.mesh.tp.size
            place = (self.args.seed, self.state.global_step, self._micro_batch, tp_group)
            torch.manual_seed(zlib.crc32(repr(place).encode()))
        with (
            self.real_rows.training_on(self._micro_batch),
            self._expert_load.counting(model_inputs(inputs), self.real_rows.is_padding),
            self.model_keeper.checking_first_step(),
        ):
            self._is_in_micro_batch = True
            try:
                loss = step(model, inputs, *args, **kwargs)
            finally:
                self._is_in_micro_batch = False
        self._micro_batch += 1
        this_rank.has_stepped = this_rank.script is not None
        self.guard.add_loss(loss)
        if self._layer_watch:
            self._layer_watch.check(self.state.global_step + 1)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        """Trainer's loss, corrected for padding samples and for models that return a mean. TRL's never come here."""
        is_models_own = self.label_smoother is None and self.compute_loss_func is None
        if num_items_in_batch is None or not is_models_own or not mean_loss.may_ignore_count(unwrapped(self.model)):
            return self.real_rows.weighted(super().compute_loss(model, inputs, return_outputs, num_items_in_batch))

        # The batch's mean becomes its share of the mean over all labels of the step.
        own_labels = self._count_own_labels([inputs])
        assert own_labels is not None, "they were counted for the step"
        result = super().compute_loss(model, inputs, return_outputs, None)
        share = own_labels / num_items_in_batch * self._ranks_sharing_the_count()
        return self.real_rows.weighted(scale_loss(result, share))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.balanced_step:  # the loader's batches have the same tokens, and a mask that tells them from padding
            inputs = next(self._loaded_batches)
        super()._track_num_input_tokens(self.real_rows.without_padding_tokens(inputs))

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Tensor | float | None:
        if self.accelerator.optimizer_step_was_skipped:  # DeepSpeed still holds the norm of an earlier step, or none
            return math.inf
        return super()._get_grad_norm(*args, **kwargs)

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: float | None, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each optimizer step, and once more at the end of an epoch."""
        self.guard.after_step(self.state.global_step, grad_norm, self.control)
        saver = self.checkpoint_manager.saver if self.checkpoint_manager else None
        if saver:
            saver.after_step()
        if self.control.should_log:
            self.send_sums_for_log()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        if self._sent_flos:  # the step had been logged already
            self.store_flos()
        if self._owes_a_save():  # under save_strategy "best", an evaluation has called it off
            self.control.should_save = True
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        if saver:
            if self.control.should_training_stop:
                saver.finish()
            saver.before_step()

    def send_sums_for_log(self) -> None:
        """Starts the exchanges that a log needs. They are done by the time that Trainer has waited for the loss."""
        self._sent_flos = self.mesh.start_exchange([self.current_flos])
        self.current_flos = 0

    def store_flos(self) -> None:
        if self._sent_flos is None:
            super().store_flos()
            return
        self.state.total_flos += sum(flos for (flos,) in self._sent_flos())
        self._sent_flos = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._expert_load.report())
            logs.update(self._speed_meter.report(self.args, self.state))
        super().log(logs, *args, **kwargs)

    # Evaluation

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Trainer's loop for `evaluate` and `predict`, on the batches of one process and without padding samples."""
        with self.model_keeper.sharded("an evaluation"), self.model_keeper.running_forward():
            return self._evaluate_batches(dataloader, *args, **kwargs)

    def _evaluate_batches(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        exact = exact_loader(dataloader) if self.has_stock_steps else None
        if exact is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)

        # One process knows that a stream's last batch is short only if accelerate dispatches its batches.
        knows_last_batch = has_length(exact.dataset) or self.accelerator.dispatch_batches is not False
        trims = knows_last_batch and self.gather_function != self.accelerator.gather
        self.balancer.start()
        batch_size = self.args.eval_batch_size
        loader = EvaluationLoader(exact, batch_size, self.real_rows, self.mesh, trims, self.balancer.evaluation)
        self.gather_function = loader.gather  # the loop sets it back
        with self.accelerator.gathering("unpadded"):
            output = super().evaluation_loop(loader, *args, **kwargs)
        self.callback_handler.eval_dataloader = dataloader  # which gives ordinary batches
        return output

    # Saving

    def _owes_a_save(self) -> bool:
        """Whether supervision or the clock asks for a checkpoint of this step that a run can resume from."""
        return self._is_save_awaited() or self._save_timer.is_due

    def _is_save_awaited(self) -> bool:
        """Whether a signal, `mnlaunch stop` or `mnlaunch save` waits for this step's checkpoint."""
        return self._supervision is not None and self._supervision.must_save

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        manager = self.checkpoint_manager
        if manager is None:
            self._stock_checkpoints.save(partial(super()._save_checkpoint, *args, **kwargs), self.state)
            return
        self.store_flos()
        is_last = self.control.should_training_stop or not self.is_in_train
        callbacks = self.callback_handler.callbacks
        must_block = is_last or self._is_save_awaited() or self.adds_to_checkpoints
        tokens = self.count_tokens()
        needs_state = self._owes_a_save()
        checkpoint = manager.save(self._write_own_files, callbacks, self.control, tokens, must_block, needs_state)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != "end":  # or else Trainer does nothing
            with final_model.copying_model(Path(checkpoint_folder), Path(self.args.output_dir)):
                super()._push_from_checkpoint(checkpoint_folder)

    def _write_own_files(self, folder: Path) -> None:
        """This rank's files of a checkpoint. They go through Trainer's methods, which a script may have extended."""
        self.save_model(str(folder), _internal_call=True)
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(str(folder))
            self._save_rng_state(str(folder))

    def _save_rng_state(self, output_dir: str) -> None:
        with workers.counting_ranks():
            super()._save_rng_state(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.checkpoint_manager is None:
            super()._save_optimizer_and_scheduler(output_dir)
        else:
            self.checkpoint_manager.write_optimizer_and_scheduler(Path(output_dir))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the full model, or its adapter. The ranks gather the weights together."""
        folder = Path(output_dir or self.args.output_dir)
        with self.model_keeper.saving() as weights:
            if _internal_call and output_dir:  # a checkpoint's
                self._write_model(folder, weights)
                if self.checkpoint_manager is None:  # it has no manifest
                    self._record_training(folder)
                return
            with final_model.all_or_nothing(folder, self.args) as staging:
                self._write_model(staging, weights)
                self._record_training(staging)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _record_training(self, folder: Path) -> None:
        step = self._best_step_loaded or self.state.global_step
        if self.checkpoint_manager:
            self.checkpoint_manager.record_training(folder, step)
        else:
            self._stock_checkpoints.record_training(folder, step, self.state.max_steps)

    def _write_model(self, folder: Path, weights: dict[str, Tensor] | None) -> None:
        """Without `weights`, it is a collective that gathers them."""
        if self.checkpoint_manager is None:
            super().save_model(str(folder), _internal_call=True)
        elif weights is None:
            self._save(str(folder), state_dict=self.checkpoint_manager.full_weights(self.model))
        else:
            self._save(str(folder), state_dict=weights)
        if self.args.should_save:
            portable_save.complete(folder, self.model)
            results.follow_umask(folder)

    def _load_best_model(self) -> None:
        self._best_step_loaded = self.state.best_global_step
        if self.checkpoint_manager is None:
            super()._load_best_model()
        else:
            self.checkpoint_manager.load_best()
