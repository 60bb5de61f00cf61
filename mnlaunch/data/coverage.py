"""Finds what a chat template leaves out of a conversation.

There are two checks. Markers in place of the texts show which pieces the template has no place for, even where a text
is in the rendering by chance. A search for the row's own texts shows what it drops for any other reason.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from mnlaunch.data.cells import PROSE
from mnlaunch.data.chat import REASONING_KEYS, Chat, Message, TextKind, texts_of, with_texts

_MARKER = re.compile(r"marker\d+x")
_WORD = re.compile(r"\w+")
_REACH = 2000  # characters after one text, within which the next is expected
# These link the messages, or are checked by markers.
_STANDARD_KEYS = {"role", "content", "tool_calls", "tool_call_id", "id", "type", *REASONING_KEYS}
_TEXT_KEYS = re.compile(
    r"(.*_)?(text|value|content|message|refusal|thought|analysis|rationale|answer|response|result|output|plan)s?", re.I
)
_METADATA_KEYS = re.compile(r"name|meta(data)?|headers?|source|model|country|state|language", re.I)


class Piece(NamedTuple):
    """A part of a conversation that should show in its rendering. `name` continues "the template leaves out"."""

    name: str
    is_metadata: bool = False


CALLS = Piece("its tool calls")
TOOLS = Piece("its `tools`")
REASONING = Piece("the reasoning of some of its turns")
TEXT_BESIDE_CALL = Piece("the text that stands beside a tool call")


def _piece_of(message: Message, kind: TextKind) -> Piece:
    if kind == "reasoning":
        return REASONING
    if message.get("tool_calls"):
        return TEXT_BESIDE_CALL
    return role_piece(message["role"])


def role_piece(role: str) -> Piece:
    return Piece(f"the text of a message with the role {role:.40}")


def shape_of(chat: Chat) -> object:
    """What a template's branches can be expected to depend on. Conversations of one shape are probed once."""
    turns = []
    for message in chat.messages:
        filled = tuple(key for key, value in message.items() if value)
        kinds = tuple(kind for _text, kind in texts_of(message))
        ids = [str(call.get("id")) for call in message.get("tool_calls", ())]
        ids.append(str(message.get("tool_call_id")))
        id_shapes = tuple((len(each), each.isalnum()) for each in ids)
        turns.append((message["role"], type(message.get("content")), filled, kinds, id_shapes))
    return tuple(turns), len(chat.tools or ()), repr(chat.options)


class MarkedChat:
    """A conversation with a unique word in place of each piece, whose own text may come out escaped.

    Attributes:
        chat: That conversation.
    """

    def __init__(self, given: Chat) -> None:
        self._pieces: dict[str, Piece] = {}
        messages = [self._marked_message(message) for message in given.messages]
        tools = [self._marked_tool(tool) for tool in given.tools] if given.tools else given.tools
        self.chat = Chat(messages, tools, given.options)

    def left_out(self, rendering: str) -> list[Piece]:
        """The pieces whose markers are not in a rendering of `chat`."""
        found = set(_MARKER.findall(rendering))
        return list(dict.fromkeys(piece for marker, piece in self._pieces.items() if marker not in found))

    @staticmethod
    def has_python_arguments(rendering: str) -> bool:
        """Whether the template has printed a call's arguments as Python does, since it expects JSON text."""
        return "{'key': 'marker" in rendering

    def _mark(self, piece: Piece) -> str:
        marker = f"marker{len(self._pieces)}x"
        self._pieces[marker] = piece
        return marker

    def _marked_message(self, given: Message) -> Message:
        message = with_texts(given, lambda _text, kind: self._mark(_piece_of(given, kind)))
        if given.get("tool_calls"):
            message["tool_calls"] = []
            for call in given["tool_calls"]:
                name = self._mark(CALLS)
                marked = call | {"function": {"name": name, "arguments": {"key": self._mark(CALLS)}}}
                message["tool_calls"].append(marked)
        return message

    def _marked_tool(self, tool: object) -> Any:
        if not isinstance(tool, dict):
            return tool
        if isinstance(tool.get("function"), dict):
            return tool | {"function": tool["function"] | {"name": self._mark(TOOLS)}}
        return tool | {"name": self._mark(TOOLS)}


def missing_pieces(chat: Chat, rendering: str, known: list[Piece]) -> list[Piece]:
    """The `known` pieces, and the others of which a text is not in the conversation's rendering."""
    missing = list(known)
    search = _Search(rendering)
    for text, piece in _all_texts(chat):
        if piece not in missing and not search.finds(text):
            missing.append(piece)
    return missing


def _all_texts(chat: Chat) -> Iterator[tuple[str, Piece]]:
    """Each text in a conversation, under whichever key it stands."""
    for tool in chat.tools or ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict):
            yield from ((text, TOOLS) for text in _strings_in(function.get("description")))
    for message in chat.messages:
        for text, kind in texts_of(message):
            yield text, _piece_of(message, kind)
        for key in REASONING_KEYS:
            if not isinstance(message.get(key), str):
                yield from ((text, REASONING) for text in _strings_in(message.get(key)))
        if _has_structured_content(message):
            yield from ((text, role_piece(message["role"])) for text in _strings_in(message["content"]))
        for call in message.get("tool_calls", ()):
            if isinstance(call["function"]["arguments"], dict):
                yield from ((text, CALLS) for text in _strings_in(call["function"]["arguments"]))
        yield from _texts_under_other_keys(message)


def _texts_under_other_keys(message: Message) -> Iterator[tuple[str, Piece]]:
    for key, value in message.items():
        if key in _STANDARD_KEYS or (key == "name" and message["role"] == "tool"):
            continue
        for text in _strings_in(value):
            is_prose = PROSE.search(text) and not _METADATA_KEYS.fullmatch(key)
            is_metadata = not is_prose and not _TEXT_KEYS.fullmatch(key)
            yield text, Piece(f"the `{key:.40}` of a message", is_metadata)


def _has_structured_content(message: Message) -> bool:
    return bool(message.get("content")) and isinstance(message["content"], list | dict)


def _strings_in(value: object) -> Iterator[str]:
    """The strings at any depth of a value, without the names of its parts' types."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str) and item.strip():
            yield item.strip()
        elif isinstance(item, dict):
            pending += [inner for key, inner in item.items() if key != "type"]
        elif isinstance(item, list):
            pending += item


def has_python_content(chat: Chat, rendering: str) -> bool:
    """Whether the template has printed a content that is a list or a mapping as Python does."""
    for message in filter(_has_structured_content, chat.messages):
        printed = repr(message["content"])
        if printed != json.dumps(message["content"], default=str):  # a list of numbers reads the same
            return printed in rendering
    return False


class _Search:
    """Looks for a conversation's texts in its rendering, in time that is linear in its length."""

    def __init__(self, rendering: str) -> None:
        self._rendering = rendering
        self._position = 0

    def finds(self, text: str) -> bool:
        """Whether the text is there. A template may have quoted it, or changed its white space."""
        start = self._rendering.find(text, self._position, self._position + _REACH + len(text))
        if start >= 0:
            self._position = start + len(text)
            return True
        if self._words.issuperset(_WORD.findall(text)):
            return True
        spellings = (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1])
        return any(spelling in self._rendering for spelling in spellings)

    @cached_property
    def _words(self) -> set[str]:
        unescaped = re.sub(r"\\[nrt]", " ", self._rendering)
        return {*_WORD.findall(self._rendering), *_WORD.findall(unescaped)}
