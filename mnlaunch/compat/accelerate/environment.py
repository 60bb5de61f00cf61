"""The variables through which `accelerate launch` hands an FSDP config to its ranks. This imports no library."""

import os


def is_fsdp2_launch() -> bool:
    return os.environ.get("FSDP_VERSION") == "2"


def load_on_every_rank() -> None:
    """By accelerate's default, `from_pretrained` reads the weights on one rank of a node, for accelerate to send on."""
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
