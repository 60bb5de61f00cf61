"""The built-in training methods, one `MethodSpec` each. Nothing here imports torch."""

from mnlaunch.findings import Finding
from mnlaunch.methods.dpo import DPO
from mnlaunch.methods.sft import SFT
from mnlaunch.methods.spec import MethodSpec

METHODS: dict[str, MethodSpec] = {method.name: method for method in (SFT, DPO)}
DEFAULT_METHOD = SFT


def needs_decoder(method: MethodSpec) -> Finding:
    """The refusal of an encoder-decoder model by a method that has no trainer for one."""
    message = f"TRL's {method.label} trains decoders, and this is an encoder-decoder."
    return Finding("model-unsupported", message, "use a decoder, or SFT.")
