"""What the libraries need before and after a fork of a process that has imported them. This imports none of them."""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any
from unittest import mock

from mnlaunch.compat.targets import Target

_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED

_CONVERSION_MAPPING = Target("transformers.conversion_mapping:get_checkpoint_conversion_mapping", "model_type")
_MUON = "deepspeed.runtime.zero.muon.original_muon"


def cuda_is_initialised() -> bool:
    """Whether this process can no longer fork ranks.

    The driver is asked too: `cuInit` alone spoils a fork, and torch knows nothing of another library's call.
    """
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return True
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
    return False


def warm_up() -> None:
    """Does once what each fork would repeat. A library that has changed is left to the ranks' start-up check."""
    if "transformers.conversion_mapping" in sys.modules and not _CONVERSION_MAPPING.problem():
        _CONVERSION_MAPPING.get()("llama")  # compiles a thousand patterns, whatever the model
    if "deepspeed" in sys.modules and "transformers" in sys.modules:
        _import_muon()


def _import_muon() -> None:
    """Imports DeepSpeed's Muon, with its `torch.compile` decorators put off until their first call.

    ZeRO imports it for any optimizer. Those decorators load Inductor, which costs every rank a second of CPU time at
    every start and restart.
    """
    import torch

    stock_compile = torch.compile

    def compile_at_first_call(function: Callable[..., Any] | None = None, **options: Any) -> Any:
        if function is None:  # used as @torch.compile(...)
            return partial(compile_at_first_call, **options)
        compiled = cache(lambda: stock_compile(function, **options))
        return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))

    with mock.patch.object(torch, "compile", compile_at_first_call), contextlib.suppress(ImportError):
        importlib.import_module(_MUON)


def reseed() -> None:
    """Seeds the libraries' generators anew, or all forks would draw the same numbers.

    Python's own generator sees to itself.
    """
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if generator := getattr(sys.modules.get("datasets.fingerprint"), "fingerprint_rng", None):
        generator.seed()  # it names the cache file of a transform that cannot be hashed
