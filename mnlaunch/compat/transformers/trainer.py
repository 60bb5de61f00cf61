"""The methods of Trainer that `ParallelTrainer` overrides or calls, and how a script's Trainer gets that mixin."""

from collections.abc import Callable

from transformers.trainer import Trainer

from mnlaunch.compat.targets import Target

_TRAINER = "transformers.trainer:Trainer"

# Private methods that it overrides.
Target(f"{_TRAINER}._move_model_to_device", "model device")
Target(f"{_TRAINER}._load_from_checkpoint", "resume_from_checkpoint model")
Target(f"{_TRAINER}._prepare_for_training", "max_steps train_dataloader resume_from_checkpoint")
Target(f"{_TRAINER}._prepare_for_training", uses="create_optimizer create_scheduler _created_lr_scheduler")
Target(
    f"{_TRAINER}._run_epoch",
    "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval start_time "
    "resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    uses="get_batch_samples training_step _get_grad_norm _maybe_log_save_evaluate",
)
Target(f"{_TRAINER}._get_num_items_in_batch", "batch_samples device", uses="get_tp_size")
Target(f"{_TRAINER}.get_total_train_batch_size", "args", uses="_train_batch_size")
Target(f"{_TRAINER}._get_grad_norm", "model grad_norm")
Target(
    f"{_TRAINER}._maybe_log_save_evaluate",
    "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time",
    uses="_save_checkpoint",
)
Target(f"{_TRAINER}._save_checkpoint", "model trial")
Target(f"{_TRAINER}._save_optimizer_and_scheduler", "output_dir")
Target(f"{_TRAINER}._load_optimizer_and_scheduler", "checkpoint")
Target(f"{_TRAINER}._save_rng_state", "output_dir", uses="world_size")
Target(f"{_TRAINER}._load_rng_state", "checkpoint", uses="world_size")
Target(f"{_TRAINER}._get_train_sampler", "train_dataset")
Target(f"{_TRAINER}._track_num_input_tokens", "inputs")
Target(f"{_TRAINER}._prepare_inputs", "inputs")
Target(f"{_TRAINER}._load_best_model", "")
Target(f"{_TRAINER}._push_from_checkpoint", "checkpoint_folder")

# Private methods that it only calls.
Target(f"{_TRAINER}._save", "output_dir state_dict")

# Who calls the overrides, and the public methods whose overrides would do nothing if they were renamed.
Target(f"{_TRAINER}.__init__", uses="create_accelerator_and_postprocess model_accepts_loss_kwargs")
Target(f"{_TRAINER}.__init__", uses="_move_model_to_device")
Target(f"{_TRAINER}._inner_training_loop", uses="_prepare_for_training _run_epoch")
Target(f"{_TRAINER}._finalize_training", uses="_load_best_model")
Target(f"{_TRAINER}.get_batch_samples", "epoch_iterator num_batches device", uses="_get_num_items_in_batch")
Target(f"{_TRAINER}.training_step", "model inputs num_items_in_batch", uses="compute_loss")
Target(f"{_TRAINER}.compute_loss", "model inputs return_outputs num_items_in_batch")
Target(f"{_TRAINER}.evaluation_loop", "dataloader description", uses="gather_function pad_across_processes")
Target(f"{_TRAINER}.prediction_step", uses="_get_num_items_in_batch")
Target(f"{_TRAINER}.store_flos", "", uses="current_flos total_flos")
Target(f"{_TRAINER}.save_model", "output_dir _internal_call")

Target(f"{_TRAINER}._get_num_items_in_batch", uses="_loss_shifts_labels")


def counts_first_label(trainer: Trainer) -> bool:
    """Whether Trainer divides the loss by a row's first label too, which nothing predicts. It does so for GPT-2."""
    return not trainer._loss_shifts_labels


def substitute_classes(choose: Callable[[type], type]) -> None:
    """From now on, `Kind(...)` makes an instance of `choose(Kind)`, for every subclass of Trainer."""
    Trainer.__new__ = staticmethod(lambda kind, *_, **__: object.__new__(choose(kind)))
