"""Reads a checkpoint's pickles without running code from them. Only known classes of plain data are rebuilt."""

import pickle
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy
import torch

from mnlaunch.findings import Failure, Finding

# A script's schedule may compute its rate with numpy. The first is the function that rebuilds such a number.
_NUMPY_NUMBERS = (numpy.float64().__reduce__()[0], numpy.dtype, numpy.dtypes.Float64DType, numpy.dtypes.Float32DType)


def load_tensors(path: Path | str, classes: Collection[type] = (), mmap: bool = False) -> Any:
    """Reads what `torch.save` wrote, onto the CPU.

    Args:
        classes: What the file may hold besides tensors, numbers, text and containers.
        mmap: Whether to map the tensors rather than read them.
    """
    try:
        with torch.serialization.safe_globals([*_NUMPY_NUMBERS, *classes]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        name = re.search(r"GLOBAL (\S+)", str(error))
        raise Failure(_refusal(path, name[1] if name else "an object that torch does not know")) from None


def load_records(path: Path, names: Collection[str]) -> Any:
    """Reads a plain pickle that may refer only to these classes and functions, each given as "module.name"."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in names:
                raise Failure(_refusal(path, f"{module}.{name}"))
            return super().find_class(module, name)

    with path.open("rb") as file:
        return Restricted(file).load()


def _refusal(path: Path | str, name: str) -> Finding:
    message = f"It holds {name:.200}, and loading that could run code. Nothing of it was run."
    fix = (
        "resume from a checkpoint that you trust. If your script's own optimizer or schedule saves that class, "
        "pass it to torch.serialization.add_safe_globals before training."
    )
    return Finding("checkpoint-damaged", message, fix, file=str(path))
