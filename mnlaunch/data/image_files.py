"""Finds and opens one image of a row: a file, or bytes that the row holds. Nothing is ever fetched."""

import base64
import binascii
import io
import os
import re
import stat
import warnings
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import xxhash
from PIL import Image, ImageOps

from mnlaunch.data.cells import BadRow

MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000

# Pillow knows more, and runs another program for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_URL = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")  # of JPEG, PNG, GIF and WebP
_LONGEST_PATH = 4096
_REPLACE = "replace the image, or remove the row."


class ImageSource(NamedTuple):
    """Where an image is: in the file with this absolute path, or else in `content`."""

    file: str | None = None
    content: bytes | None = None

    @property
    def label(self) -> str:
        """Its name in a message about its row."""
        return f"its image {self.file:.300}" if self.file else "an image that it holds"


def source_of(value: object, folder: str) -> ImageSource:
    """Reads a path, a data URL, base64, bytes, or the mapping in which `datasets` stores an image.

    Args:
        value: What the row has for one image.
        folder: Where a relative path starts.
    """
    if isinstance(value, dict) and value.get("bytes"):
        value = value["bytes"]
        if isinstance(value, str):
            return _decoded(value)
    elif isinstance(value, dict):
        value = value.get("path") or value.get("url") or value
    if isinstance(value, bytes):
        return ImageSource(content=value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadRow(f"it has {value!r:.60} for an image", "give a path, or the image's bytes.")

    text = value.strip()
    if _DATA_URL.match(text) or text.startswith(_BASE64_STARTS) or len(text) > _LONGEST_PATH:
        return _decoded(text)
    if url := _URL.match(text):
        if url[1].lower() != "file":  # the rest of a URL may hold a secret, so it is not shown
            reason = f"one of its images is a URL ({url[1]:.20}), and nothing is fetched for a row"
            raise BadRow(reason, "download the images, and give their paths.")
        text = unquote(text[url.end() :])
    path = os.path.join(folder, os.path.expanduser(text))
    if "\\" in text and not os.path.lexists(path):  # written on Windows
        path = os.path.join(folder, text.replace("\\", "/"))
    return ImageSource(file=os.path.join(os.getcwd(), path))


def _decoded(text: str) -> ImageSource:
    encoded = "".join(_DATA_URL.sub("", text, count=1).split())
    try:
        return ImageSource(content=base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True))
    except (binascii.Error, ValueError):
        raise BadRow("an image that it holds is not valid base64", _REPLACE) from None


def as_data_url(content: bytes) -> str:
    """The bytes as a text that `source_of` reads."""
    return f"data:;base64,{base64.b64encode(content).decode()}"


def read_content(source: ImageSource) -> bytes:
    """The image's bytes, as a file has them. Raises BadRow if they cannot be read."""
    content = source.content or b""
    if source.file:
        try:
            if not stat.S_ISREG(os.stat(source.file).st_mode):  # reading a pipe would never end
                raise BadRow(f"{source.label} is not a file", "give the path of one image.")
            with open(source.file, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as problem:
            fix = "correct the path. A relative one starts at the data file's folder, or at dataset_image_folder."
            raise BadRow(f"{source.label} cannot be read: {getattr(problem, 'strerror', problem)}", fix) from None
    if len(content) > MAX_BYTES:
        raise BadRow(f"{source.label} has more than the limit of {MAX_BYTES >> 20} MiB", "scale it down.")
    return content


def checksum_of(content: bytes) -> int:
    """A hash that fits a signed 64-bit column."""
    return xxhash.xxh3_64_intdigest(content) >> 1


def open_image(content: bytes, label: str) -> Image.Image:
    """Decodes all of an image, upright and in RGB, as a viewer shows it. Raises BadRow if that fails."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=formats) as image:
            _check_header(image, label)
            return _in_rgb(ImageOps.exif_transpose(image))
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise _too_large(label) from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"{label} is in none of the formats {', '.join(formats)}", _REPLACE) from None
    except Exception as problem:  # each of Pillow's decoders fails in its own way
        raise BadRow(f"{label} is damaged: {str(problem).rstrip('.'):.100}", _REPLACE) from None


def _check_header(image: Image.Image, label: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(label)
    if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG with its previews
        raise BadRow(f"{label} has several frames or pages", "save each that is to be seen as an image of its own.")
    if image.mode in ("I", "F"):
        raise BadRow(f"{label} has 32-bit pixels, whose range is not known", "save it with 8 or 16 bits a channel.")


def _too_large(label: str) -> BadRow:
    return BadRow(f"{label} has more than the limit of {MAX_PIXELS:,} pixels", "scale it down.")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would turn every value above 255 white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # on white, as transformers shows it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
