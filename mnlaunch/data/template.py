"""Renders a conversation with the model's chat template, and finds out what the template leaves out."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import get_training_chat_template, has_generation_markers
from trl.data_utils import prepare_multimodal_messages

from mnlaunch.data.formats import Message
from mnlaunch.data.report import RowFault
from mnlaunch.findings import Severity

MODEL = "<the model>"  # faults are cached by content, so its name is filled in when they are shown

_MOST_SHAPES = 10_000
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THINK_END = "</think>"
_OTHER_TEMPLATE = "set chat_template_path to a .jinja file or a model whose template renders that"


class UnusableRow(Exception):
    """A fault that leaves the row with no tokens."""

    def __init__(self, fault: RowFault) -> None:
        self.fault = fault


@dataclass(frozen=True)
class Chat:
    """What a chat template is given for one row."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]  # the row's chat_template_kwargs


class _Dialect(NamedTuple):
    """Templates disagree on how a message with a tool call is spelt."""

    empty_content: bool = False  # in place of none
    arguments_as_text: bool = False


class _Marking(NamedTuple):
    """Whether `{% generation %}` marks the assistant's text, and TRL's variant of the template if that takes one."""

    is_marked: bool
    variant: str | None = None


class _Piece(NamedTuple):
    """A part of a conversation that should show in its rendering."""

    name: str
    severity: Severity


# In the order in which they are tried.
_DIALECTS = [
    _Dialect(),
    _Dialect(empty_content=True),
    _Dialect(arguments_as_text=True),
    _Dialect(empty_content=True, arguments_as_text=True),
]
_CALLS = _Piece("its tool calls", "error")
_TEXT_BESIDE_CALL = _Piece("the text that stands beside a tool call", "warning")
_REASONING = _Piece("the reasoning of some of its turns", "warning")
_TOOLS = _Piece("its `tools`", "warning")


class ChatTemplate:
    """A tokenizer's chat template.

    Args:
        tokenizer: The tokenizer that has it.
        masks: Whether to tell the assistant's tokens from the others.
        multimodal: Whether the template takes each content as a list of parts.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, masks: bool, multimodal: bool) -> None:
        self._tokenizer = tokenizer
        self._masks = masks
        self._multimodal = multimodal
        self._by_shape: dict[object, tuple[_Dialect, list[RowFault]]] = {}  # what `_probe` found

    @cached_property
    def _marking(self) -> _Marking:
        if not self._masks:
            return _Marking(is_marked=False)
        try:
            return _Marking(is_marked=True, variant=get_training_chat_template(self._tokenizer))
        except (ValueError, TypeError, TemplateError):  # TRL has none, and tried this one with rows of its own
            return _Marking(is_marked=has_generation_markers(self._tokenizer.get_chat_template()))

    def adapt(self, chat: Chat) -> tuple[Chat, list[RowFault]]:
        """The conversation as this template wants it spelt, and what the template will leave out of it."""
        if not self._tokenizer.chat_template:
            what = f"it is a conversation, and {MODEL} has no chat template, as is usual for a base model"
            fix = "set chat_template_path to a .jinja file, or to a model with a template, such as its instruct model."
            raise UnusableRow(RowFault("chat-template-missing", "error", what, fix))
        shape = _shape(chat)
        if shape not in self._by_shape:
            if len(self._by_shape) > _MOST_SHAPES:
                self._by_shape.clear()
            self._by_shape[shape] = self._probe(chat)
        dialect, faults = self._by_shape[shape]
        return _in_dialect(chat, dialect), faults

    def _probe(self, chat: Chat) -> tuple[_Dialect, list[RowFault]]:
        """Finds the first dialect in which the template renders the tool calls, and what it leaves out in that one.

        It renders a marker in place of each piece, whose own text may come out escaped, or be there by chance.
        """
        marked, pieces = _with_markers(chat)
        left_out: dict[_Dialect, list[_Piece]] = {}
        for dialect in _DIALECTS:
            try:
                text = self._apply(_in_dialect(marked, dialect), tokenize=False)
            except UnusableRow:
                continue
            missing = [piece for marker, piece in pieces.items() if marker not in text]
            left_out[dialect] = list(dict.fromkeys(missing))
            if _CALLS not in missing:
                break
        if not left_out:  # rendering the row itself will say why the template fails
            return _Dialect(empty_content=True), []
        best = min(left_out, key=lambda dialect: _CALLS in left_out[dialect])
        return best, [self._drops(piece) for piece in left_out[best]]

    def _drops(self, piece: _Piece) -> RowFault:
        what = f"the chat template of {MODEL} leaves out {piece.name}"
        fix = f"{_OTHER_TEMPLATE}; or change the rows"
        if piece.severity == "error":
            fix += ", or add data-template-drops to dataset_accept"
        return RowFault("data-template-drops", piece.severity, what, f"{fix}.")

    def prompt_ids(self, chat: Chat, turns: int) -> list[int]:
        """The tokens of the first `turns` messages, and of what the template adds to ask for the next."""
        return self._encode(chat, turns, add_generation_prompt=True)["input_ids"]

    def ids_and_mask(self, chat: Chat) -> tuple[list[int], list[int] | None]:
        """The conversation's tokens, and a mask that is 1 for the assistant's, or None if none was asked for."""
        is_marked = self._marking.is_marked
        encoded = self._encode(chat, return_assistant_tokens_mask=is_marked)
        if is_marked or not self._masks:
            return encoded["input_ids"], encoded.get("assistant_masks")

        spans = self._assistant_spans(chat)
        if not encoded.encodings:  # only a fast tokenizer knows its tokens' characters
            raise self._unmarked()
        mask: list[int] = []
        for left, right in encoded.encodings[0].offsets:
            mask.append(any(start < right and left < end for start, end in spans))
        return encoded["input_ids"], mask

    def _assistant_spans(self, chat: Chat) -> list[tuple[int, int]]:
        """For a template with no marks: the characters by which each of the assistant's turns extends the text."""
        full = self._apply(chat, tokenize=False)
        spans = []
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            before = self._apply(chat, index, tokenize=False, add_generation_prompt=True) if index else ""
            after = self._apply(chat, index + 1, tokenize=False)
            if not full.startswith(after) or not after.startswith(before):
                raise self._unmarked()
            spans.append((len(before), len(after)))
        return spans

    def _unmarked(self) -> UnusableRow:
        what = f"assistant_only_loss is set, and the chat template of {MODEL} does not mark the assistant's turns"
        fix = "set chat_template_path to a copy with {% generation %}...{% endgeneration %} around those turns."
        return UnusableRow(RowFault("chat-template-unmarked", "error", what, fix))

    def _encode(self, chat: Chat, turns: int | None = None, **options: bool) -> Any:
        return self._apply(chat, turns, return_dict=True, tokenizer_kwargs={"verbose": False}, **options)

    def _apply(self, chat: Chat, turns: int | None = None, **options: object) -> Any:
        """Calls `apply_chat_template` on the first `turns` messages, or on all. Raises UnusableRow if that fails."""
        messages = chat.messages[:turns]
        settings = {"chat_template": self._marking.variant, "tools": chat.tools or None, **chat.options, **options}
        try:
            if self._multimodal:
                messages = prepare_multimodal_messages(messages)
            return self._tokenizer.apply_chat_template(messages, **settings)
        except Exception as problem:  # a template is a program, and can raise anything
            reason = str(problem).partition("\n")[0].rstrip(".")
            what = f"the chat template of {MODEL} fails on it: {reason:.200}"
            raise UnusableRow(
                RowFault("data-invalid", "error", what, f"correct the row, or {_OTHER_TEMPLATE}.")
            ) from None


def _in_dialect(chat: Chat, dialect: _Dialect) -> Chat:
    if dialect == _Dialect():
        return chat
    messages = []
    for message in chat.messages:
        message = {"content": "", **message} if dialect.empty_content else dict(message)
        if dialect.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        messages.append(message)
    return Chat(messages, chat.tools, chat.options)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def _shape(chat: Chat) -> object:
    """What a template's branches can be expected to depend on. Conversations of one shape are probed once."""
    turns = []
    for message in chat.messages:
        content = message.get("content")
        kind: object = type(content)
        if isinstance(content, str):
            kind = (bool(content.strip()), _THINK_END in content)
        filled = tuple(key for key, value in message.items() if value)
        turns.append((message["role"], kind, filled, len(message.get("tool_calls", ()))))
    return tuple(turns), bool(chat.tools), repr(chat.options)


def _with_markers(chat: Chat) -> tuple[Chat, dict[str, _Piece]]:
    """The conversation with a unique word in place of each piece, and the piece that each word stands for."""
    pieces: dict[str, _Piece] = {}

    def mark(piece: _Piece) -> str:
        marker = f"marker{len(pieces)}x"
        pieces[marker] = piece
        return marker

    messages = [_marked_message(message, mark) for message in chat.messages]
    tools = chat.tools
    if tools:
        tools = [_renamed_tool(tools[0], mark(_TOOLS)), *tools[1:]]
    return Chat(messages, tools, chat.options), pieces


def _marked_message(given: Message, mark: Callable[[_Piece], str]) -> Message:
    message = dict(given)
    text = _Piece(f"the text of a message with the role {given['role']:.40}", "error")
    if given.get("tool_calls"):
        text = _TEXT_BESIDE_CALL
        message["tool_calls"] = []
        for call in given["tool_calls"]:
            function = {"name": mark(_CALLS), "arguments": {"key": mark(_CALLS)}}
            message["tool_calls"].append(call | {"function": function})

    content = given.get("content")
    if isinstance(content, str) and content.strip():
        thought = f"<think>{mark(_REASONING)}{_THINK_END}" if _THINK_END in content else ""
        message["content"] = thought + mark(text)
    elif isinstance(content, list):
        message["content"] = []
        for part in content:
            if isinstance(part, dict) and part.get("text"):
                part = part | {"text": mark(text)}
            message["content"].append(part)

    reasoning_keys = [key for key in _REASONING_KEYS if given.get(key)]
    if reasoning_keys:
        message |= dict.fromkeys(reasoning_keys, mark(_REASONING))
    return message


def _renamed_tool(tool: object, name: str) -> Any:
    if not isinstance(tool, dict):
        return tool
    if isinstance(tool.get("function"), dict):
        return tool | {"function": tool["function"] | {"name": name}}
    return tool | {"name": name}
