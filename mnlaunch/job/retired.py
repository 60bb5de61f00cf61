"""The options that transformers and TRL have renamed or removed, and what says the same today."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mnlaunch.job.document import as_number
from mnlaunch.job.option_types import as_bool


@dataclass(frozen=True)
class Retired:
    """An option that the installed libraries no longer take.

    Attributes:
        successor: The option that has taken its place, if one has.
        when_on: For a switch, the successor's value that stands for true. With None, the value is kept.
        advice: What to do, where the successor's name does not say it.
        config: The class that had it, if that is not TrainingArguments.
    """

    successor: str | None = None
    when_on: Any = None
    advice: str = ""
    config: str = ""

    @property
    def fix(self) -> str:
        if self.advice:
            return self.advice
        if self.when_on is not None:
            return f"set {self.successor} to {self.when_on}."
        return f"its name is now {self.successor}." if self.successor else "remove it."


RETIRED = {
    "warmup_ratio": Retired("warmup_steps", advice="give the ratio as warmup_steps, which takes a fraction below 1."),
    "evaluation_strategy": Retired("eval_strategy"),
    "group_by_length": Retired("train_sampling_strategy", when_on="group_by_length"),
    "per_gpu_train_batch_size": Retired("per_device_train_batch_size"),
    "per_gpu_eval_batch_size": Retired("per_device_eval_batch_size"),
    "adafactor": Retired("optim", when_on="adafactor"),
    "no_cuda": Retired("use_cpu"),
    "include_tokens_per_second": Retired("include_num_input_tokens_seen"),
    "include_inputs_for_metrics": Retired("include_for_metrics", when_on="inputs"),
    "push_to_hub_model_id": Retired("hub_model_id"),
    "push_to_hub_token": Retired("hub_token"),
    "torchdynamo": Retired("torch_compile_backend"),
    "logging_dir": Retired(advice="set the variable TENSORBOARD_LOGGING_DIR."),
    "overwrite_output_dir": Retired(advice="remove it. For a new run, choose a new output_dir."),
    "save_safetensors": Retired(advice="remove it: weights are always saved as safetensors."),
    "push_to_hub_organization": Retired(advice="put it in hub_model_id, as ORGANIZATION/NAME."),
    "dispatch_batches": Retired(advice="put it under accelerator_config."),
    "split_batches": Retired(advice="put it under accelerator_config."),
    **dict.fromkeys(
        (
            *("fp16_opt_level", "fp16_backend", "half_precision_backend", "past_index", "jit_mode_eval", "use_ipex"),
            *("use_mps_device", "use_legacy_prediction_loop", "ray_scope", "mp_parameters", "tpu_num_cores"),
        ),
        Retired(),
    ),
    "max_seq_length": Retired("max_length", config="SFTConfig"),
    "torch_dtype": Retired("dtype", config="ModelConfig"),
    "max_prompt_length": Retired(advice="remove it: max_length limits the prompt and its answer.", config="DPOConfig"),
}


def retired_for_script(name: str, code: str | None) -> Retired | None:
    """What became of an option that a script is given, unless the script may define it itself.

    Args:
        name: The option.
        code: The script's source, or None if it is not here.
    """
    retired = RETIRED.get(name)
    if retired is None:
        return None
    if code is None:
        return None if retired.config else retired
    spelling = name.replace("_", "[_-]")
    defines_it = re.search(rf"^[ \t]+{name}[ \t]*:|--{spelling}\b", code, re.MULTILINE)
    if defines_it or retired.config not in code:
        return None
    if retired.config and re.search(rf"\b{name}\b", code):  # it reads the option, so a class of its own has it
        return None
    return retired


def present_value(name: str, options: Mapping[str, Any]) -> Any:
    """The value that a retired option gives its successor, or None if it had no effect.

    Args:
        name: An option in RETIRED that has a successor.
        options: All the options, as the old release got them.
    """
    retired = RETIRED[name]
    value = options[name]
    if retired.when_on is not None:
        return retired.when_on if as_bool(value) else None
    if name == "warmup_ratio":
        if as_number(options.get("warmup_steps")):  # that came first
            return None
        return 0.999999 if as_number(value) == 1 else value  # from 1 on, warmup_steps counts steps
    return None if retired.successor in options else value
