"""A conversation as a chat template is given it, and the texts that its messages hold."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Message = dict[str, Any]
TextKind = Literal["content", "reasoning"]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# Words in a message that templates act on, and may move or remove.
_CONTROL_WORDS = re.compile(
    r"(</?(?:\w{1,20}:)?think>|\[/?THINK\]|</?tool_response>|/(?:no_?think|think|system_override)\b)"
)
_THINKING_END = re.compile(r"</(?:\w+:)?think>|\[/THINK\]")


@dataclass(frozen=True)
class Chat:
    """What a chat template is given for one row."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]  # the row's chat_template_kwargs


def with_texts(given: Message, change: Callable[[str, TextKind], str]) -> Message:
    """A copy of the message in which `change` has replaced each text of its reasoning and its content.

    A text is what stands between control words such as `<think>`, without the white space around it. So a template
    trims and splits the copy as it does the message.
    """
    message = dict(given)
    changed_reasoning: dict[str, str] = {}  # a row may give the same reasoning under several keys
    for key in REASONING_KEYS:
        reasoning = given.get(key)
        if isinstance(reasoning, str):
            if reasoning not in changed_reasoning:
                changed_reasoning[reasoning] = _changed(reasoning, "reasoning", change)
            message[key] = changed_reasoning[reasoning]

    content = given.get("content")
    if isinstance(content, str):
        message["content"] = _changed(content, "content", change)
    elif isinstance(content, list):
        message["content"] = [_changed_part(part, change) for part in content]
    return message


def texts_of(message: Message) -> list[tuple[str, TextKind]]:
    """The texts that `with_texts` would replace, each with its kind."""
    texts = []

    def note(text: str, kind: TextKind) -> str:
        texts.append((text, kind))
        return ""

    with_texts(message, note)
    return texts


def _changed_part(part: object, change: Callable[[str, TextKind], str]) -> object:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part | {"text": _changed(part["text"], "content", change)}
    return part


def _changed(value: str, kind: TextKind, change: Callable[[str, TextKind], str]) -> str:
    pieces = _CONTROL_WORDS.split(value)  # texts at the even indices, control words at the odd ones
    thinking_ends = [index for index in range(1, len(pieces), 2) if _THINKING_END.fullmatch(pieces[index])]
    answer_start = max(thinking_ends, default=0)
    for index in range(0, len(pieces), 2):
        text = pieces[index].strip()
        if text:
            before, _, after = pieces[index].partition(text)
            pieces[index] = before + change(text, "reasoning" if index < answer_start else kind) + after
    return "".join(pieces)
