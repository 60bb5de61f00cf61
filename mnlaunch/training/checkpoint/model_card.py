"""Tells the README.md that a trainer wrote from one that is the user's, which is never replaced.

A generated card ends with a comment that holds the checksum of its text. An edit makes it the user's.
"""

import functools
from pathlib import Path
from typing import Any

import xxhash
from transformers import Trainer

NAME = "README.md"
_MARK = b"\n<!-- Generated. mnlaunch replaces this file until it is edited: "


def _signed(text: bytes) -> bytes:
    return text + _MARK + xxhash.xxh3_64_hexdigest(text).encode() + b" -->\n"


def generated_text(folder: Path) -> bytes | None:
    """The folder's generated card without its last comment, which is empty if it has none. None for a user's file."""
    path = folder / NAME
    if path.is_symlink():
        return None
    content = path.read_bytes() if path.exists() else b""
    text = content.rpartition(_MARK)[0]
    return text if content in (b"", _signed(text)) else None


def sign(folder: Path) -> None:
    """Marks the card that has just been written there as a generated one."""
    path = folder / NAME
    if path.exists():
        path.write_bytes(_signed(path.read_bytes()))


def spare_users_card(trainer: Trainer) -> None:
    """Wraps a trainer's `create_model_card`, which TRL calls at every checkpoint.

    The mixin cannot override it, since TRL's own comes first among a trainer's bases.
    """
    create = trainer.create_model_card

    @functools.wraps(create)
    def create_unless_users(*positional: Any, **named: Any) -> None:
        folder = Path(trainer.args.output_dir)
        if trainer.args.process_index != 0:  # it writes nothing there
            create(*positional, **named)
        elif generated_text(folder) is not None:
            create(*positional, **named)
            if generated_text(folder) is None:
                sign(folder)

    trainer.create_model_card = create_unless_users
