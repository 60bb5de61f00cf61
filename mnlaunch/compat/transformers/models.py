"""Patches and private names of transformers' models."""

from typing import TYPE_CHECKING, Any

from mnlaunch.compat.accelerate import environment
from mnlaunch.compat.targets import Target

if TYPE_CHECKING:  # a script imports this module while transformers is still importing that one
    from transformers import PreTrainedModel

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_ZERO3_ENABLED = Target("transformers.modeling_utils:is_deepspeed_zero3_enabled", "")
Target(f"{_MODEL}._keep_in_fp32_modules")
Target(f"{_MODEL}._from_config", "config")
Target(f"{_MODEL}.save_pretrained", uses="should_save_on_this_rank")


def load_unsharded_under_tp() -> None:
    """Makes `from_pretrained` leave the full model on every rank's CPU, where TP or FSDP2 will place it.

    Under TP with ZeRO-3 it would raise NotImplementedError, so it is then told that there is no ZeRO-3.
    """
    from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

    def zero3_without_tp() -> bool:
        return is_deepspeed_zero3_enabled() and deepspeed_config().get("tensor_parallel", {}).get("autotp_size", 1) <= 1

    _ZERO3_ENABLED.replace(zero3_without_tp)
    if environment.is_fsdp2_launch():
        environment.load_on_every_rank()


def from_config(architecture: "type[PreTrainedModel]", config: object, **settings: Any) -> "PreTrainedModel":
    """As AutoModel.from_config, for a class that is already chosen."""
    return architecture._from_config(config, **settings)


def kept_in_fp32(model: "PreTrainedModel") -> list[str]:
    """The modules that transformers never quantizes."""
    return list(model._keep_in_fp32_modules or ())


def save_on_any_rank(model: "PreTrainedModel") -> None:
    """transformers lets only rank 0 write a model, whatever save_on_each_node says."""
    model.should_save_on_this_rank = bool


def commit_of(config: object) -> str | None:
    """The hub commit that a config was read from."""
    return getattr(config, "_commit_hash", None)
