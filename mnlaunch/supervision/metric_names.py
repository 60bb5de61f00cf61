"""Which of a trainer's metrics matter most, and what they are called where there is little room."""

import re
from collections.abc import Callable, Iterable
from datetime import timedelta

# What TRL's trainers say of a method's progress, the most telling first, with a short name for each.
METHOD_METRICS = {
    "rewards/margins": "margin",
    "reward": "reward",
    "objective/rlhf_reward": "reward",
    "margin": "margin",
    "rewards/accuracies": "accuracy",
    "accuracy": "accuracy",
    "reward_std": "reward_std",
    "kl": "kl",
    "objective/kl": "kl",
    "completions/mean_length": "length",
    "mean_token_accuracy": "token_acc",
}
SPEED: dict[str, Callable[[float], str]] = {
    "step_time": "{:.3g} s/step".format,
    "tokens_per_second": "{:,.0f} tokens/s".format,
    "mfu": "MFU {:.0%}".format,
    "peak_memory_gib": "peak {:.1f} GiB".format,
    "seconds_left": lambda seconds: f"{timedelta(seconds=round(seconds))} left",
}
# Counts, timings, and the details that TRL logs beside its main metrics.
_DETAIL = re.compile(
    r"(^|_)(step|epoch|runtime|flos|entropy|num_tokens|num_input_tokens_seen|per_second|model_preparation_time)$"
    r"|/|frac_reward_zero_std|^initial_|_time$"
)


def is_loss(name: str) -> bool:
    """Whether it is the loss of training or of an evaluation. With several sets, those are eval_NAME_loss."""
    return name in ("loss", "train_loss") or (name.startswith("eval_") and name.endswith("_loss"))


def method_metrics(names: Iterable[str]) -> list[str]:
    """Those of the names that are a method's own, the most telling first, each before its evaluation's."""
    present = set(names)
    return [name for base in METHOD_METRICS for name in (base, f"eval_{base}") if name in present]


def custom_metrics(names: Iterable[str]) -> list[str]:
    """Those of the names that nothing here knows, such as the results of a script's `compute_metrics`."""
    known = {*METHOD_METRICS, *SPEED, "learning_rate", "grad_norm"}
    custom = [name for name in names if name.removeprefix("eval_") not in known and not is_loss(name)]
    return [name for name in custom if not _DETAIL.search(name)]
