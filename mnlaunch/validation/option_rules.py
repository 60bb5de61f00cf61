"""The trainer's options that are refused, and those that do nothing without another.

The rules read a mapping of the options that are set. So the same rules judge a job's `train` section before the queue,
and a plain launch's flags and a script's own arguments in the ranks.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mnlaunch.findings import Finding, Severity, listed
from mnlaunch.job.option_types import as_bool, as_list

Options = Mapping[str, Any]
Condition = Callable[[Options], bool]


def _is_set(value: Any) -> bool:
    """Whether a value asks for anything. A script's options may still be text."""
    return bool(value) and as_bool(value) is not False


def _always(_options: Options) -> bool:
    return True


def _on(*names: str) -> Condition:
    return lambda options: any(_is_set(options.get(name)) for name in names)


def _off(name: str) -> Condition:
    """For a switch that is on by default."""
    return lambda options: as_bool(options.get(name)) is False


def _matches(name: str, pattern: str, default: str = "") -> Condition:
    """Whether the option, or one item of its list, matches the pattern."""

    def holds(options: Options) -> bool:
        value = options.get(name)
        items = as_list(default if value is None else value)
        return any(re.fullmatch(pattern, str(item)) for item in items)

    return holds


def _not(condition: Condition) -> Condition:
    return lambda options: not condition(options)


def _all(*conditions: Condition) -> Condition:
    return lambda options: all(condition(options) for condition in conditions)


def _any(*conditions: Condition) -> Condition:
    return lambda options: any(condition(options) for condition in conditions)


def _inside(name: str, condition: Condition) -> Condition:
    """A condition on the keys of an option that is a mapping, or one in JSON."""

    def holds(options: Options) -> bool:
        value = options.get(name) or {}
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except ValueError:  # such as the path of a file, which the ranks read
                return False
        return isinstance(value, dict) and condition(value)

    return holds


@dataclass(frozen=True)
class Refusal:
    """A value with which the ranks would not give the result of one process."""

    option: str
    applies: Condition
    message: str
    fix: str


REFUSALS = (
    Refusal(
        "accelerator_config",
        _inside("accelerator_config", _on("split_batches")),
        "accelerator_config's split_batches would divide each micro-batch among the ranks, and so shrink the global "
        "batch.",
        "remove it. batch.global sets the rows of a step on any number of ranks.",
    ),
    Refusal(
        "accelerator_config",
        _inside("accelerator_config", _inside("gradient_accumulation_kwargs", _on("num_steps"))),
        "accelerator_config's num_steps would replace the accumulation that follows from the global batch.",
        "remove it, and set batch.global.",
    ),
    Refusal(
        "accelerator_config",
        _inside("accelerator_config", _off("use_seedable_sampler")),
        "Without accelerator_config's use_seedable_sampler, a resumed run would not repeat the order of the rows.",
        "remove it. data_seed chooses the order.",
    ),
    Refusal(
        "auto_find_batch_size",
        _on("auto_find_batch_size"),
        "auto_find_batch_size would shrink the batch of a rank that runs out of memory, while the others wait for it.",
        "remove it. `mnlaunch plan` finds a micro-batch that fits.",
    ),
    Refusal(
        "average_tokens_across_devices",
        _off("average_tokens_across_devices"),
        "Without average_tokens_across_devices, a token's weight in the loss would depend on the rank that has it.",
        "remove it.",
    ),
    Refusal(
        "batch_eval_metrics",
        _all(_on("batch_eval_metrics"), _matches("include_for_metrics", "inputs")),
        "With batch_eval_metrics, compute_metrics would get all ranks' predictions, but only one rank's inputs.",
        "remove it, or take `inputs` out of include_for_metrics.",
    ),
    Refusal(
        "bf16_full_eval",
        _all(_on("bf16_full_eval"), _not(_on("bf16"))),
        "bf16_full_eval would cast the weights, which the engine keeps in the precision of the training.",
        "remove it, or train in bf16.",
    ),
    Refusal(
        "fp16_full_eval",
        _all(_on("fp16_full_eval"), _not(_on("fp16"))),
        "fp16_full_eval would cast the weights, which the engine keeps in the precision of the training.",
        "remove it, or train in fp16.",
    ),
    Refusal(
        "dataloader_in_order",
        _all(_off("dataloader_in_order"), _on("dataloader_num_workers")),
        "Without dataloader_in_order, the workers' speed decides which rows a step has, and it differs between ranks.",
        "remove it.",
    ),
    Refusal(
        "enable_jit_checkpoint",
        _on("enable_jit_checkpoint"),
        "With enable_jit_checkpoint, a rank that gets SIGTERM would save alone, and wait for the others.",
        "remove it. On SIGTERM, `mnlaunch run` has all ranks save together.",
    ),
    Refusal(
        "parallelism_config",
        _on("parallelism_config"),
        "parallelism_config would split the model a second way.",
        "remove it, and set parallel.tp.",
    ),
    Refusal(
        "save_only_model",
        _all(_on("save_only_model"), _on("load_best_model_at_end")),
        "load_best_model_at_end reads the engine's shards from a checkpoint, and save_only_model leaves those out.",
        "remove one of the two. `mnlaunch export` turns any checkpoint into a model.",
    ),
)


@dataclass(frozen=True)
class Need:
    """Options that do nothing, or fail once the job has its nodes, unless another is set.

    Attributes:
        needs: What they lack, to follow "without" in a message.
        chosen_by: An option that shows, if it is set to anything, that the user has chosen otherwise, as with
            `eval_strategy: no`. The finding is then a warning.
        only_for: The options' values that have the need. By default, all.
    """

    options: tuple[str, ...]
    is_met: Condition
    needs: str
    fix: str
    chosen_by: str | None = None
    only_for: Condition = _always
    severity: Severity = "error"


_EVALUATES = _matches("eval_strategy", "steps|epoch")
_EVER_EVALUATES = _any(_EVALUATES, _on("eval_on_start"))
_BY_LENGTH = _matches("train_sampling_strategy", "group_by_length|batch_rebalance")
_SET_EVAL_STRATEGY = "set eval_strategy to steps or epoch"
_ADAPTIVE_SCHEDULES = "reduce_lr_on_plateau|greedy"

# Of TRL's ModelConfig.
MODEL_NEEDS = (
    Need(
        (
            *("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_target_parameters"),
            *("lora_modules_to_save", "lora_task_type", "use_rslora", "use_dora"),
        ),
        _on("use_peft"),
        "use_peft, so no new adapter would be made",
        "set use_peft to true",
    ),
    Need(
        ("bnb_4bit_quant_type", "bnb_4bit_quant_storage", "use_bnb_nested_quant"),
        _on("load_in_4bit"),
        "load_in_4bit",
        "set load_in_4bit to true",
    ),
)

# Of transformers' TrainingArguments.
TRAINER_NEEDS = (
    Need(
        ("warmup_steps",),
        _not(_matches("lr_scheduler_type", f"constant|{_ADAPTIVE_SCHEDULES}")),
        "a schedule that warms up",
        "set lr_scheduler_type to another, such as constant_with_warmup",
    ),
    Need(
        ("lr_scheduler_kwargs",),
        _not(_matches("lr_scheduler_type", "linear|constant|constant_with_warmup", "linear")),
        "a schedule that takes arguments",
        "set lr_scheduler_type to one, such as cosine_with_min_lr",
    ),
    Need(
        ("lr_scheduler_type",),
        _on("lr_scheduler_kwargs"),
        "lr_scheduler_kwargs",
        "give min_lr there, or for warmup_stable_decay num_decay_steps",
        only_for=_matches("lr_scheduler_type", "cosine_.*min_lr|warmup_stable_decay"),
    ),
    Need(
        ("lr_scheduler_type",),
        _EVALUATES,
        "evaluations to follow",
        _SET_EVAL_STRATEGY,
        only_for=_matches("lr_scheduler_type", _ADAPTIVE_SCHEDULES),
    ),
    Need(
        ("optim_args",),
        _not(_matches("optim", "adamw_torch(_fused|_xla|_npu_fused)?|adafactor", "adamw_torch")),
        "an optimizer that reads it, which torch's AdamW does not",
        "use adam_beta1, adam_beta2 and adam_epsilon",
    ),
    Need(
        ("optim_target_modules",),
        _matches("optim", "(galore|apollo).*"),
        "GaLore or APOLLO",
        "set optim to one of those",
    ),
    Need(
        ("adam_beta1", "adam_beta2", "adam_epsilon"),
        _not(_matches("optim", "sgd|adagrad|rmsprop.*|adafactor")),
        "an optimizer of Adam's kind",
        "give this optimizer's settings in optim_args",
        chosen_by="optim",
    ),
    Need(
        ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"),
        _not(_any(_off("activation_checkpointing"), _off("gradient_checkpointing"))),
        "activation_checkpointing",
        "set activation_checkpointing to true",
        severity="warning",
    ),
    Need(("liger_kernel_config",), _on("use_liger_kernel"), "use_liger_kernel", "set use_liger_kernel to true"),
    Need(
        ("length_column_name",),
        _BY_LENGTH,
        "rows that are grouped by length",
        "set train_sampling_strategy to group_by_length",
    ),
    Need(
        ("train_sampling_strategy",),
        _not(_on("dataset_streaming")),
        "all rows beforehand, and they are streamed",
        "remove dataset_streaming",
        only_for=_BY_LENGTH,
    ),
    Need(
        ("dataloader_prefetch_factor", "dataloader_persistent_workers", "dataloader_multiprocessing_context"),
        _on("dataloader_num_workers"),
        "dataloader_num_workers",
        "set dataloader_num_workers to 1 or more",
    ),
    Need(
        ("eval_steps",),
        _matches("eval_strategy", "steps"),
        "`eval_strategy: steps`",
        "set eval_strategy to steps",
        chosen_by="eval_strategy",
    ),
    Need(("load_best_model_at_end",), _EVALUATES, "evaluations", _SET_EVAL_STRATEGY),
    Need(
        ("load_best_model_at_end",),
        _any(
            _matches("save_strategy", "best"),
            lambda options: options.get("save_strategy", "steps") == options.get("eval_strategy"),
        ),
        "an evaluation at each checkpoint",
        "give save_strategy the value of eval_strategy",
        only_for=_EVALUATES,
    ),
    Need(
        ("save_strategy",),
        _all(_EVALUATES, _on("metric_for_best_model", "load_best_model_at_end")),
        "evaluations and metric_for_best_model",
        f"{_SET_EVAL_STRATEGY} and metric_for_best_model to loss",
        only_for=_matches("save_strategy", "best"),
    ),
    Need(
        ("greater_is_better",),
        _any(
            _on("metric_for_best_model", "load_best_model_at_end"), _matches("lr_scheduler_type", _ADAPTIVE_SCHEDULES)
        ),
        "metric_for_best_model",
        "set metric_for_best_model",
    ),
    Need(
        ("save_steps",),
        _matches("save_strategy", "steps", "steps"),
        "`save_strategy: steps`",
        "set save_strategy to steps",
        chosen_by="save_strategy",
    ),
    Need(
        ("logging_steps",),
        _any(_matches("logging_strategy", "steps", "steps"), _matches("eval_strategy", "steps")),
        "`logging_strategy: steps`",
        "set logging_strategy to steps",
        chosen_by="logging_strategy",
    ),
)

# A script meets these when it calls `evaluate`, `predict` or `push_to_hub` itself, or adds a tracker.
_BUILT_IN_NEEDS = (
    Need(
        ("do_eval", "eval_delay", "metric_for_best_model"),
        _EVER_EVALUATES,
        "evaluations",
        _SET_EVAL_STRATEGY,
        chosen_by="eval_strategy",
    ),
    Need(
        ("per_device_eval_batch_size", "eval_accumulation_steps", "eval_packing"),
        _EVER_EVALUATES,
        "evaluations",
        _SET_EVAL_STRATEGY,
        severity="warning",
    ),
    Need(
        ("hub_model_id", "hub_private_repo", "hub_strategy", "hub_always_push", "hub_revision"),
        _on("push_to_hub"),
        "push_to_hub",
        "set push_to_hub to true",
        chosen_by="push_to_hub",
    ),
    Need(
        ("do_predict", "include_for_metrics", "batch_eval_metrics"),
        _not(_always),
        "a script that predicts or has compute_metrics",
        "set `script` to such a script",
    ),
    Need(
        ("project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
        _matches("report_to", "trackio|all"),
        "Trackio",
        "add trackio to report_to",
        chosen_by="report_to",
    ),
    Need(("sample_prompts",), _EVER_EVALUATES, "evaluations", _SET_EVAL_STRATEGY),
    Need(("sample_max_new_tokens",), _on("sample_prompts"), "sample_prompts", "set sample_prompts"),
    Need(("early_stopping_patience",), _EVALUATES, "evaluations", _SET_EVAL_STRATEGY),
    Need(("early_stopping_threshold",), _on("early_stopping_patience"), "early_stopping_patience", "set that"),
    Need(("dataset_overlong",), _on("max_length"), "max_length", "set max_length"),
)

# Of each method's own config.
METHOD_NEEDS = {
    "sft": (
        Need(("packing_strategy",), _on("packing", "eval_packing"), "packing", "set packing to true"),
        Need(
            ("label_smoothing_factor",),
            _not(_matches("loss_type", "dft")),
            "the nll loss",
            "remove loss_type",
        ),
    ),
    "dpo": (
        Need(("discopop_tau",), _matches("loss_type", "discopop"), "the discopop loss", "add discopop to loss_type"),
        Need(
            ("f_alpha_divergence_coef",),
            _matches("f_divergence_type", "alpha_divergence"),
            "the alpha divergence",
            "set f_divergence_type to alpha_divergence",
        ),
        Need(
            ("label_smoothing",),
            _matches("loss_type", "robust|udpo|exo_pair|aot|aot_unpaired"),
            "a loss that reads it: robust, udpo, exo_pair, aot or aot_unpaired",
            "set loss_type to one of those",
        ),
        Need(("label_smoothing_factor",), _not(_always), "SFT's loss", "use DPO's label_smoothing"),
        Need(
            ("precompute_ref_batch_size",),
            _on("precompute_ref_log_probs"),
            "precompute_ref_log_probs",
            "set precompute_ref_log_probs to true",
        ),
        Need(
            ("ref_model_mixup_alpha", "ref_model_sync_steps"),
            _on("sync_ref_model"),
            "sync_ref_model",
            "set sync_ref_model to true",
        ),
    ),
}


def built_in_needs(method: str) -> tuple[Need, ...]:
    """The needs of a method's trainer where no script can put an option to a use of its own."""
    return (*MODEL_NEEDS, *TRAINER_NEEDS, *_BUILT_IN_NEEDS, *METHOD_NEEDS.get(method, ()))


def refused(options: Options) -> Iterator[tuple[str, Finding]]:
    """Each refusal that applies, with the option that it is about."""
    for refusal in REFUSALS:
        if refusal.applies(options):
            yield refusal.option, Finding("contradiction", refusal.message, refusal.fix)


def unmet(needs: Iterable[Need], options: Options) -> Iterator[tuple[str, Finding]]:
    """A finding for each need that is not met, with the first option that has it."""
    for need in needs:
        idle = [name for name in need.options if _is_set(options.get(name))]
        if not idle or not need.only_for(options) or need.is_met(options):
            continue
        verb, pronoun = ("does", "it") if len(idle) == 1 else ("do", "them")
        message = f"{listed(idle)} {verb} nothing without {need.needs}."
        if need.only_for is not _always:
            message = f"`{idle[0]}: {options[idle[0]]!s:.80}` does not work without {need.needs}."
        is_chosen = need.chosen_by is not None and options.get(need.chosen_by) is not None
        severity = "warning" if is_chosen else need.severity
        yield idle[0], Finding("missing-key", message, f"{need.fix}, or remove {pronoun}.", severity)
