"""Stops a script that uses or saves parameters that ZeRO-3 has emptied, in a model that no Trainer holds."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from mnlaunch.training.script_checks import callers, is_scripts_file, refusal
from mnlaunch.training.script_model.placeholders import SIZES, WITHOUT_VALUES, operation_name, without_values

_FORWARD_OPERATIONS = ("embedding", "linear")
_MESSAGE = "ZeRO-3 has sharded this large model as it was made, and only a Trainer can gather it again."
_FIX = (
    "give it to a Trainer first, or to trainer.accelerator.prepare_model(model, evaluation_mode=True); "
    "or load it in its stored dtype. To merge an adapter, run `mnlaunch export`."
)


class EmptyParameter(nn.Parameter):
    """The class of such a parameter. It shows the script the weight's shape."""

    ds_shape: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(function)
        for parameter in _among([*args, *kwargs.values()]):
            if not _is_empty(parameter):
                if name in _FORWARD_OPERATIONS:  # an engine of the script's own has the model
                    _make_plain(parameter)
            elif name in SIZES and is_scripts_file(callers(__name__)[-1].co_filename):
                full = without_values(parameter.ds_shape, parameter.dtype, parameter.device)
                return function(full, *args[1:], **kwargs)
            elif name not in WITHOUT_VALUES and name != "grad" and _needs_values(name):
                raise refusal(_MESSAGE, _FIX)
        return nn.Parameter.__torch_function__(function, types, args, kwargs)


def watch(model: nn.Module) -> None:
    """Call it on a model that transformers has just made under ZeRO-3."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and hasattr(parameter, "ds_id"):
            parameter.__class__ = EmptyParameter


def stop_watching(model: nn.Module) -> None:
    for parameter in model.parameters():
        if type(parameter) is EmptyParameter:
            _make_plain(parameter)


def check_saving(model: nn.Module, options: dict[str, Any]) -> None:
    """Refuses a `save_pretrained` that would write empty tensors, as after a script's own loop under ZeRO-3.

    Args:
        options: The call's keywords. A rank that does not write may have None for its `state_dict`.
    """
    given = options.get("state_dict")
    if not options.get("is_main_process", True) or ("state_dict" in options and given is None):
        return
    saves_adapter = hasattr(model, "peft_config")
    for name, parameter in model.named_parameters():
        is_saved = parameter.requires_grad or not saves_adapter
        tensor = parameter if given is None else given.get(name)
        full_size = getattr(parameter, "ds_numel", 0)
        if is_saved and tensor is not None and full_size and not tensor.numel():
            message = f"ZeRO-3 has sharded {name}, and this would save an empty tensor in its place."
            fix = "give the model to a Trainer, or pass state_dict=accelerator.get_state_dict(model) on every rank."
            raise refusal(message, fix)


def _make_plain(parameter: nn.Parameter) -> None:
    parameter.__class__ = nn.Parameter


def _is_empty(parameter: EmptyParameter) -> bool:
    size = nn.Parameter.__torch_function__(nn.Parameter.numel, (), (parameter,))
    return size == 0 and hasattr(parameter, "ds_shape")


def _among(arguments: Iterable[Any]) -> Iterator[EmptyParameter]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _among(argument)
        elif type(argument) is EmptyParameter:
            yield argument


def _needs_values(operation: str) -> bool:
    *in_torch, caller = callers(__name__)
    if any(code.co_name == "_apply" for code in in_torch):  # a module's `to`, which leaves the shards alone
        return False
    # PEFT's merge knows nothing of ZeRO-3. The libraries' other functions gather what they use, or only pass it on.
    is_unaware = caller.co_name == "merge" or is_scripts_file(caller.co_filename)
    return is_unaware or operation in _FORWARD_OPERATIONS
