"""Makes a batch of tokenized rows and their images. The images are opened here, in the loader or in its workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from mnlaunch.data.cells import BadRow
from mnlaunch.data.image_files import ImageSource, checksum_of, open_image, read_content
from mnlaunch.data.image_tokens import ImageInputs
from mnlaunch.data.table import IMAGE_CHECKSUMS, IMAGE_SOURCES, Row
from mnlaunch.findings import Failure, Finding


@dataclass(frozen=True)
class ImageCollator:
    """Gives the batch that the model's processor would: `text_collator`'s padded tokens, and any images' pixels."""

    text_collator: Callable[[list[Row]], dict[str, Any]]
    inputs: ImageInputs

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        batch = self.text_collator(rows)
        images = []
        for row in rows:
            for source, checksum in zip(row.get(IMAGE_SOURCES, ()), row.get(IMAGE_CHECKSUMS, ()), strict=True):
                images.append(_checked_image(ImageSource(**source), checksum))
        if images:
            batch[self.inputs.vision.types_input] = (batch["input_ids"] == self.inputs.token_id).long()
            batch |= self.inputs.pixels_of(images)
        return batch


def _checked_image(source: ImageSource, checksum: int) -> Image.Image:
    """The image, which must still be the one that its row's tokens were counted for."""
    try:
        content = read_content(source)
        if checksum_of(content) == checksum:
            return open_image(content, source.label)
        reason = f"{source.label} has changed since the run began"
    except BadRow as problem:
        reason = str(problem)
    raise _LostImage(f"A row can no longer be trained on: {reason}.")


class _LostImage(Failure):
    """torch raises a loader worker's exception again in the rank, made of one text: the worker's traceback."""

    def __init__(self, text: str) -> None:
        message = text.rpartition(f"{type(self).__name__}: ")[2].strip()
        super().__init__(Finding("input-mismatch", message, "restore it, and run the job again."))
        self.args = (message,)
