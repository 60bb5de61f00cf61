"""Brings a conversation into the messages that chat templates take, from the spellings that people have it in.

A standard message has a `role`, and a `content` as one text or `tool_calls`. One that is not to be trained has
`weight: 0`. Its other keys stay as they are.
"""

import json
import re
from collections.abc import Container, Iterable
from typing import Any

from mnlaunch.data.cells import PROSE, BadRow, as_text, parsed, plain_name, texts_in
from mnlaunch.data.chat import Message
from mnlaunch.data.marks import MARKS, is_masked, with_weight
from mnlaunch.job.option_types import as_list

# The names of the two sides of an exchange, as a row's columns or as a turn's keys. The first that is present counts.
QUESTIONS = (
    *("instruction", "prompt", "question", "query", "problem", "human", "user", "input", "inputs", "q"),
    *("questions", "request", "input_text", "user_input", "user_message", "user_prompt"),
)
ANSWERS = (
    *("output", "response", "completion", "solution", "answer", "assistant", "gpt", "bot", "reply"),
    *("target", "targets", "outputs", "a", "answers", "output_text", "target_text", "tgt"),
    *("assistant_message", "assistant_response"),
)

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALL = "function_call"  # the role that ShareGPT gives a tool call
# The role that each spelling stands for.
_ROLES = {
    **{role: role for role in _STANDARD_ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "observation"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}
_SIMPLE_ROLES = {*_STANDARD_ROLES, "human", "gpt"}
_PAYLOADS = ("content", "tool_calls", "tool_responses")  # a message needs one of these

_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_use", "tooluse", "tool_call", "function_call", "functioncall")
_RESULT_PARTS = ("tool_result", "toolresult", "function_response", "functionresponse")
_TEXT_KEYS = ("text", "content", "value", *_REASONING_PARTS)
_NOTES_ON_A_PART = ("annotations", "citations", "logprobs")  # an API adds them to what a model has written
_CALL_ID_KEYS = ("tool_use_id", "tooluseid", "tool_call_id", "id")
_MEDIA = re.compile(r"image|audio|video")
_LIST_OF_MAPPINGS = re.compile(r"\s*\[\s*\{")
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""")
_MESSAGES_FIX = 'write it as [{"role": "user", "content": "..."}, ...].'


def first_of(names: Iterable[str], present: Container[str]) -> str | None:
    """The first of `names` that is among `present`."""
    for name in names:
        if name in present:
            return name
    return None


def is_message(value: object) -> bool:
    """Whether it is a mapping with a role."""
    return isinstance(value, dict) and any(plain_name(str(key)) in _ROLE_KEYS for key in value)


def is_plainly_message(value: object) -> bool:
    """Whether it is plainly a message, and no row that happens to have a column named `role`."""
    if not isinstance(value, dict):
        return False
    keys = {plain_name(str(key)): item for key, item in value.items()}
    if keys.keys() == {"role", "content"}:
        return True
    role = keys.get(first_of(_ROLE_KEYS, keys) or "")
    has_payload = first_of((*_CONTENT_KEYS, "tool_calls"), keys) is not None
    return isinstance(role, str) and plain_name(role) in _ROLES and has_payload


def holds_messages(value: object) -> bool:
    """Whether it is a list that starts with a message, or a cell that spells one out."""
    if not isinstance(value, str):
        return isinstance(value, list) and bool(value) and is_message(value[0])
    if not _LIST_OF_MAPPINGS.match(value):
        return False
    turns = parsed(value)
    if isinstance(turns, list):
        return is_plainly_message(turns[0])
    # Messages that cannot be parsed are still no text to train on.
    return bool(_PRINTED_MESSAGES.match(value)) and value.rstrip().endswith("]")


def has_media(message: Message) -> bool:
    """Whether its content has an image, a sound or a film among its parts."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return False
    return any(isinstance(part, dict) and _MEDIA.search(kind_of_part(part)) for part in parts)


def unknown_roles(messages: list[Message]) -> list[str]:
    """The roles in these messages that no chat template is expected to know."""
    return sorted({message["role"] for message in messages} - {*_STANDARD_ROLES, "ipython"})


def standard_messages(value: object, name: str) -> list[Message]:
    """The standard messages of the column `name`. Raises BadRow if it holds no conversation."""
    turns = parsed(value)
    if not isinstance(turns, list) or not turns:
        raise BadRow(f"its {name} is {value!r:.60}, and must be a list of messages", _MESSAGES_FIX)
    simple = [_simple_message(turn) for turn in turns]
    if all(simple):
        return simple

    if _are_roles_and_texts(turns):
        turns = [{"role": role, "content": content} for role, content in turns]
    messages: list[Message] = []
    for turn in turns:
        for given in _exchange(turn):
            messages.append(_with_standard_keys(given, follows=messages[-1] if messages else {}))
    if any(map(has_media, messages)):  # a processor reads the parts
        return [_checked(message) for message in messages]
    standard = []
    for message in messages:
        standard += [_checked(with_weight(piece)) for piece in _without_parts(message)]
    return standard


def _simple_message(turn: object) -> Message:
    """The message of a turn that is a usual role and a text, as nearly all are. Empty for any other turn."""
    if type(turn) is not dict or len(turn) != 2:
        return {}
    role = turn.get("role") or turn.get("from")
    content = turn.get("content", turn.get("value"))
    if type(role) is not str or type(content) is not str or role not in _SIMPLE_ROLES:
        return {}
    return {"role": _ROLES[role], "content": content}


def _are_roles_and_texts(turns: list[Any]) -> bool:
    """Whether they are pairs such as `["User", "Hi"]`. One alone could be a question and its answer."""
    roles = set()
    for turn in turns:
        if not isinstance(turn, list | tuple) or len(turn) != 2 or not isinstance(turn[0], str):
            return False
        roles.add(_ROLES.get(turn[0].strip().rstrip(":").lower()))
    return None not in roles and len(roles) > 1


def _exchange(turn: object) -> list[Message]:
    """A turn as messages: itself, or the two sides of `[question, answer]` or `{"human": ..., "assistant": ...}`."""
    if isinstance(turn, list | tuple) and len(turn) == 2:
        if isinstance(turn[0], str) and turn[0] in _ROLES:
            return [{"role": turn[0], "content": turn[1]}]
        return [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    if not isinstance(turn, dict):
        raise BadRow(f"a message is {turn!r:.60}, and needs a role and a content", _MESSAGES_FIX)
    given = {key: value for key, value in turn.items() if value is not None}
    if is_message(given):
        return [given]

    keys = {plain_name(str(key)): key for key in given}
    messages = []
    for role, names in (("system", ("system",)), ("user", QUESTIONS), ("assistant", ANSWERS)):
        name = first_of(names, keys)
        if name is None:
            continue
        content = given.pop(keys[name])
        has_further_input = role == "user" and name != "input" and "input" in keys  # as beside Alpaca's instruction
        if has_further_input and (more := given.pop(keys["input"])):
            content = f"{content_text(content, name)}\n\n{content_text(more, 'input')}"
        if content != "" or role == "assistant":
            messages.append({"role": role, "content": content})
    if not messages:
        return [given]
    messages[-1] = given | messages[-1]  # a mark beside the two sides is the answer's
    return messages


def _with_standard_keys(given: Message, follows: Message) -> Message:
    """The message with `role`, `content` and `tool_calls`, however it spelt them. `follows` is the one before it.

    A chat template prints `Assistant` or `gpt` as it stands, and the model would learn that.
    """
    keys = {plain_name(str(key)): key for key in given}
    message = {}
    rest = dict(given)
    for standard_key, names in (("role", _ROLE_KEYS), ("content", _CONTENT_KEYS)):
        name = first_of(names, keys)
        if name:
            message[standard_key] = rest.pop(keys[name])
    message |= rest

    role = message.get("role")
    if not isinstance(role, str):
        raise BadRow("a message needs a role and a content, or a tool call")
    # GLM's templates know `observation`, and have the call that it answers in the assistant's text.
    is_native = role == "observation" and "role" in keys and "tool_calls" not in follows
    if not is_native:
        message["role"] = _ROLES.get(plain_name(role), role)

    # ShareGPT gives a tool call a role of its own, and OpenAI's older format a key of its own.
    if message["role"] == _CALL:
        message |= {"role": "assistant", "tool_calls": message.pop("content", None)}
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = message.pop("function_call")
    calls = parsed(message.pop("tool_calls", None))
    if calls:  # some templates take an empty list for a call
        message["tool_calls"] = [_tool_call(call) for call in as_list(calls)]
    return message


def _checked(message: Message) -> Message:
    if not any(message.get(key) is not None for key in _PAYLOADS):
        raise BadRow("a message needs a role and a content, or a tool call")
    return message


def _without_parts(given: Message) -> list[Message]:
    """The message with its content as one text. Each tool result among its parts becomes a message before it.

    Most templates would print a list of parts as Python does.
    """
    content = given.get("content")
    if not isinstance(content, list | dict):
        if content is None:
            return [given]
        return [given | {"content": as_text(content, "message's content")}]
    parts = [_part(part) for part in as_list(content)]
    is_all_text = all(part is not None and _is_text(part) for part in parts)
    if given["role"] == "tool" and not (parts and is_all_text):  # it is the tool's own data
        return [given]

    message = dict(given)
    results = []
    texts = []
    thoughts = []
    masks = set()
    for part in parts:
        if part is None:
            raise BadRow(f"a message's content is {content!r:.60}, and must be text or a list of parts")
        kind = kind_of_part(part)
        masks.add(is_masked(part))
        if kind in _REASONING_PARTS or part.get("thought") is True:
            thoughts.append(_text_of(part))
        elif kind in _CALL_PARTS:
            message["tool_calls"] = [*message.get("tool_calls", ()), _call_of(part)]
        elif kind in _RESULT_PARTS:
            results.append(_result_of(part))
        elif kind in _TEXT_PARTS:
            texts.append(_text_of(part))
        else:
            fix = "give text, reasoning, tool_use or tool_result parts."
            raise BadRow(f"a message has a part of the type {kind!r:.40}, which cannot be trained on", fix)

    if len(masks) > 1:
        reason = "only some parts of a message are masked, and only whole turns can be"
        raise BadRow(reason, "mark all of its parts alike.")
    if True in masks:
        message["weight"] = 0
    if thoughts:
        message["reasoning_content"] = message.get("reasoning_content", "") + "".join(thoughts)
    message["content"] = "".join(texts)
    if len(results) == len(parts) and results:
        return results
    return [*results, message]


def _part(given: object) -> dict[str, Any] | None:
    """A part of a content without its null keys, or None if it is no mapping."""
    if not isinstance(given, dict):
        return None
    return {plain_name(str(key)): value for key, value in given.items() if value is not None}


def kind_of_part(part: dict[str, Any]) -> str:
    """A part's `type`. Where it has none, as in Gemini's and Bedrock's parts, its key tells."""
    if "type" in part:
        return str(part["type"])
    return "text" if "text" in part else str(next(iter(part), ""))


def _is_text(part: dict[str, Any]) -> bool:
    """Whether it is plainly a text part, where a tool's own data could stand too."""
    return part.get("type") in _TEXT_PARTS or (part.keys() == {"text"} and isinstance(part["text"], str))


def _text_of(part: dict[str, Any]) -> str:
    keys = [key for key in _TEXT_KEYS if key in part]
    filled = [key for key in keys if part[key] != ""]
    for key in sorted(part.keys() - {*keys, *_NOTES_ON_A_PART}):
        if any(PROSE.search(text) for _, text in texts_in(part[key])):
            raise BadRow(f"a part of a message has text under {key:.40}, which would be lost", 'put it into "text".')
    if not keys or len(filled) > 1:
        raise BadRow(f"a message has the part {part!r:.60}, which must have one text", 'give it as "text".')
    return as_text(part[filled[0]], "message's text") if filled else ""


def content_text(value: object, name: str) -> str:
    """The text of a column that holds one turn: as text, as parts, or as a mapping with `parts`."""
    if isinstance(value, dict):
        value = value.get("parts", value)
    if not isinstance(value, list | dict):
        return as_text(value, name)
    parts = [_part(part) for part in as_list(value)]
    texts = [_text_of(part) for part in parts if part is not None and kind_of_part(part) in _TEXT_PARTS]
    if len(texts) < len(parts):
        raise BadRow(f"its {name} is {value!r:.60}, and must be text")
    return "".join(texts)


def _call_of(part: dict[str, Any]) -> dict[str, Any]:
    """The tool call that a part holds: under a key, or in its own `name` and `input`."""
    inner = first_of(("value", "content", *_CALL_PARTS), part)
    if inner:
        return _tool_call(parsed(part[inner]))
    return _tool_call({key: value for key, value in part.items() if key not in MARKS and key != "cache_control"})


def _result_of(part: dict[str, Any]) -> Message:
    """The tool's message that a part holds: in its own keys, or under one key, as Gemini and Bedrock have it."""
    wrapper = first_of(_RESULT_PARTS, part)
    if wrapper and len(part) == 1:
        part = _part(part[wrapper]) or part
    key = first_of((*_CONTENT_KEYS, "response"), part)
    unread = part.keys() - {key, "type", "name", "is_error", "status", "cache_control", *_CALL_ID_KEYS, *MARKS}
    if unread:
        raise BadRow(f"a tool result has the key {min(unread):.40}", 'give its text as "content".')

    result = {"role": "tool", "content": ""}
    if key == "response" and not isinstance(part[key], str):
        result["content"] = json.dumps(part[key], ensure_ascii=False, default=str)
    elif key:
        result["content"] = content_text(part[key], "tool result")
    if id_key := first_of(_CALL_ID_KEYS, part):
        result["tool_call_id"] = part[id_key]
    if "name" in part:
        result["name"] = part["name"]
    return result


def _tool_call(given: object) -> dict[str, Any]:
    """A tool call with its arguments as a mapping. OpenAI writes them as JSON text, which a template would quote."""
    call = as_function(parsed(given))
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call needs the name of a function")
    function = {key: value for key, value in function.items() if value is not None}
    if "arguments" in call and not function.get("arguments"):  # beside the function, and not inside it
        call = dict(call)
        function["arguments"] = call.pop("arguments")
    key = first_of(("arguments", "input", "args", "parameters"), function) or "arguments"
    arguments = parsed(function.get(key) or {})
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise BadRow(f"the arguments of a tool call are not valid JSON: {arguments:.60}")
    if key != "arguments":
        del function[key]
    return call | {"function": function | {"arguments": arguments}}


def as_function(item: object) -> object:
    """Wraps a bare `{"name": ...}` as `{"type": "function", "function": ...}`. Anything else stays as it is."""
    if not isinstance(item, dict) or "name" not in item or "function" in item:
        return item
    function = {key: value for key, value in item.items() if key not in ("id", "toolUseId", "type")}
    if "input_schema" in function:  # Anthropic's name
        function["parameters"] = function.pop("input_schema")
    wrapped = {"type": "function", "function": function}
    if id_key := first_of(("id", "toolUseId"), item):
        return {"id": item[id_key], **wrapped}
    return wrapped
