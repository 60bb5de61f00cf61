"""Holds tensors once for all ranks of a node, in a file that each of them maps."""

import shutil
import tempfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from mnlaunch.findings import Failure, Finding
from mnlaunch.training.mesh import Mesh

_ALIGNMENT = 64  # bytes, as torch's own allocator


def share_on_nodes(
    tensors: Iterable[Tensor], size: int, mesh: Mesh, ranks: Collection[int], fallback: Path
) -> list[Tensor]:
    """A collective that gives `ranks` the tensors on the CPU. A rank that edits one gets its own copy of those pages.

    The file is deleted at once, so it lasts as long as its tensors, and nothing is left if the run is killed.

    Args:
        tensors: The same on every rank. Making each may be a collective, and only one is held at a time.
        size: Their bytes.
        ranks: Those that want them. The others get an empty list.
        fallback: The file's folder, if the node's temporary folder has no room.
    """
    on_this_node = [rank for rank in ranks if rank in mesh.node_ranks]
    writer = min(on_this_node, default=None)
    with ExitStack() as stack:
        file = stack.enter_context(_new_file(size, fallback)) if mesh.rank == writer else None
        places = []
        end = 0
        for tensor in tensors:
            places.append((end, tensor.shape, tensor.dtype))
            if file:
                _write(file, end, tensor)
            end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        if file:
            _write(file, end, torch.zeros(1))  # the file then has its full length, even if it holds nothing
        paths = mesh.gather(file.name if file else None)
        shared = []
        if writer is not None and mesh.rank in ranks:
            content = torch.from_file(paths[writer], shared=False, size=end + 1, dtype=torch.uint8)
            shared = [_tensor_at(content, *place) for place in places]
        mesh.barrier()
    return shared


def _new_file(size: int, fallback: Path) -> IO[bytes]:
    folder = Path(tempfile.gettempdir())
    if shutil.disk_usage(folder).free < 2 * size:
        folder = fallback
        folder.mkdir(parents=True, exist_ok=True)
    return tempfile.NamedTemporaryFile(dir=folder, prefix=".weights-")


def _write(file: IO[bytes], offset: int, tensor: Tensor) -> None:
    try:
        file.seek(offset)
        file.write(bytes_of(tensor))
        file.flush()
    except OSError as problem:
        message = f"The script uses the model's full weights, and {file.name} cannot hold them: {problem.strerror}."
        raise Failure(Finding("save-failed", message, "set TMPDIR under `env` to a folder with room.")) from problem


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's content on the host. It is no copy if the tensor is there already."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _tensor_at(content: Tensor, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """It gets a storage of its own. Views of one storage would be saved as tied weights."""
    if not shape.numel():
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(content.numpy(), dtype=dtype, count=shape.numel(), offset=offset).view(shape)
