"""Typed messages. On the wire each is a JSON object that names its class, after its length in four bytes."""

import json
import socket
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import TypeVar, dataclass_transform

from pydantic import TypeAdapter

LENGTH_BYTES = 4

_CLASSES: dict[str, type["Message"]] = {}


class WireError(Exception):
    """The other end left, fell silent, or does not speak this protocol."""


class Malformed(WireError):
    """The other end sent something that is not the expected message."""

    def __init__(self) -> None:
        super().__init__("it speaks another protocol")


@dataclass_transform(frozen_default=True)
class Message:
    """The base of all messages. A subclass is a frozen dataclass, and is checked against its annotations on arrival."""

    def __init_subclass__(cls) -> None:
        assert cls.__name__ not in _CLASSES, f"two messages are named {cls.__name__}"
        _CLASSES[cls.__name__] = dataclass(frozen=True)(cls)


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    """The message as JSON."""
    fields = {"type": type(message).__name__, **vars(message)}
    return json.dumps(fields, default=_plain, separators=(",", ":")).encode()


def _plain(value: object) -> object:
    return vars(value) if is_dataclass(value) else str(value)


def decode(data: bytes, expected: type[M]) -> M:
    """The message in `data`. Raises Malformed unless it is a valid `expected`, or of a subclass."""
    try:
        fields = json.loads(data)
        name = fields.pop("type", expected.__name__)  # the first release's greeting names no type
        if issubclass(_CLASSES[name], expected):
            message: M = validator(name).validate_python(fields)
            return message
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise Malformed


@cache
def validator(name: str) -> TypeAdapter:
    """The validator of the message class with this name. Making it imports modules, so a thread may want it early."""
    return TypeAdapter(_CLASSES[name])


def framed(data: bytes) -> bytes:
    """`data` after its length."""
    return len(data).to_bytes(LENGTH_BYTES) + data


def write_message(sock: socket.socket, message: Message) -> None:
    """Sends a message on a blocking Unix socket, for a process with no event loop."""
    sock.sendall(framed(encode(message)))


def read_messages(sock: socket.socket) -> Iterator[Message]:
    """Yields the messages on a blocking Unix socket, until it closes."""
    stream = sock.makefile("rb")
    while header := stream.read(LENGTH_BYTES):
        yield decode(stream.read(int.from_bytes(header)), Message)
