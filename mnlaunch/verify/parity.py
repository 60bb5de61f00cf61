"""The reference for every layout, which is one process of the stock libraries, and how far a run lies from it."""

import json
import math
import pkgutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import load_file
from torch import Tensor

from mnlaunch.methods import DEFAULT_METHOD, METHODS
from mnlaunch.methods.spec import MethodSpec

if TYPE_CHECKING:
    from transformers import Trainer

# The largest differences that rounding explains in fp32. The gradient norm's is relative.
LIMITS = {"loss": 1e-4, "grad_norm": 1e-3, "weights": 1e-4, "rewards": 1e-4}

STEPS = 4

# Options under which faults show. Clipping is active, and the large epsilon keeps Adam from magnifying the rounding
# noise in gradients that should be zero.
PROBE = {"learning_rate": 3e-3, "weight_decay": 0.1, "max_grad_norm": 0.5, "adam_epsilon": 1e-5, "logging_steps": 1}

# The stock process goes without these. They change no result, and stock TRL fails on some of their keys.
CHECKPOINTING_OPTIONS = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")

StepMetrics = dict[str, Any]  # one line of metrics.jsonl


def limits_for(method: MethodSpec) -> dict[str, float]:
    """The limits that apply to a method. Only one that trains on pairs logs rewards."""
    limits = dict(LIMITS)
    if method.row_form != "pair":
        del limits["rewards"]
    return limits


def train_stock(
    train: dict[str, Any], global_batch: int, output: Path, micro: int | None = None, method: str = DEFAULT_METHOD.name
) -> None:
    """Trains in this process, in fp32 on the CPU, with nothing of mnlaunch in the way.

    Args:
        train: A job's `train` section.
        global_batch: The rows in a step.
        output: The folder for the trained model and its metrics.jsonl.
        micro: The rows in a micro-batch, for a loss that depends on it, such as a router's. By default, the step's.
        method: A job's `method`.
    """
    import datasets
    import transformers

    micro = micro or global_batch
    options = {
        **train,
        "output_dir": str(output),
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": global_batch // micro,
    }
    splits = datasets.load_dataset(train["dataset_name"], streaming=train.get("dataset_streaming", False))
    if transformers.AutoConfig.from_pretrained(train["model_name_or_path"]).is_encoder_decoder:
        trainer = _encoder_decoder_trainer(options, splits)
    else:
        trainer = _decoder_trainer(options, splits, METHODS[method])
    if micro < global_batch:
        _weigh_tokens_equally(trainer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model()
    _write_metrics(trainer.state.log_history, output)


def _weigh_tokens_equally(trainer: "Trainer") -> None:
    """Has SFT's loss be the mean over a step's tokens, as it is when the step is one micro-batch.

    For some multimodal classes, such as Qwen3.5-MoE's, transformers would average the micro-batches' means instead.
    """
    import trl

    if isinstance(trainer, trl.SFTTrainer):
        trainer.model_accepts_loss_kwargs = True


def _filled(options_class: type, options: dict[str, Any]) -> Any:
    """An instance of a dataclass, with those of the options that it has."""
    return options_class(
        **{field.name: options[field.name] for field in fields(options_class) if field.name in options}
    )


def _decoder_trainer(options: dict[str, Any], splits: Any, method: MethodSpec) -> "Trainer":
    import transformers
    import trl

    from mnlaunch.compat.transformers import processors

    name = options["model_name_or_path"]
    args = _filled(pkgutil.resolve_name(method.config_class), options)
    model_args = _filled(trl.ModelConfig, options)
    if quantization := trl.get_quantization_config(model_args):
        args.model_init_kwargs = {**(args.model_init_kwargs or {}), "quantization_config": quantization}
    trainer_class = pkgutil.resolve_name(method.stock_trainer)
    has_images = "images" in (splits["train"].column_names or ())
    trainer = trainer_class(
        name,
        args=args,
        processing_class=processors.load(name) if has_images else transformers.AutoTokenizer.from_pretrained(name),
        peft_config=trl.get_peft_config(model_args),
        train_dataset=splits["train"],
        eval_dataset=splits.get("test"),
    )
    if options.get("freeze_vision_tower"):
        for path, parameter in trainer.model.named_parameters():
            if "language_model" not in path and "lm_head" not in path:
                parameter.requires_grad_(False)
    return trainer


def _encoder_decoder_trainer(options: dict[str, Any], splits: Any) -> "Trainer":
    """TRL has no trainer for a model such as T5, so transformers' own is the reference."""
    import transformers
    import trl

    name = options["model_name_or_path"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **options.get("model_init_kwargs", {}))
    model_args = _filled(trl.ModelConfig, {**options, "lora_task_type": "SEQ_2_SEQ_LM"})
    if peft_config := trl.get_peft_config(model_args):
        import peft

        transformers.set_seed(options.get("seed", 42))
        model = peft.get_peft_model(model, peft_config)
    splits = splits.map(lambda row: tokenizer(row["prompt"], text_target=row["completion"]))
    args = _filled(transformers.TrainingArguments, options)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.Trainer(model, args, collator, splits["train"], splits.get("test"))


def _write_metrics(log_history: list[StepMetrics], output: Path) -> None:
    """One line for each step, as mnlaunch writes it. The Trainer logs a step's evaluation in an entry of its own."""
    by_step: dict[int, StepMetrics] = {}
    for entry in log_history[:-1]:  # the last entry is the summary
        step = entry["step"]
        by_step[step] = entry | by_step.get(step, {})
    lines = [json.dumps(metrics) + "\n" for metrics in by_step.values() if "loss" in metrics]
    (output / "metrics.jsonl").write_text("".join(lines))


def read_metrics(output: Path) -> list[StepMetrics]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def read_weights(output: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for file in output.glob("*.safetensors"):
        weights.update(load_file(file))
    return weights


@dataclass(frozen=True)
class Differences:
    """The largest differences between two runs, over all steps and weights.

    One is infinite where a step or a weight is missing or not finite.

    Attributes:
        grad_norm: Relative to the reference's.
        worst_weight: The name of the weight that differs most.
        rewards: For a method that trains on pairs: over the two rewards, their margin and the accuracy.
    """

    loss: float
    grad_norm: float
    weights: float
    worst_weight: str
    rewards: float = 0.0

    @classmethod
    def between(cls, output: Path, reference: Path) -> "Differences":
        """Compares two output folders."""
        ours = read_metrics(output)
        theirs = read_metrics(reference)
        steps = list(zip(ours, theirs, strict=False))
        same_steps = [step["step"] for step in ours] == [step["step"] for step in theirs]
        has_learnt = ours and all(step["grad_norm"] for step in theirs)  # two runs that do nothing prove nothing

        loss = grad_norm = math.inf
        if same_steps and has_learnt:
            loss = max(_gap(our["loss"], their["loss"]) for our, their in steps)
            grad_norm = max(_gap(our["grad_norm"], their["grad_norm"]) / their["grad_norm"] for our, their in steps)
        rewards = max((_reward_gap(our, their) for our, their in steps), default=0.0)

        gaps = weight_gaps(read_weights(output), read_weights(reference))
        worst = max(sorted(gaps), key=lambda name: gaps[name])
        return cls(loss, grad_norm, gaps[worst], worst, rewards)

    def beyond_limits(self) -> list[str]:
        """The names of the differences that rounding does not explain."""
        return [name for name, limit in LIMITS.items() if getattr(self, name) > limit]


def comparable(metrics: StepMetrics) -> StepMetrics:
    """A step's metrics, less the accuracy while the policy still equals its reference: it is then rounding's sign."""
    rewards = [metrics.get("rewards/chosen", math.inf), metrics.get("rewards/rejected", math.inf)]
    kept = dict(metrics)
    if all(abs(reward) < LIMITS["rewards"] for reward in rewards):
        kept.pop("rewards/accuracies", None)
    return kept


def _reward_gap(ours: StepMetrics, theirs: StepMetrics) -> float:
    names = [name for name in comparable(theirs) if name.startswith("rewards/")]
    return max((_gap(ours.get(name), theirs[name]) for name in names), default=0.0)


def weight_gaps(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, float]:
    """The largest difference in each tensor. Infinite for one that is missing, misshapen or not finite."""
    gaps = dict.fromkeys(ours.keys() | theirs.keys(), math.inf)
    for name in ours.keys() & theirs.keys():
        if ours[name].shape == theirs[name].shape:
            difference = (ours[name].float() - theirs[name].float()).abs()
            largest = difference.max().item() if difference.numel() else 0.0
            gaps[name] = _gap(largest, 0.0)
    return gaps


def _gap(ours: float | None, theirs: float) -> float:
    if ours is None or not math.isfinite(ours):
        return math.inf
    return abs(ours - theirs)
