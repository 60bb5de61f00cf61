"""Gives a script a shrunken twin of each model that it loads, with random weights and the real tokenizer."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from mnlaunch.compat import interception
from mnlaunch.compat.interception import changing_argument
from mnlaunch.compat.transformers.models import from_config
from mnlaunch.findings import Failure
from mnlaunch.hub import is_hub_name
from mnlaunch.verify import tiny
from mnlaunch.verify.script.outputs import Outputs
from mnlaunch.verify.script.plan import Plan, unsupported
from mnlaunch.verify.shrinking import shrink

MAX_PARAMETERS = 300_000_000  # two narrow layers with the largest vocabularies have about half as many

_NAME = "pretrained_model_name_or_path"
_ADAPTER_CONFIG = "adapter_config.json"
_LOCATION_OPTIONS = ("revision", "subfolder", "cache_dir")
_GPU_OPTIONS = ("quantization_config", "load_in_4bit", "load_in_8bit", "device_map", "use_kernels", "torch_dtype")
_BESIDE_WEIGHTS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")  # the tokenizer's and the processor's
_CHECK_THE_LAYOUT = "pass --built-in to verify the layout without the script."


class Twins:
    """The shrunken models. The reference makes each when the script first asks for it, and the ranks find it there."""

    def __init__(self, plan: Plan, outputs: Outputs) -> None:
        self._plan = plan
        self._outputs = outputs
        self._is_shrinking = False

    def install(self) -> None:
        interception.READ_CONFIG.wrap(self._read_config)
        interception.LOAD_AUTO_MODEL.wrap(self._load_model)
        interception.LOAD_MODEL.wrap(self._load_model)
        interception.MAKE_MODEL.wrap(self._make_model)
        interception.LOAD_ADAPTER.wrap(changing_argument(1, "model_id", self._own_adapter))
        interception.LOAD_AUTO_ADAPTER.wrap(changing_argument(0, _NAME, self._own_adapter))
        interception.LOAD_ADAPTER_CONFIG.wrap(changing_argument(0, _NAME, self._saved_by_script))

    def folder_of(self, name: Any, options: dict[str, Any]) -> str:
        """The folder to load in place of the model `name`. One that the script has saved is small already.

        Raises:
            Failure: If the model is not on this machine, or cannot be shrunk.
        """
        name = self._saved_by_script(os.fspath(name))
        if self._outputs.is_own(Path(name).resolve()):
            return os.path.join(name, options.get("subfolder") or "")
        source = _source_folder(name, options)
        seed = zlib.crc32(os.fsencode(source))  # so that a teacher differs from its student
        twin = self._plan.models / f"{seed:08x}" / (Path(name).name or "model")  # a script may look at the name
        if not twin.exists():
            if not self._plan.is_reference:
                message = f"The script loads {name} on the layout, but not in one process."
                raise Failure(unsupported(message, _CHECK_THE_LAYOUT))
            self._is_shrinking = True
            try:
                _write_twin(name, source, twin, self._plan.tp, seed)
            finally:
                self._is_shrinking = False
        return str(twin)

    def _saved_by_script(self, name: Any) -> Any:
        return self._outputs.for_reading(name, "config.json", _ADAPTER_CONFIG)

    def _own_adapter(self, name: Any) -> Any:
        name = self._saved_by_script(name)
        if not self._outputs.is_own(Path(name).resolve()):
            raise _adapter_refusal(name)
        return name

    def _read_config(self, stock: Callable[..., Any], _kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, args = _take_name(args, kwargs)
        if not self._is_shrinking:
            # A tokenizer reads a config too. If the script goes on to the model, that is where it is stopped.
            with contextlib.suppress(Failure):
                name = self.folder_of(name, kwargs)
                kwargs = _without(kwargs, _LOCATION_OPTIONS)
        return stock(name, *args, **kwargs)

    def _load_model(self, stock: Callable[..., Any], _kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, args = _take_name(args, kwargs)
        if name is not None:
            name = self.folder_of(name, kwargs)
        options = _without(kwargs, _LOCATION_OPTIONS + _GPU_OPTIONS) | {"dtype": torch.float32}
        if options.get("attn_implementation") != "eager":
            options.pop("attn_implementation", None)
        return stock(name, *args, **options)

    def _make_model(self, stock: Callable[..., Any], _model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Refuses a large model whose config the script has written out itself, before its weights are allocated."""
        config = args[0] if args else kwargs["config"]
        width = getattr(config, "hidden_size", 0) or 0
        layers = getattr(config, "num_hidden_layers", 0) or 0
        if not self._is_shrinking and 12 * layers * width**2 > MAX_PARAMETERS:
            message = "The script builds a large model from a config of its own, which verify cannot shrink."
            raise Failure(unsupported(message, "save that config in a folder, and read it with from_pretrained."))
        return stock(*args, **kwargs)


def check_size(model: torch.nn.Module | None) -> None:
    """Refuses a model that came to the Trainer by a way that `Twins` does not know."""
    if model is not None and _size(model) > MAX_PARAMETERS:
        message = f"The script's model has {_size(model):,} parameters, and verify could not shrink it."
        raise Failure(unsupported(message, "load it with transformers' from_pretrained."))


def _size(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _take_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The model's name, taken out of a call's arguments, and the positional ones that are left."""
    if args:
        return args[0], args[1:]
    return kwargs.pop(_NAME), ()


def _without(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _adapter_refusal(name: Any) -> Failure:
    message = f"{name} is a trained adapter, which does not fit a shrunken model."
    return Failure(unsupported(message, "verify the job with its base model, and a new adapter."))


def _source_folder(name: str, options: dict[str, Any]) -> Path:
    """The real model's folder, which may be in the hub's cache."""
    location = {key: options[key] for key in _LOCATION_OPTIONS if options.get(key)}
    if _local_file(name, _ADAPTER_CONFIG, location):
        raise _adapter_refusal(name)
    if config := _local_file(name, "config.json", location):
        return Path(config).parent.resolve()
    if is_hub_name(name):
        message = f"{name} is neither a folder nor in the hub's cache, and verify does not use the hub for a script."
        fix = f'fetch its config and tokenizer: hf download {name} --exclude "*.safetensors" --exclude "*.bin"'
        raise Failure(unsupported(message, fix))
    raise Failure(unsupported(f"{name} has no config.json, so verify cannot shrink it.", "correct the model's path."))


def _local_file(name: str, file: str, location: dict[str, Any]) -> str | None:
    try:
        return cached_file(name, file, local_files_only=True, **location)
    except (OSError, ValueError):
        return None


def _write_twin(name: str, source: Path, twin: Path, tp: int, seed: int) -> None:
    try:
        config = shrink(AutoConfig.from_pretrained(source, trust_remote_code=False), tp, keep_vocabulary=True)
        with torch.device("meta"):
            size = _size(_build(config))
    except Exception as problem:  # a family's own code raises what it likes for sizes that it does not expect
        reason = str(problem).strip().partition("\n")[0]
        raise Failure(unsupported(f"verify cannot shrink {name}: {reason}", _CHECK_THE_LAYOUT)) from None
    if size > MAX_PARAMETERS:
        raise Failure(unsupported(f"Shrunken, {name} still has {size:,} parameters.", _CHECK_THE_LAYOUT))

    with torch.random.fork_rng(devices=[]):  # the script must draw what it will on the ranks, which build nothing
        torch.manual_seed(seed)
        tiny.save_with_noise(_build(config), twin)
    for file in source.iterdir():
        is_about_weights = file.name == "config.json" or file.name.endswith(".index.json")
        if file.suffix in _BESIDE_WEIGHTS and file.is_file() and not is_about_weights:
            shutil.copyfile(file, twin / file.name)


def _build(config: PreTrainedConfig) -> PreTrainedModel:
    """The class that the real model was saved from, so that the twin has the same head or lacks the same one."""
    architecture = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if architecture is not None and isinstance(config, architecture.config_class):
        return from_config(architecture, config, dtype=torch.float32)
    return tiny.auto_class(config).from_config(config, dtype=torch.float32)
