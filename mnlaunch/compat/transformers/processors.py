"""Loads a multimodal model's processor on a machine without torchvision.

transformers has image processors on Pillow too. Its video processors all need torchvision, and a processor such as
Qwen's does not load without one, even if it never sees a video.
"""

import copy
from typing import Any

from transformers import AutoProcessor, ProcessorMixin, video_processing_utils
from transformers.utils import is_torchvision_available

from mnlaunch.compat.targets import Target

_EXPORTS = Target("transformers.processing_utils:transformers_module")
# A release that lacks this base class, which has no backend, needs torchvision.
_VideoProcessor: Any = getattr(video_processing_utils, "VideoProcessorMixin", object)


class _StoredVideoProcessor(_VideoProcessor):
    """Processes nothing. It keeps the real one's settings, so that a saved processor is complete."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._settings)


def load(name: str, **hub_options: Any) -> ProcessorMixin:
    """As `AutoProcessor.from_pretrained`, which gives a tokenizer for a model that has no processor."""
    try:
        return AutoProcessor.from_pretrained(name, **hub_options)
    except (ValueError, ImportError) as problem:
        if is_torchvision_available() or "torchvision" not in str(problem).lower() or _VideoProcessor is object:
            raise
    # A processor looks that class up by name among transformers' exports, and without torchvision it is not there.
    _EXPORTS.get().VideoProcessorMixin = _VideoProcessor
    settings, _ = _VideoProcessor.get_video_processor_dict(name, **hub_options)
    processor = AutoProcessor.from_pretrained(name, video_processor=_StoredVideoProcessor(settings), **hub_options)
    # The parts that load before it take it for a setting of their own, and would try to save it.
    processor.tokenizer.init_kwargs.pop("video_processor", None)
    vars(processor.image_processor).pop("video_processor", None)
    return processor
