"""Takes the images out of a standard row, from wherever it has them, and marks the place of each in its text.

A row has its images in an `image` or `images` column, or in parts of its messages. A column's images go to the parts
that have none of their own, and to each `<image>` in the text. If there are neither, they open the user's first turn.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from mnlaunch.data.cells import BadRow, parsed, plain_name
from mnlaunch.data.formats import Form
from mnlaunch.data.image_files import ImageSource, source_of
from mnlaunch.data.messages import Message, first_of, kind_of_part, standard_messages
from mnlaunch.data.splits import Options
from mnlaunch.data.table import DATA_FILE_KEY, IMAGE_COLUMNS, Row
from mnlaunch.job.option_types import as_list

MOST_IMAGES = 1000  # of one row
PLACEHOLDER = "<image>"  # as LLaVA and LLaMA-Factory write it
SLOT = "\ufdd0"  # stands for an image's part in a text. Unicode keeps this code point for such uses.

_IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "bytes", "source")
_OTHER_KEYS = ("type", "index", "detail", "cache_control", "media_type", "mime_type")
_FILE_NAMES = ("file_name", "file_names")  # in the metadata file of a folder of images, as `datasets` lays one out
_ABOUT_THE_IMAGE = re.compile(r"(image|img)_(url|path|file)s?")
_FROM_COLUMN = object()


class ImageRow:
    """A standard row, taken apart.

    Args:
        form: The row's.
        given: The row. Under DATA_FILE_KEY it may have the file that it is from.
        options: The job's, for dataset_image_folder and dataset_text_field.

    Attributes:
        plain_column: In a row without messages, the column whose text may show an image.
        row: The row without its images. Where a message had an image's part, its text has a SLOT.
    """

    def __init__(self, form: Form, given: Row, options: Options) -> None:
        self.row = dict(given)
        self._form = form
        self.plain_column: str | None = None
        if form == "text":
            self.plain_column = options.get("dataset_text_field", "text")
        elif form == "prompt and completion" and isinstance(given["prompt"], str):
            self.plain_column = "prompt"
        data_file = self.row.pop(DATA_FILE_KEY, None) or ""
        folder = options.get("dataset_image_folder")
        self._folder = os.path.expanduser(folder) if folder else _folder_of(data_file)
        self._column = self._take_column(is_metadata_file=os.path.basename(data_file).startswith("metadata."))
        self._parts: list[object] = []  # for each SLOT: its image, an index into the column, or _FROM_COLUMN
        for name in self._conversations():
            self.row[name] = self._without_parts(self.row[name], name)
        if len(self._column) > MOST_IMAGES or len(self._parts) > MOST_IMAGES:
            raise BadRow(f"it has more than the limit of {MOST_IMAGES:,} images", "split it into several rows.")
        if self.has_images:
            self.row = {name: value for name, value in self.row.items() if not _is_about_the_image(name)}

    @property
    def has_images(self) -> bool:
        return bool(self._column or self._parts)

    def sources(self) -> Iterator[ImageSource]:
        """All its images, in any order."""
        for value in (*self._column, *self._parts):
            if not _is_open(value):
                yield source_of(value, self._folder)

    def has_placeholder(self) -> bool:
        """Whether it asks about an image, by `<image>` in a text that is not the assistant's."""
        return any(PLACEHOLDER in holder[key] for holder, key, is_answer in self._texts() if not is_answer)

    def place(self, model_placeholder: str) -> list[ImageSource]:
        """Gives each image a SLOT in `row`, and returns the images in that order.

        Args:
            model_placeholder: What the model's own template writes for an image. It counts as `<image>` does.
        """
        typed = f"{re.escape(model_placeholder)}|{PLACEHOLDER}"
        parts = iter(self._parts)
        places: list[object] = []
        for holder, key, is_answer in self._texts():
            marks = re.compile(SLOT if is_answer else f"{SLOT}|{typed}")
            for mark in marks.findall(holder[key]):
                places.append(next(parts, _FROM_COLUMN) if mark == SLOT else _FROM_COLUMN)
            holder[key] = marks.sub(SLOT, holder[key])
        if not places and (question := self._first_question()):
            question["content"] = SLOT * len(self._column) + question["content"]
            places = [_FROM_COLUMN] * len(self._column)
        return [source_of(value, self._folder) for value in self._filled(places)]

    def _filled(self, places: list[object]) -> list[object]:
        """The image of each place. Raises BadRow unless the places take each of the column's images once."""
        open_places = [place for place in places if _is_open(place)]
        if len(open_places) != len(self._column):
            reason = f"it has {_counted(len(self._column), 'image')} for {_counted(len(open_places), 'placeholder')}"
            raise BadRow(reason, f"write {PLACEHOLDER}, or an image's part, once for each image of its column.")
        order = [place if isinstance(place, int) else number for number, place in enumerate(open_places)]
        if sorted(order) != list(range(len(order))):
            raise BadRow("the `index` of its parts does not name each of its images once", "count them from 0.")
        images = (self._column[index] for index in order)
        return [next(images) if _is_open(place) else place for place in places]

    def _take_column(self, is_metadata_file: bool) -> list[object]:
        names = (*IMAGE_COLUMNS, *_FILE_NAMES) if is_metadata_file else IMAGE_COLUMNS
        filled = []
        for name in [name for name in self.row if plain_name(name) in names]:
            images = [image for image in as_list(parsed(self.row.pop(name))) if not _is_blank(image)]
            if images and images not in filled:
                filled.append(images)
        if len(filled) > 1:
            fix = "keep one, with `columns` in an entry of `datasets`."
            raise BadRow("it has two columns with different images", fix)
        return filled[0] if filled else []

    def _without_parts(self, messages: list[Message], name: str) -> list[Message]:
        count = len(self._parts)
        changed = []
        for message in messages:
            if isinstance(message.get("content"), list | dict) and any(map(_is_image, as_list(message["content"]))):
                message = message | {"content": [self._as_text(part) for part in as_list(message["content"])]}
            changed.append(dict(message))
        return standard_messages(changed, name) if len(self._parts) > count else changed

    def _as_text(self, part: Any) -> object:
        """A text part with a SLOT in place of an image's part. Any other part stays as it is."""
        if not _is_image(part):
            return part
        filled = {key: value for key, value in part.items() if not _is_blank(value)}
        if unknown := sorted(filled.keys() - {*_SOURCE_KEYS, *_OTHER_KEYS}):
            fix = "remove it. Text needs a part of its own, and image_max_pixels limits the size of all images."
            raise BadRow(f"an image's part has the key {unknown[0]:.40}, which would be ignored", fix)
        self._parts.append(_image_in(filled))
        return {"type": "text", "text": SLOT}

    def _conversations(self) -> list[str]:
        """The columns that hold messages."""
        if self._form == "messages":
            return ["messages"]
        if self._form == "preference messages":
            return ["prompt", "chosen", "rejected"]
        if self._form == "prompt and completion" and not self.plain_column:
            return ["prompt", "completion"]
        return []

    def _texts(self) -> Iterator[tuple[dict[str, Any], str, bool]]:
        """Each text that may show an image: the mapping that has it, its key, and whether it is an answer."""
        for name in self._conversations():
            for message in self.row[name]:
                if isinstance(message.get("content"), str):
                    yield message, "content", message["role"] == "assistant"
        if self.plain_column:
            yield self.row, self.plain_column, False

    def _first_question(self) -> Message | None:
        for name in self._conversations():
            for message in self.row[name]:
                if message["role"] == "user" and isinstance(message.get("content"), str):
                    return message
        return None

    def with_parts(self) -> Row:
        """The row, once `place` has run, with a part for each image of a message, as chat templates take it."""
        row = dict(self.row)
        for name in self._conversations():
            row[name] = [_with_parts(message) for message in row[name]]
        return row


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str) or SLOT not in content:
        return message
    parts = []
    for piece in filter(None, re.split(f"({SLOT})", content)):
        # Without the key "image", TRL would look for the image itself.
        parts.append({"type": "image", "image": ""} if piece == SLOT else {"type": "text", "text": piece})
    return message | {"content": parts}


def _image_in(part: dict[str, Any]) -> object:
    """What an image's part says of its image: the image, its index in the row's column, or nothing."""
    key = first_of(_SOURCE_KEYS, part)
    if key is None:
        return part["index"] if type(part.get("index")) is int else _FROM_COLUMN
    image = part[key]
    if key in ("base64", "bytes"):
        return {"bytes": image}
    if isinstance(image, dict) and image.get("data"):  # Anthropic's `source`
        return {"bytes": image["data"]}
    return image


def _is_open(place: object) -> bool:
    """Whether an image's place has no image of its own, and so takes one of the column's."""
    return place is _FROM_COLUMN or type(place) is int


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and kind_of_part(part) in _IMAGE_PARTS


def _is_blank(value: object) -> bool:
    """Whether it stands for no image: a null, an empty cell, or the NaN that pandas writes for one."""
    if isinstance(value, dict):
        return all(item is None for item in value.values())
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _is_about_the_image(name: str) -> bool:
    """Whether a column only says where the row's image came from."""
    return bool(_ABOUT_THE_IMAGE.fullmatch(plain_name(name)))


def _folder_of(data_file: str) -> str:
    """A data set that `datasets` has opened is named by its folder, or by its name on the hub."""
    if os.path.isdir(data_file):
        return data_file
    folder = os.path.dirname(data_file)
    return folder if os.path.isdir(folder) else ""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
