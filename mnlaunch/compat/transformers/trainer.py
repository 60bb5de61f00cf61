"""transformers' Trainer, with a public name for each private method that mnlaunch overrides or calls."""

from collections.abc import Callable
from typing import Any

from transformers.trainer import Trainer

from mnlaunch.compat.targets import Target

_TRAINER = "transformers.trainer:Trainer"


class Hook:
    """`hook_x = Hook(...)` sends the library's calls of `_x` to `hook_x`, which is the stock `_x` until overridden."""

    def __init__(self, parameters: str, uses: str = "", of: str = _TRAINER) -> None:
        self._parameters, self._uses, self._of = parameters, uses, of

    def __set_name__(self, owner: Any, name: str) -> None:
        private = name.removeprefix("hook")
        Target(f"{self._of}.{private}", self._parameters, self._uses)

        def redirect(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(trainer, name)(*args, **kwargs)

        def stock(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(owner, trainer), private)(*args, **kwargs)

        setattr(owner, private, redirect)
        setattr(owner, name, stock)


def alias(private: str, parameters: str) -> Any:
    """A method that mnlaunch only calls. A script's own override of it still counts."""
    Target(f"{_TRAINER}.{private}", parameters)
    return property(lambda trainer: getattr(trainer, private))


class HookedTrainer(Trainer):
    hook_prepare_for_training: Any = Hook("max_steps train_dataloader resume_from_checkpoint")
    hook_run_epoch: Any = Hook(
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval start_time "
        "resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
        uses="get_batch_samples training_step _get_grad_norm _maybe_log_save_evaluate",
    )
    hook_get_num_items_in_batch: Any = Hook("batch_samples device", uses="get_tp_size")
    hook_get_grad_norm: Any = Hook("model grad_norm")
    hook_maybe_log_save_evaluate: Any = Hook(
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time", uses="_save_checkpoint"
    )
    hook_save_checkpoint: Any = Hook("model trial")
    hook_load_from_checkpoint: Any = Hook("resume_from_checkpoint model")
    hook_move_model_to_device: Any = Hook("model device")
    hook_load_best_model: Any = Hook("")

    save_weights = alias("_save", "output_dir state_dict")
    save_optimizer_and_scheduler = alias("_save_optimizer_and_scheduler", "output_dir")
    save_rng_state = alias("_save_rng_state", "output_dir")
    push_from_checkpoint = alias("_push_from_checkpoint", "checkpoint_folder")


# Who calls the hooks, and the public methods whose overrides would do nothing if they were renamed.
Target(f"{_TRAINER}.__init__", uses="create_accelerator_and_postprocess model_accepts_loss_kwargs")
Target(f"{_TRAINER}.__init__", uses="_move_model_to_device")
Target(f"{_TRAINER}._inner_training_loop", uses="_prepare_for_training _run_epoch")
Target(f"{_TRAINER}._finalize_training", uses="_load_best_model")
Target(f"{_TRAINER}.get_batch_samples", "epoch_iterator num_batches device", uses="_get_num_items_in_batch")
Target(f"{_TRAINER}.training_step", "model inputs num_items_in_batch", uses="compute_loss")
Target(f"{_TRAINER}.compute_loss", "model inputs return_outputs num_items_in_batch")
Target(f"{_TRAINER}.save_model", "output_dir _internal_call")
Target("accelerate:Accelerator._prepare_one", uses="prepare_data_loader")
Target("accelerate:Accelerator.gather_for_metrics", uses="gather")
Target("accelerate.data_loader:DataLoaderShard.__init__", uses="_drop_last _non_blocking")


def substitute_classes(choose: Callable[[type], type]) -> None:
    """From now on, `Kind(...)` makes a `choose(Kind)`, for every kind of Trainer."""
    Trainer.__new__ = staticmethod(lambda kind, *_, **__: object.__new__(choose(kind)))
