"""Decides whether ZeRO-3 may shard a model while a script is still loading it.

Such a model has empty parameters until a Trainer takes it, cannot run without one, and must be loaded by all ranks
together. So it is loaded that way only where a copy on each rank would take much host memory.
"""

from typing import Any

from mnlaunch.families.config import ModelConfig
from mnlaunch.training.process import this_rank

SMALL_MODEL = 2 * 10**9  # parameters
_LOCATION = ("revision", "trust_remote_code", "cache_dir", "subfolder", "token", "local_files_only")


def loads_unsharded(name: Any, options: dict[str, Any]) -> bool:
    """Whether `from_pretrained(name, **options)` is to give an ordinary model. All ranks get the same answer."""
    from transformers import AutoConfig

    if not this_rank.script:
        return False
    location = {key: options[key] for key in _LOCATION if key in options}
    try:
        stored = AutoConfig.from_pretrained(name, **{"trust_remote_code": False, **location})
    except (OSError, ValueError):  # `from_pretrained` will say what is wrong, if anything is
        return False
    text = stored.get_text_config()
    experts = ModelConfig(stored.to_dict()).experts
    width = getattr(text, "hidden_size", 0)
    layer_size = 12 * width * width * max(experts, 1)  # an attention and its MLPs, roughly
    size = getattr(text, "num_hidden_layers", 0) * layer_size + getattr(text, "vocab_size", 0) * width
    if 0 < size < SMALL_MODEL:
        return True
    # The weights stay mapped from their files, unless they are cast, or experts are fused.
    dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
    return not experts and str(dtype).removeprefix("torch.") in ("auto", str(stored.dtype).removeprefix("torch."))
