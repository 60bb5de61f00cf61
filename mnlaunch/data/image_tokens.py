"""Tokenizes rows that have images, with as many tokens for each image as the model's processor gives it."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from PIL import Image
from transformers import PreTrainedConfig, ProcessorMixin

from mnlaunch.data.accounting import account_for
from mnlaunch.data.cells import BadRow
from mnlaunch.data.formats import Form
from mnlaunch.data.image_files import ImageSource, checksum_of, open_image, read_content
from mnlaunch.data.image_rows import PLACEHOLDER, SLOT, ImageRow
from mnlaunch.data.masks import Expansion
from mnlaunch.data.model import Model
from mnlaunch.data.report import RowFault
from mnlaunch.data.splits import Options
from mnlaunch.data.table import Row
from mnlaunch.data.tokenizing import EXPANSION_KEY, IGNORED, PlacedImage, RowTokenizer, Tokens
from mnlaunch.families.vision import VISION
from mnlaunch.findings import Failure, Finding
from mnlaunch.validation.images import image_refusals

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_MOST_CACHED = 10_000  # sizes of images
_NO_IMAGE = RowFault(
    "data-image-missing",
    "error",
    f"it has {PLACEHOLDER} in its text and no image, while other rows have images",
    "give it its image; or, to train on that word as text, add data-image-missing to dataset_accept.",
)


def limit_pixels(processor: ProcessorMixin, most: int | None) -> None:
    """Applies `image_max_pixels`. A processor that is saved afterwards scales images as they were in training."""
    if most is not None:
        size = processor.image_processor.size
        size.longest_edge = most  # in Qwen's processors, both are areas
        size.shortest_edge = min(size.shortest_edge, most)


class ImageInputs:
    """Turns images into what one model takes, through its processor.

    Attributes:
        vision: The record of the model's family.
        token_id: The token that the model replaces with a piece of an image.
        placeholder: The text that the processor replaces with an image's tokens.
    """

    def __init__(self, processor: ProcessorMixin, config: PreTrainedConfig) -> None:
        self.vision = VISION[config.model_type]
        self.token_id: int = config.image_token_id
        self.placeholder: str = processor.image_token
        self._processor = processor
        self._marker_ids = [getattr(config, key) for key in self.vision.marker_keys]
        self._texts: dict[tuple[int, int], str] = {}

    @classmethod
    def of(cls, model: Model, options: Options) -> "ImageInputs":
        """Raises a Failure if this model, or one of the options, rules images out."""
        if refusals := [refusal for _option, refusal in image_refusals(options, model.config.model_type)]:
            raise Failure(*refusals)
        if model.processor is None:
            message = f"The rows have images, and the processor of {model.config.name_or_path} cannot be loaded."
            fix = (
                "give a model that has its preprocessor_config.json or processor_config.json, and install torchvision."
            )
            raise Failure(Finding("path-missing", message, fix))
        limit_pixels(model.processor, options.get("image_max_pixels"))
        return cls(model.processor, model.config)

    @property
    def identity(self) -> object:
        """Everything about the processor that decides an image's tokens, for a cache key."""
        return self._processor.to_json_string(), self.token_id, self._marker_ids

    @property
    def in_template(self) -> str:
        """What the model's chat template writes for an image. Some processors add the markers themselves."""
        start, end = self._processor.tokenizer.convert_ids_to_tokens(self._marker_ids)
        return start if start == self.placeholder else f"{start}{self.placeholder}{end}"

    def text_of(self, image: Image.Image, label: str) -> str:
        """The text that takes the place of the image's placeholder. It depends only on the image's size."""
        if image.size not in self._texts:
            if len(self._texts) > _MOST_CACHED:
                self._texts.clear()
            try:
                result = self._processor([[image]], [self.placeholder], return_text_replacement_offsets=True)
            except ValueError as problem:
                reason = f"the model's processor refuses {label}, of {image.width} x {image.height} pixels"
                raise BadRow(f"{reason}: {str(problem).rstrip('.'):.150}", "crop it, or remove the row.") from None
            self._texts[image.size] = result["text_replacement_offsets"][0][0]["replacement"]
        return self._texts[image.size]

    def pixels_of(self, images: list[Image.Image]) -> dict[str, Any]:
        """The model's inputs that hold these images, such as `pixel_values`."""
        result = self._processor([images], return_tensors="pt")
        return {name: value for name, value in result.items() if name not in _TEXT_INPUTS}

    def spans_in(self, ids: list[int]) -> list[range]:
        """Where each image lies among these tokens, with the markers around it."""
        spans = []
        position = 0
        for is_image, run in groupby(ids, lambda token: token == self.token_id):
            start, position = position, position + len(list(run))
            if is_image:
                is_opened = ids[start - 1 : start] == self._marker_ids[:1]
                is_closed = ids[position : position + 1] == self._marker_ids[1:]
                spans.append(range(start - 1 if is_opened else start, position + 1 if is_closed else position))
        return spans


class ImageRowTokenizer(RowTokenizer):
    """Tokenizes the rows of a split in which some have images. It opens each, and none of their tokens is trained."""

    def __init__(self, model: Model, options: Options) -> None:
        self.inputs = ImageInputs.of(model, options)
        super().__init__(model, options)
        self._options = options
        self.identity.append(self.inputs.identity)

    def _tokenize(self, form: Form, row: Row) -> Tokens:
        taken = ImageRow(form, row, self._options)
        faults = account_for(form, taken.row, self._standard)
        if taken.has_images:
            tokens = self._with_images(form, taken)
        else:
            tokens = self.tokenize_standard(form, taken.row)
            self._spans_of(tokens, count=0)
            if taken.has_placeholder():
                faults.append(_NO_IMAGE)
        tokens.faults += faults
        return tokens

    def _with_images(self, form: Form, taken: ImageRow) -> Tokens:
        if form == "input_ids":
            raise BadRow("it has images beside its input_ids", "give its text, for the processor to tokenize.")
        sources = taken.place(self.inputs.in_template)
        checksums, texts = zip(*map(self._examine, sources), strict=True)
        expansion = Expansion(self.inputs.placeholder, texts)
        row: Row = taken.with_parts() | {EXPANSION_KEY: expansion}
        if column := taken.plain_column:
            row[column] = expansion.applied_to(row[column].replace(SLOT, self.inputs.in_template))
        tokens = self.tokenize_standard(form, row)

        spans = self._spans_of(tokens, len(sources))
        labels = list(tokens.labels)
        for span in spans:
            labels[span.start : span.stop] = [IGNORED] * len(span)
        images = [PlacedImage(*each) for each in zip(sources, checksums, spans, strict=True)]
        return replace(tokens, labels=labels, images=images, is_text=False)

    def _examine(self, source: ImageSource) -> tuple[int, str]:
        """Opens an image, and returns its checksum and its text."""
        content = read_content(source)
        return checksum_of(content), self.inputs.text_of(open_image(content, source.label), source.label)

    def _spans_of(self, tokens: Tokens, count: int) -> list[range]:
        """Raises BadRow unless the tokens have a place for each of `count` images, and no other."""
        spans = self.inputs.spans_in(tokens.input_ids)
        if len(spans) < count:
            fix = "put images into the user's turns, and use a chat template that renders them."
            raise BadRow(f"the chat template shows {len(spans)} of its {count} images", fix)
        if len(spans) > count:
            raise BadRow("its text has the model's own token for an image, where it has no image", "remove the token.")
        return spans
