"""The libraries' functions that `verify` wraps while a user's script runs."""

import inspect
from collections.abc import Callable
from typing import Any

from mnlaunch.compat.targets import Target, Wrapper

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_TOKENIZER = "transformers.tokenization_utils_base:PreTrainedTokenizerBase"
_PROCESSOR = "transformers.processing_utils:ProcessorMixin"
_PEFT_MODEL = "peft.peft_model:PeftModel"
_NAME = "pretrained_model_name_or_path"

READ_CONFIG = Target("transformers.configuration_utils:PreTrainedConfig.get_config_dict", _NAME)
LOAD_MODEL = Target(f"{_MODEL}.from_pretrained", _NAME)
LOAD_AUTO_MODEL = Target("transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained", _NAME)
LOAD_ADAPTER = Target(f"{_PEFT_MODEL}.from_pretrained", "model model_id")
MAKE_MODEL = Target(f"{_MODEL}.__init__", "config")
LOAD_ROWS = (Target("datasets:load_dataset"), Target("datasets:load_from_disk"))

MAKE_ARGUMENTS = Target("transformers.training_args:TrainingArguments.__post_init__", "")
MAKE_TRAINER = Target("transformers.trainer:Trainer.__init__", "model args")
MAKE_OPTIMIZER = Target("torch.optim:Optimizer.__init__", "params defaults")
MAKE_REWARDED_TRAINER = (
    Target("trl.trainer.grpo_trainer:GRPOTrainer.__init__"),
    Target("trl.trainer.rloo_trainer:RLOOTrainer.__init__"),
)
DROPOUT = Target("torch.nn.functional:dropout", "input")
BACKWARD = Target("torch.autograd:backward", "tensors")

PUSH_TRAINER = Target("transformers.trainer:Trainer.push_to_hub")
PUSH = (
    Target("transformers.utils.hub:PushToHubMixin.push_to_hub", "repo_id"),
    # These classes hold copies of that method.
    Target(f"{_TOKENIZER}.push_to_hub"),
    Target(f"{_PROCESSOR}.push_to_hub"),
    Target("transformers.configuration_utils:PreTrainedConfig.push_to_hub"),
)
LOG_IN = Target("huggingface_hub:login")

# Functions whose files are written or read by native code. Each with the position and the name of its path.
WRITERS = {
    Target(f"{_MODEL}.save_pretrained"): (0, "save_directory"),
    Target(f"{_PEFT_MODEL}.save_pretrained"): (0, "save_directory"),
    Target(f"{_TOKENIZER}.save_pretrained"): (0, "save_directory"),
    Target(f"{_PROCESSOR}.save_pretrained"): (0, "save_directory"),
    Target("torch:save"): (1, "f"),
    Target("safetensors.torch:save_file"): (1, "filename"),
}
READERS = {
    Target("torch:load"): (0, "f"),
    Target("safetensors.torch:load_file"): (0, "filename"),
}
LOAD_TOKENIZER = (
    Target(f"{_TOKENIZER}.from_pretrained"),
    Target("transformers.models.auto.tokenization_auto:AutoTokenizer.from_pretrained"),
)
LOAD_ADAPTER_CONFIG = Target("peft.config:PeftConfigMixin.from_pretrained", _NAME)
LOAD_AUTO_ADAPTER = Target("peft.auto:_BaseAutoPeftModel.from_pretrained", _NAME)


def changing_argument(position: int, name: str, change: Callable[[Any], Any]) -> Wrapper:
    """A wrapper that passes one argument through `change`, whether it is given by position or by name."""

    def wrapper(stock: Callable[..., Any], _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > position:
            args = (*args[:position], change(args[position]), *args[position + 1 :])
        elif name in kwargs:
            kwargs = {**kwargs, name: change(kwargs[name])}
        return stock(*args, **kwargs)

    return wrapper


def bound_arguments(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """A call's arguments by name, however they were given."""
    return inspect.signature(stock).bind(*args, **kwargs)
