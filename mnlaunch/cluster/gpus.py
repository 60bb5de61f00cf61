"""This node's GPUs, found without importing torch."""

from collections.abc import Mapping


def visible_gpu_count(environ: Mapping[str, str]) -> int:
    return len([device for device in environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device])
