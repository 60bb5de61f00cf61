"""`ModelKeeper`: decides, for one Trainer, when its model is sharded and when the script has it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from mnlaunch.training import script_checks
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.process import this_rank
from mnlaunch.training.script_checks import refusal
from mnlaunch.training.script_model import calls, own_optimizer, own_steps
from mnlaunch.training.script_model.callbacks import EVENTS, LendingHandler
from mnlaunch.training.script_model.held_model import EVENTS_WITH_GRADIENTS, HeldModel, held_models
from mnlaunch.training.script_model.holding import hold, run_on_shards

if TYPE_CHECKING:
    from mnlaunch.training.trainers.mixin import ParallelTrainer


class ModelKeeper:
    """Without a script or an engine, the model has one form, and the blocks below do nothing.

    Args:
        prepare: Splits and shards `trainer.model` in place. It is called again when the script has changed the model.
    """

    def __init__(self, trainer: "ParallelTrainer", prepare: Callable[[], nn.Module]) -> None:
        self.args = trainer.args
        self._trainer = trainer
        self._prepare = prepare
        self._held: HeldModel | None = None
        self._callback: Callable[..., Any] | None = None  # the script's, while it runs
        self._stale_optimizer: Optimizer | None = None  # whose shards no longer exist
        self._has_checked_step = False

    def take_model(self) -> None:
        """A collective that prepares `trainer.model`, and leaves it in the form that the one before it had."""
        trainer = self._trainer
        engine = trainer.engine
        if not this_rank.script or not isinstance(engine, ShardingEngine):
            self._prepare()
            return
        earlier = self._held
        was_sharded = earlier is not None and earlier.views.is_sharded
        if earlier is None:
            self._lend_to_callbacks_and_accelerator()
        elif was_sharded:  # model_init has made a new one
            earlier.discard()
        elif not earlier.is_released:
            held_models.take_back(earlier.model, engine.mesh)

        script_checks.check_gradient_hooks(trainer.model, trainer.rank_context.config)
        held = self._held = hold(trainer.model, engine, self, self._prepare)
        trainer.model_wrapped = trainer.callback_handler.model = trainer.model
        own_optimizer.point_at_script(trainer.optimizer, held)
        held.views.show(was_sharded)

    def _lend_to_callbacks_and_accelerator(self) -> None:
        trainer = self._trainer
        trainer.callback_handler.__class__ = LendingHandler
        trainer.callback_handler.lend = self._lending
        trainer.accelerator.get_state_dict = partial(self._state_dict, trainer.accelerator.get_state_dict)

    def _state_dict(self, stock: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        unwrapped = self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        held = held_models.holder_of(unwrapped)
        if held is not None and held.views.is_sharded:
            return stock(model, *args, **kwargs)
        return unwrapped.state_dict()

    # The Trainer's turn

    @contextmanager
    def sharded(self, place: str) -> Iterator[None]:
        """Inside, the Trainer's models are sharded, with any changes that the script has made. All ranks must enter.

        Args:
            place: The call that needs this, for a message.
        """
        held = self._held
        if held is None or held.views.is_sharded:
            yield
            return
        if held.callback_event:
            held.check_open()
        held_models.wait_for_all(place)
        if held.callback_event:
            held.refuse_changes(self._callback)
        else:
            self._take_changes(held)

        self._show(sharded=True)
        try:
            with held_models.at_collectives(False):
                yield
        except SystemExit:
            held_models.end(has_failed=True)  # the other ranks may be in the middle of a step
            raise
        finally:
            self._show(sharded=False)

    def _take_changes(self, held: HeldModel) -> None:
        trainer = self._trainer
        handler = trainer.callback_handler
        for other in held_models.of_engine(trainer.engine):
            if other is not held and not other.views.is_sharded and other.is_changed():
                raise refusal("The script has changed this Trainer's reference or teacher.", "make a new Trainer.")
        has_dropped_optimizer = trainer.deepspeed is not None and trainer.optimizer is None
        is_stale = held.is_released or held.model is not trainer.model or has_dropped_optimizer or held.is_changed()
        events = [event for event in EVENTS if handler.scripts_method(event)]

        by_rank = trainer.mesh.gather([is_stale, events])
        handler.shared_events = frozenset(event for _, events in by_rank for event in events)
        if any(is_stale for is_stale, _ in by_rank):
            self.take_model()

    def _show(self, sharded: bool) -> None:
        """Switches the trained model, and any second ones."""
        trainer = self._trainer
        for held in held_models.of_engine(trainer.engine):
            held.views.show(sharded)
            if sharded:
                held.forget_values()
        if self._held and self._held.callback_event:
            trainer.model_wrapped = self._held.wrapper if sharded else trainer.model

    @contextmanager
    def starting_engine(self) -> Iterator[None]:
        """The block in which Trainer makes its optimizer, and accelerate wraps that and the model."""
        held = self._held
        trainer = self._trainer
        if held is None:
            yield
            return
        self._has_checked_step = False
        held_models.drop_unused(trainer.mesh)
        if trainer.optimizer is not None and trainer.optimizer is self._stale_optimizer:
            message = "The model has changed since this Trainer's last training, so its optimizer cannot go on."
            raise refusal(message, "make a new Trainer, or set trainer.optimizer to None.")
        own_optimizer.check(trainer, held)
        own_optimizer.point_at_engine(trainer, held)
        with held.recording(), own_optimizer.making_it_unsharded(trainer, held):
            yield
        if trainer.model_wrapped is not held.wrapper:
            run_on_shards(trainer.model_wrapped, held)

    @contextmanager
    def running_forward(self) -> Iterator[None]:
        """Inside, the sharded model can run forward, even before its training has started."""
        trainer = self._trainer
        may_change_modules = self._held and trainer.is_deepspeed_enabled and trainer.deepspeed is None
        with ExitStack() as stack:
            with self._held.recording() if self._held and may_change_modules else nullcontext():
                stack.enter_context(trainer.engine.evaluating(trainer))
            yield

    def checking_first_step(self) -> AbstractContextManager[None]:
        """The block of each micro-batch. A training's first stops any of the script's code that would use a shard."""
        held = self._held
        if held is None or self._has_checked_step:
            return nullcontext()
        self._has_checked_step = True
        own_optimizer.check_steps(held.engine.optimizer, held.engine)
        if not held.engine.shards_weights or not own_steps.runs_scripts_code(self._trainer):
            return nullcontext()
        own_steps.check_module_hooks(held.model)
        return own_steps.ShardWatch(held.model)

    def forget_engine(self) -> None:
        trainer = self._trainer
        if isinstance(trainer.optimizer, AcceleratedOptimizer):
            self._stale_optimizer = trainer.optimizer
        trainer.deepspeed = None
        trainer.model_wrapped = trainer.model

    # Saving

    @contextmanager
    def saving(self) -> Iterator[dict[str, Tensor] | None]:
        """The block of `save_model`, which a script may call on all ranks or on one.

        Yields:
            None if the weights are to be gathered from the sharded form, which is the cheaper way. Otherwise the
            state dict, which is empty on a rank that does not save.
        """
        held = self._held
        if held is None or (held.views.is_sharded and not _runs_to_be_saved(held)):
            yield None
            return
        with held.views.showing(sharded=False), self._saving_ordinary_form(held) as state:
            yield state
        if held.views.is_sharded:
            held.forget_values()

    @contextmanager
    def _saving_ordinary_form(self, held: HeldModel) -> Iterator[dict[str, Tensor] | None]:
        trainer = self._trainer
        holder = held_models.holder_of(trainer.model)
        is_untouched = holder is held and held.model is trainer.model and held.is_untouched
        can_use_shards = is_untouched and not _runs_to_be_saved(held)
        places = held.places_of_ranks("save_model" if can_use_shards else "save_model of the ordinary form")
        together = bool(places) and all(place.startswith("save_model") for place in places)
        if set(places) == {"save_model"}:
            with self.sharded("save_model"):
                yield None
        elif self.args.should_save:
            with calls.saving(holder, trainer.model) as state:
                yield state
        else:
            yield {}
        if together:
            held_models.wait_for_all("the end of save_model")  # any rank may now read the files

    # A callback's turn

    def _lending(self, event: str, callback: Callable[..., Any] | None) -> AbstractContextManager[None]:
        held = self._held
        if held is None or not held.views.is_sharded:  # the script has it already
            return nullcontext()
        return self._lent(held, event, callback)

    @contextmanager
    def _lent(self, held: HeldModel, event: str, callback: Callable[..., Any] | None) -> Iterator[None]:
        trainer = self._trainer
        why_closed = None
        if event in EVENTS_WITH_GRADIENTS:
            why_closed = f"in {event}, when the engine is in the middle of a step"
        elif held.engine.shards_weights and not trainer.callback_handler.is_on_all_ranks(event):
            why_closed = f"in this call of {event}, which the other ranks may not make"

        lent = held_models.of_engine(trainer.engine)
        before = (self._callback, held.callback_event, held.why_closed, trainer.model_wrapped)
        self._callback = callback
        for each in lent:
            each.callback_event, each.why_closed = event, why_closed
        self._show(sharded=False)
        try:
            with held_models.at_collectives(why_closed is None):
                yield
                if event != "on_train_end":  # no step follows that one
                    for each in lent:
                        each.refuse_changes(callback)
            if why_closed is None and held.engine.shards_weights:
                held_models.wait_for_all(f"the end of {event}")
        finally:
            for each in lent:
                each.views.show(sharded=True)
                if event != "on_train_end":
                    each.forget_values()
                each.callback_event, each.why_closed = before[1:3]
            self._callback, trainer.model_wrapped = before[0], before[3]


def _runs_to_be_saved(held: HeldModel) -> bool:
    """PEFT saves a learned prompt by calling its encoder, which needs the full weights in the model itself."""
    adapters = getattr(held.model, "peft_config", {})
    return held.engine.shards_weights and any(adapter.is_prompt_learning for adapter in adapters.values())
