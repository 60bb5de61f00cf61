"""Decides whether ZeRO-3 may shard a model while a script is still making it.

Such a model has empty parameters until a Trainer takes it, cannot run without one, and must be made by all ranks
together. So it is made that way only where a copy on each rank would take much memory.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from accelerate import state as accelerate_state

from mnlaunch.families.config import ModelConfig
from mnlaunch.training.process import this_rank
from mnlaunch.training.script_model import empty_parameters

if TYPE_CHECKING:  # a script imports this module while it is still importing transformers
    from transformers import PreTrainedConfig

SMALL_MODEL = 2 * 10**9  # parameters
_LOCATION = ("revision", "trust_remote_code", "cache_dir", "subfolder", "token", "local_files_only")


def make_under_zero3(make: Callable[[bool], Any], source: Any, options: dict[str, Any]) -> Any:
    """Makes a model under ZeRO-3 at tp 1, and returns what `make` does.

    Args:
        make: Calls `from_pretrained` or `from_config`. Its argument says whether to leave the model unsharded.
        source: The model's name, or the config to build it from.
        options: The call's keywords.
    """
    if not this_rank.script:
        return _make_built_in(make, source, options)
    if is_cheap_unsharded(source, options) or not _are_all_ranks_here():
        return make(True)
    result = make(False)
    empty_parameters.watch(result[0] if isinstance(result, tuple) else result)  # output_loading_info gives a pair
    return result


def _make_built_in(make: Callable[[bool], Any], source: Any, options: dict[str, Any]) -> Any:
    """A new adapter's first values follow from the random numbers that loading has drawn.

    Made under ZeRO-3, a tower or a linear attention draws others than in one process. So such a model is loaded
    unsharded where that is cheap, and otherwise without moving the generator.
    """
    import torch

    stored = _stored_config(source, options) if this_rank.input_options.get("use_peft") else None
    if stored is None:
        return make(False)
    layer_types = getattr(stored.get_text_config(), "layer_types", None) or ()
    if stored.get_text_config() is stored and "linear_attention" not in layer_types:
        return make(False)
    is_quantized = options.get("quantization_config") or getattr(stored, "quantization_config", None)
    if not is_quantized and is_cheap_unsharded(source, options):
        return make(True)
    with torch.random.fork_rng(devices=[]):
        return make(False)


def _stored_config(source: Any, options: dict[str, Any]) -> "PreTrainedConfig | None":
    """None if it cannot be read: `from_pretrained` will say what is wrong, if anything is."""
    from transformers import AutoConfig, PreTrainedConfig

    if isinstance(source, PreTrainedConfig):
        return source
    location = {key: options[key] for key in _LOCATION if key in options}
    try:
        return AutoConfig.from_pretrained(source, **{"trust_remote_code": False, **location})
    except (OSError, ValueError):
        return None


def is_cheap_unsharded(source: Any, options: dict[str, Any]) -> bool:
    """Whether the model is small, or a node's ranks share its weights. All ranks get the same answer."""
    stored = _stored_config(source, options)
    if stored is None:
        return False
    if _is_small(stored):
        return True
    if stored is source:  # it has no files
        return False
    if this_rank.mesh is None and accelerate_state.is_initialized():
        return False  # the script has an Accelerator of its own, which would put all of the model on the device
    # The weights stay mapped from their files, unless they are cast, or experts are fused.
    dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
    keeps_dtype = str(dtype).removeprefix("torch.") in ("auto", str(stored.dtype).removeprefix("torch."))
    return keeps_dtype and not ModelConfig(stored.to_dict()).experts


def _is_small(config: "PreTrainedConfig") -> bool:
    text = config.get_text_config()
    width = getattr(text, "hidden_size", 0)
    mlps = max(ModelConfig(config.to_dict()).experts, 1)
    layer_size = 12 * width * width * mlps  # an attention and its MLPs, roughly
    size = getattr(text, "num_hidden_layers", 0) * layer_size + getattr(text, "vocab_size", 0) * width
    return 0 < size < SMALL_MODEL


def _are_all_ranks_here() -> bool:
    """After its training, a script may load a model on one rank, to merge an adapter into it."""
    if this_rank.mesh is None:
        return True
    from mnlaunch.training.script_model.held_model import held_models

    place = "a new model"
    meetings = held_models.meetings
    return meetings is None or all(arrival.place == place for arrival in meetings.look_for_others(place))
