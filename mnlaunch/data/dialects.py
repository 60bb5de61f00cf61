"""The ways in which chat templates want a tool call to be spelt."""

import json
from collections import deque
from typing import Any, Literal, NamedTuple

from mnlaunch.data.chat import Chat, Message

CallIds = Literal["given", "nine characters", "named"]


class Dialect(NamedTuple):
    """One spelling of tool calls.

    Attributes:
        empty_content: Whether a message without a content gets an empty one.
        arguments_as_text: Whether the arguments are JSON text, and not a mapping.
        call_ids: The row's own, or made-up ones: Mistral's nine characters, or Kimi's `functions.NAME:0`.
    """

    empty_content: bool = False
    arguments_as_text: bool = False
    call_ids: CallIds = "given"


_CALL_IDS: tuple[CallIds, ...] = ("given", "nine characters", "named")
# In the order in which they are tried.
DIALECTS = [
    Dialect(empty_content, arguments_as_text, call_ids)
    for call_ids in _CALL_IDS
    for arguments_as_text in (False, True)
    for empty_content in (False, True)
]


def in_dialect(chat: Chat, dialect: Dialect) -> Chat:
    """The conversation, spelt in a dialect."""
    if dialect == Dialect():
        return chat
    messages = []
    for message in chat.messages:
        message = {"content": "", **message} if dialect.empty_content else dict(message)
        if dialect.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        messages.append(message)
    if dialect.call_ids != "given":
        _make_up_ids(messages, dialect.call_ids)
    return Chat(messages, chat.tools, chat.options)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def _make_up_ids(messages: list[Message], style: CallIds) -> None:
    """Gives each call a new id, and each result the id and the name of its call. It changes the messages in place.

    A result answers the call whose old id it names, or else the next one of the last turn that made calls.
    """
    count = 0
    by_old_id: dict[str, dict[str, Any]] = {}
    in_order: deque[dict[str, Any]] = deque()
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for given in message["tool_calls"]:
                new_id = f"functions.{given['function']['name']}:{count}" if style == "named" else f"call{count:05}"
                count += 1
                calls.append(given | {"id": new_id})
            old_ids = [str(given.get("id")) for given in message["tool_calls"]]
            by_old_id = {old: call for old, call in zip(old_ids, calls, strict=True) if old_ids.count(old) == 1}
            in_order = deque(calls)
            message["tool_calls"] = calls
        elif message["role"] in ("tool", "ipython") and in_order:
            call = by_old_id.get(str(message.get("tool_call_id")), in_order[0])
            in_order.rotate(-1)
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
