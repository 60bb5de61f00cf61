"""What the `.metadata` pickle of a distributed checkpoint holds, by the names in the file."""

import torch

_RECORDS = (
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorStorageMetadata",
    "ChunkStorageMetadata",
    "TensorProperties",
    "_MEM_FORMAT_ENCODING",
)

# None of these has a side effect when it is called.
PICKLED_NAMES = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in _RECORDS),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
    *(str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)),
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",  # under Python 3.13
}
