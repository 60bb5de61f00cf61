"""Patches and private names of transformers' models."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mnlaunch.compat.accelerate import environment
from mnlaunch.compat.targets import Target, Wrapper

if TYPE_CHECKING:  # a script imports this module while transformers is still importing that one
    from transformers import PreTrainedModel

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_ZERO3_ENABLED = Target("transformers.modeling_utils:is_deepspeed_zero3_enabled", "")
_FROM_PRETRAINED = Target(f"{_MODEL}.from_pretrained")
_FROM_CONFIG = Target(f"{_MODEL}._from_config", "config")
_GENERATION_MODE = Target(
    "transformers.generation.utils:GenerationMixin._extract_generation_mode_kwargs",
    "custom_generate kwargs synced_gpus assistant_model streamer",
)
_LOAD_INTO_ZERO3 = Target("transformers.modeling_utils:_load_state_dict_into_zero3_model", uses="_weight_conversions")
Target("transformers.core_model_loading:WeightTransform.was_used", "")
Target(f"{_MODEL}._keep_in_fp32_modules")
Target(f"{_MODEL}.save_pretrained", uses="should_save_on_this_rank")


def load_unsharded(under_zero3: Callable[[Callable[[bool], Any], Any, dict[str, Any]], Any]) -> None:
    """Makes `from_pretrained` and `from_config` leave the full model on every rank's CPU, for the engine to place.

    Under TP with ZeRO-3 they would raise NotImplementedError, so they are then told that there is no ZeRO-3.

    Args:
        under_zero3: Makes each model under ZeRO-3 at tp 1. It gets a function that does so, unsharded if it is given
            True; the model's name or config; and the call's keywords.
    """
    if environment.is_fsdp2_launch():
        environment.load_on_every_rank()
    if _ZERO3_ENABLED.replaced:
        return
    from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

    is_hidden: bool | None = None  # None unless a model is being made, which decides for its parts too

    def zero3_without_tp() -> bool:
        if is_hidden or not is_deepspeed_zero3_enabled():
            return False
        return deepspeed_config().get("tensor_parallel", {}).get("autotp_size", 1) <= 1

    def deciding(source_name: str) -> Wrapper:
        def wrapper(stock: Callable[..., Any], _kind: type, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
            def make(unsharded: bool) -> Any:
                nonlocal is_hidden
                is_hidden = unsharded
                try:
                    return stock(*args, **options)
                finally:
                    is_hidden = None

            if is_hidden is not None or not zero3_without_tp():
                return stock(*args, **options)
            source = args[0] if args else options.get(source_name)
            return under_zero3(make, source or options.get("config"), options)

        return wrapper

    _ZERO3_ENABLED.replace(zero3_without_tp)
    _FROM_PRETRAINED.wrap(deciding("pretrained_model_name_or_path"))
    _FROM_CONFIG.wrap(deciding("config"))
    _LOAD_INTO_ZERO3.wrap(_keep_only_used_conversions)


def _keep_only_used_conversions(
    stock: Callable[..., Any], _owner: None, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """A save undoes the renamings that loading made. After a load under ZeRO-3, it would undo all that there are.

    Gemma 3's weights would then be saved under names such as `language_model.model.model.norm.weight`.
    """
    result = stock(*args, **options)
    model = args[0]
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    return result


@functools.cache
def generate_alone_if_unsharded() -> None:
    """Under ZeRO-3, `generate` waits for all ranks after each token, even with a model that is not sharded."""
    from transformers.integrations.fsdp import is_fsdp_managed_module

    stock = _GENERATION_MODE.get()

    def mode(model: Any, custom_generate: Any, kwargs: Any, synced_gpus: bool | None, *args: Any) -> Any:
        if synced_gpus is None and not is_fsdp_managed_module(model):
            synced_gpus = None if any(hasattr(each, "ds_id") for each in model.parameters()) else False
        return stock(model, custom_generate, kwargs, synced_gpus, *args)

    _GENERATION_MODE.replace(mode)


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
