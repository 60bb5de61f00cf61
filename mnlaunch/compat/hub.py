"""Settings of huggingface_hub that it has no call to change: offline mode, and what uploads leave out.

It and datasets read HF_HUB_OFFLINE on import.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


def go_offline() -> None:
    """From now on, no library in this process asks the hub."""
    from huggingface_hub import constants

    os.environ["HF_HUB_OFFLINE"] = "1"  # for libraries that are yet to be imported, and for PEFT
    constants.HF_HUB_OFFLINE = True
    if "datasets" in sys.modules and "HF_DATASETS_OFFLINE" not in os.environ:
        from datasets import config

        config.HF_HUB_OFFLINE = True
        config.HF_DATASETS_OFFLINE = True


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


@contextmanager
def cache_only() -> Iterator[None]:
    """Inside, huggingface_hub answers from its cache or raises."""
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def never_upload(patterns: Iterable[str]) -> None:
    """From now on, this process's uploads of a folder leave out the paths in it that match."""
    from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS

    DEFAULT_IGNORE_PATTERNS.extend(pattern for pattern in patterns if pattern not in DEFAULT_IGNORE_PATTERNS)
