"""The Trainer methods that a script must take care in overriding. Imports no library."""

# A subclass that replaces one of these runs the steps its own way.
LOOP_METHODS = ("train", "_inner_training_loop", "_run_epoch", "_maybe_log_save_evaluate")
# One that replaces one of these may read split weights, or shard batches, as if there were no TP.
NOT_UNDER_TP = (
    "compute_loss",
    "_compute_loss",
    "training_step",
    "create_optimizer",
    "create_optimizer_and_scheduler",
    "get_train_dataloader",
    "get_batch_samples",
    "_inner_training_loop",
    "save_model",
    "_save",
)
