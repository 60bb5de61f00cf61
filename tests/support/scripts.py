"""Runs a user's script on the pool's ranks."""

import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "training/scripts"


def as_script(argv, path):
    """What a rank does for `script:`, undone afterwards because the pool's ranks live on."""
    from deepspeed import DeepSpeedEngine
    from transformers import Trainer

    from mnlaunch.training import user_script

    partition, before = DeepSpeedEngine._apply_autotp_partitioning, (sys.argv, list(sys.path))
    try:
        user_script.run(path, argv)
    finally:
        Trainer.__new__ = staticmethod(lambda kind, *_, **__: object.__new__(kind))
        DeepSpeedEngine._apply_autotp_partitioning = partition
        sys.argv, sys.path = before
