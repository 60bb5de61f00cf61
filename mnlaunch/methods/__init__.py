"""The built-in training methods, one `MethodSpec` each. Nothing here imports torch."""

from mnlaunch.findings import Finding
from mnlaunch.methods.dpo import DPO
from mnlaunch.methods.sft import SFT
from mnlaunch.methods.spec import MethodSpec

METHODS: dict[str, MethodSpec] = {method.name: method for method in (SFT, DPO)}
DEFAULT_METHOD = SFT


def method_of(config: object) -> MethodSpec:
    """The method whose TRL config class `config` is an instance of, or the default method if there is none.

    Classes are matched by name, so that TRL is not imported.
    """
    by_class_name = {method.config_class.rpartition(":")[2]: method for method in METHODS.values()}
    for base in type(config).__mro__:
        if base.__name__ in by_class_name:
            return by_class_name[base.__name__]
    return DEFAULT_METHOD


def needs_decoder(method: MethodSpec) -> Finding:
    """The refusal of an encoder-decoder model by a method that has no trainer for one."""
    message = f"TRL's {method.label} trains decoders, and this is an encoder-decoder."
    return Finding("model-unsupported", message, "use a decoder, or SFT.")
