"""The methods of the ordinary form that do better than to gather all weights for each rank that calls them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate.utils import is_peft_model, send_to_device
from torch import Tensor, nn

from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.script_checks import refusal
from mnlaunch.training.script_model.held_model import QUANTIZED_FIX, HeldModel, held_models
from mnlaunch.training.script_model.node_memory import share_on_nodes
from mnlaunch.training.script_model.weights import checksum

Method = Callable[..., Any]


def outer_modules(model: Any) -> set[nn.Module]:
    """The modules whose methods a script calls: the model, and under PEFT also its tuner and its base."""
    return {model, model.base_model, unwrapped(model)} if is_peft_model(model) else {model}


@cache
def with_own_calls(stock: type) -> type:
    """A subclass under the same name. Its methods are the stock ones for a model that no Trainer holds."""
    if "stock_class" in vars(stock):
        return stock
    namespace: dict[str, Any] = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    namespace["stock_class"] = stock
    namespace["__reduce_ex__"] = _reduce_to_stock_class
    for name, ours in _METHODS.items():
        if any(name in vars(base) for base in stock.__mro__):
            namespace[name] = _method(name, getattr(stock, name), ours)
    return type(stock.__name__, (stock,), namespace)


def restore_class(module: nn.Module) -> None:
    """Undoes `with_own_calls`."""
    module.__class__ = vars(type(module)).get("stock_class", type(module))


def _reduce_to_stock_class(module: Any, _protocol: int) -> tuple:
    """A copy or a pickle of the model has nothing of mnlaunch's."""
    return object.__new__, (module.stock_class,), module.__getstate__()


_running: set[HeldModel] = set()  # inside one of these methods, which may call the others


def _method(name: str, stock: Method, ours: Method) -> Method:
    @wraps(stock)
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        held = held_models.holder_of(module)
        if held is None or held.views.is_sharded or held in _running:
            return stock(module, *args, **kwargs)
        _running.add(held)
        try:
            return ours(held, module, name, partial(stock, module), args, kwargs)
        finally:
            _running.discard(held)

    return method


def _are_all_at(held: HeldModel, place: str) -> bool:
    """Whether all ranks are making this call. If not, each goes on alone."""
    return set(held.places_of_ranks(place)) == {place}


# Running the model


def _run(held: HeldModel, module: nn.Module, name: str, stock: Method, args: tuple, kwargs: dict) -> Any:
    """A forward pass or `generate`. It runs on the shards in a callback, or if the device cannot hold the model."""
    prefers_shards = held.callback_event or held.has_quantized_weights or not held.fits_device()
    if prefers_shards and module is held.model and _can_run_sharded(held, name, args, kwargs):
        return _run_sharded(held, module, name, args, kwargs)
    if held.has_quantized_weights or not held.fits_device():
        message = "This model is quantized or too large for one device, so it can only run on its shards."
        raise refusal(message, "make this call on every rank, with the same inputs, before you use its weights.")
    held.fill(held.weights)
    return stock(*args, **kwargs)


def _can_run_sharded(held: HeldModel, name: str, args: tuple, kwargs: dict) -> bool:
    """Whether all ranks make this call, with the same inputs in each TP group."""
    held.check_open()
    wants_activations = kwargs.get("output_attentions") or kwargs.get("output_hidden_states")  # which TP splits
    is_ready = not held.is_changed() and not (wants_activations and held.engine.mesh.tp.size > 1)
    if held.meetings is None or not is_ready:
        return is_ready
    place = f"{name} of model {held.number}"
    inputs = repr(_described((args, kwargs))).encode()
    arrivals = held.meetings.look_for_others(place, xxhash.xxh3_64_hexdigest(inputs))
    tp = held.engine.mesh.tp.size
    for arrival in arrivals:
        first_of_group = arrivals[arrival.rank - arrival.rank % tp]
        if arrival.place != place or arrival.detail != first_of_group.detail:
            return False
    return True


def _described(value: Any) -> Any:
    """Arguments in a form that is equal between processes if they are."""
    if isinstance(value, Tensor):
        return value.shape, checksum(value)
    if isinstance(value, Mapping):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if hasattr(value, "to_json_string"):  # a GenerationConfig
        return value.to_json_string()
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _run_sharded(held: HeldModel, module: nn.Module, name: str, args: tuple, kwargs: dict) -> Any:
    mesh = held.engine.mesh
    if name == "generate" and held.meetings:
        kwargs = kwargs | {"synced_gpus": mesh.batch.size > 1}  # DP ranks may finish after different tokens
    with (
        held.views.showing(sharded=True),
        held_models.at_collectives(False),
        torch.inference_mode(False),  # the engines keep tensors from one forward pass for later steps
        torch.no_grad(),
        held.owner.running_forward(),
    ):
        if mesh.tp.size > 1:  # the ranks of a TP group must sample the same tokens
            seeds = mesh.gather(int(torch.randint(1 << 62, ())))
            torch.manual_seed(seeds[mesh.rank - mesh.tp.rank])
        args, kwargs = send_to_device((args, kwargs), mesh.device)
        return getattr(module, name)(*args, **kwargs)


# Saving


def _save(held: HeldModel, module: nn.Module, name: str, stock: Method, args: tuple, kwargs: dict) -> Any:
    """`save_pretrained` or `push_to_hub`. If all ranks call it, one writes, and the others wait for its files."""
    target = args[0] if args else kwargs.get("save_directory", kwargs.get("repo_id"))
    together = _are_all_at(held, f"{name} of model {held.number} to {target}")
    result = None
    if not together or held.owner.args.should_save:
        with saving(held, module) as state:
            if name == "save_pretrained" and kwargs.get("state_dict") is None and is_peft_model(module):
                kwargs = kwargs | {"state_dict": state}
            result = stock(*args, **kwargs)
    if together:
        held_models.wait_for_all(f"the end of {name}")
    return result


@contextmanager
def saving(held: HeldModel | None, module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Gathers what the module will save, which for an adapter is not its base. Yields its state dict."""
    if held is None:
        yield module.state_dict()
        return
    if is_peft_model(module):
        held.fill(weight for weight in held.weights if weight.own.requires_grad)
    else:
        held.fill(held.weights)
    held.gathers_all = False
    try:
        yield module.state_dict(keep_vars=True)
    finally:
        held.gathers_all = True


# Merging


def _merge(held: HeldModel, tuner: nn.Module, name: str, stock: Method, args: tuple, kwargs: dict) -> Any:
    """PEFT's merge. If all ranks call it, each node holds the merged weights once."""
    if held.has_quantized_weights:
        raise refusal(f"{name} cannot rebuild a quantized model from its shards.", QUANTIZED_FIX)
    held.fill(held.weights)
    is_in_host_memory = next(tuner.parameters()).device.type == "cpu"
    layers = []
    if held.engine.shards_weights and is_in_host_memory and _are_all_at(held, f"{name} of model {held.number}"):
        layers = [layer for layer in tuner.modules() if hasattr(type(layer), "merge") and hasattr(layer, "base_layer")]
    for layer in layers:
        vars(layer)["merge"] = partial(_merge_layer, held, layer)
    try:
        return stock(*args, **kwargs)
    finally:
        for layer in layers:
            del vars(layer)["merge"]


def _merge_layer(held: HeldModel, layer: Any, /, *args: Any, **kwargs: Any) -> None:
    parameters = list(layer.get_base_layer().parameters(recurse=False))
    for parameter in parameters:
        parameter.data = parameter.data.clone()  # pages that are edited in the mapped file would stay this rank's
    type(layer).merge(layer, *args, **kwargs)

    mesh = held.engine.mesh
    size = sum(parameter.nbytes for parameter in parameters)
    shared = share_on_nodes(parameters, size, mesh, range(mesh.world_size), Path(held.owner.args.output_dir))
    for parameter, values in zip(parameters, shared, strict=True):
        parameter.data = values


_METHODS: dict[str, Method] = {
    "__call__": _run,
    "generate": _run,
    "save_pretrained": _save,
    "push_to_hub": _save,
    "merge_and_unload": _merge,
    "merge_adapter": _merge,
}
