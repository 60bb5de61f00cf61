"""Brings a row into one of TRL's forms, from OpenAI's, ShareGPT's or Alpaca's. A row in TRL's form stays as it is."""

import ast
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trl.data_utils import extract_prompt

from mnlaunch.data.table import Row
from mnlaunch.job.option_types import as_list
from mnlaunch.methods import DEFAULT_METHOD, METHODS, MethodSpec

Message = dict[str, Any]
Form = Literal["input_ids", "prompt and completion", "messages", "text", "preference text", "preference messages"]

_TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks")
_COLUMNS = ("text", "prompt", "completion", "messages", "conversations", "tools", "input_ids")
_ALPACA_COLUMNS = ("instruction", "input", "output", "system", "history")
_ANSWERS = ("chosen", "rejected")
_MESSAGE_KEYS = ("role", "content", "from", "value")
# The standard role that each spelling stands for.
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "function": "tool"}
_SHAREGPT_ROLES = _ROLES | dict.fromkeys(("chatgpt", "bard", "bing", "bot", "model"), "assistant")
_SHAREGPT_ROLES |= {"observation": "tool", "function_response": "tool", "function_call": "function_call"}
_PAYLOADS = ("content", "tool_calls", "tool_responses")  # a message needs one of these
_FORMS_FIX = (
    "give it `{text}`, `messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`. "
    "Set dataset_text_field, or `rename` in an entry of `datasets`, for columns with other names. "
    "A CSV file's first line must name the columns."
)
_PAIR_METHODS = " or ".join(f"`method: {name}`" for name, method in METHODS.items() if method.row_form == "pair")
_PREFERENCE_FIX = (
    f"give it `prompt`, `chosen` and `rejected`, as text or as messages, which {_PAIR_METHODS} trains on. "
    "Set `rename` in an entry of `datasets` for columns with other names."
)


class BadRow(ValueError):
    """A row that has none of the forms. Its text is the reason, as in "it has no completion"."""

    def __init__(self, reason: str, fix: str = "correct it there.") -> None:
        super().__init__(reason)
        self.fix = fix


def method_in(options: Mapping[str, Any]) -> MethodSpec:
    """The method that an options mapping names under "method"."""
    return METHODS[options.get("method", DEFAULT_METHOD.name)]


@dataclass(frozen=True)
class Standardizer:
    """Brings a row into one of the forms that a method trains on. Its other columns are kept.

    Attributes:
        pairs: Whether the method trains on preference pairs.
        text_field: The column of a plain-text row.
    """

    pairs: bool
    text_field: str

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Standardizer":
        return cls(method_in(options).row_form == "pair", options.get("dataset_text_field", "text"))

    def __call__(self, row: object) -> tuple[Form, Row]:
        """Returns the row's form, and the row with that form's columns. Raises BadRow if it has no such form."""
        if self.pairs:
            return standard_pair(row)
        return standard(row, self.text_field)


def standard(row: object, text_field: str) -> tuple[Form, Row]:
    """Brings one example into a form for supervised fine-tuning.

    Args:
        row: The row as it was read.
        text_field: The column of a plain-text row.

    Returns:
        The first form for which the row has the columns, and the row with that form's columns.

    Raises:
        BadRow: It has none of the forms, or a column holds something else than the form needs.
    """
    if not isinstance(row, dict):
        raise BadRow('a row must be an object, such as {"text": "..."}')
    row = {key if key == text_field else _standard_name(key, _COLUMNS): value for key, value in row.items()}
    given = {key for key, value in row.items() if value is not None}
    if "input_ids" in given:
        tokens = {key: _token_list(row, key) for key in _TOKEN_COLUMNS if key in given}
        return "input_ids", row | tokens
    if {"prompt", "completion"} <= given:
        return "prompt and completion", _with_tools(row | _prompt_and_completion(row["prompt"], row["completion"]))
    if given & {"messages", "conversations"}:
        return "messages", _with_tools(_conversation(row))
    if text_field in given:
        return "text", row | {text_field: _text(row[text_field], text_field)}
    alpaca = {_standard_name(key, _ALPACA_COLUMNS): value for key, value in row.items() if value is not None}
    if {"instruction", "output"} <= alpaca.keys():
        return "prompt and completion", _with_tools(row | _from_alpaca(alpaca))
    raise _formless(given, text_field)


def _formless(columns: set[str], text_field: str) -> BadRow:
    """The error for an example whose filled columns make none of the forms."""
    names = {_standard_name(column, (*_ALPACA_COLUMNS, *_ANSWERS)) for column in columns}
    if set(_ANSWERS) <= names:
        fix = f"set {_PAIR_METHODS}; or for SFT, rename chosen to completion or messages in an entry of `datasets`."
        return BadRow("it is a preference pair, with a chosen and a rejected", fix)
    fix = _FORMS_FIX.replace("{text}", text_field)
    for needed in ({"prompt", "completion"}, {"instruction", "output"}):
        lacking = needed - names
        if len(lacking) == 1:
            return BadRow(f"it has no {lacking.pop()}, and has the columns: {_column_list(columns)}", fix)
    return BadRow(f"it has the columns: {_column_list(columns)}", fix)


def standard_pair(row: object) -> tuple[Form, Row]:
    """Brings a preference pair into TRL's form: `prompt`, `chosen` and `rejected`, all as text or all as messages.

    It returns and raises what `standard` does.
    """
    if not isinstance(row, dict):
        raise BadRow('a row must be an object, such as {"prompt": "...", "chosen": "...", "rejected": "..."}')
    row = {_standard_name(key, (*_COLUMNS, *_ALPACA_COLUMNS, *_ANSWERS)): value for key, value in row.items()}
    given = {key: value for key, value in row.items() if value is not None}
    for name in _ANSWERS:
        if name not in given:
            raise BadRow(f"it has no {name}, and has the columns: {_column_list(set(given))}", _PREFERENCE_FIX)

    answers = {name: _text_or_messages(row[name], name) for name in _ANSWERS}
    prompt = None
    if not all(_repeats_prompt(answer) for answer in answers.values()):
        prompt = _prompt_of(given)
    if prompt is None:
        pair = _with_common_prompt(answers)
    elif any(isinstance(part, list) for part in (prompt, *answers.values())):
        pair = {name: _as_turn(answer, "assistant") for name, answer in answers.items()}
        pair["prompt"] = _as_turn(prompt, "user")
    else:
        pair = {"prompt": prompt, **answers}

    # The columns that the prompt has replaced would be taken for the row's own form.
    kept = {key: value for key, value in row.items() if key not in ("messages", "conversations")}
    form: Form = "preference messages" if isinstance(pair["prompt"], list) else "preference text"
    return form, _with_tools(kept | pair)


def _text_or_messages(value: object, name: str) -> str | list[Message]:
    turns = _parsed(value)
    if isinstance(turns, dict):  # ShareGPT gives an answer as one message, in no list
        turns = [turns]
    if isinstance(value, list | dict) or _is_conversation(turns):
        return _messages(turns, name)
    return _text(value, name)


def _repeats_prompt(answer: str | list[Message]) -> bool:
    """Whether an answer is the full conversation, as in UltraFeedback."""
    return isinstance(answer, list) and answer[0]["role"] in ("system", "developer", "user")


def _prompt_of(row: Row) -> str | list[Message] | None:
    """A pair's prompt, from TRL's, ShareGPT's or Alpaca's columns. None if it has none of them."""
    if "prompt" in row:
        return _text_or_messages(row["prompt"], "prompt")
    if row.keys() & {"messages", "conversations"}:
        return _conversation(dict(row))["messages"]
    if "instruction" in row:
        return _from_alpaca({**row, "output": ""})["prompt"]
    return None


def _as_turn(part: str | list[Message], role: str) -> list[Message]:
    return part if isinstance(part, list) else [{"role": role, "content": part}]


def _with_common_prompt(answers: Row) -> Row:
    """As in TRL, the prompt is what the two have in common."""
    chosen, rejected = answers.values()
    if type(chosen) is not type(rejected) or not chosen or not rejected or chosen[0] != rejected[0]:
        raise BadRow("it has no prompt, and its chosen and its rejected do not start alike", _PREFERENCE_FIX)
    pair = extract_prompt(answers)
    if isinstance(chosen, list) and not pair["prompt"]:
        raise BadRow("it has no prompt, and its chosen or its rejected is a single message", _PREFERENCE_FIX)
    return dict(pair)


def messages_of(form: Form, row: Row) -> list[Message] | None:
    """The full conversation of a standard row, or None for plain text."""
    if form == "messages":
        return row["messages"]
    if form == "prompt and completion" and isinstance(row["prompt"], list):
        return [*row["prompt"], *row["completion"]]
    return None


def with_plain_content(message: Message) -> Message:
    """The message with OpenAI's list of text parts as one text. Most templates would print the list as Python does."""
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return message | {"content": "".join(part["text"] for part in parts)}
    return message


def unknown_roles(messages: list[Message]) -> list[str]:
    """The roles in these messages that no chat template is expected to know."""
    return sorted({message["role"] for message in messages} - {*_ROLES, "ipython"})


def is_alpaca(row: Row) -> bool:
    """Whether the row came with Alpaca's `instruction` and `output`."""
    return {"instruction", "output"} <= {_standard_name(key, _ALPACA_COLUMNS) for key in row if row[key] is not None}


def alpaca_as_text(prompt: list[Message]) -> str:
    """An Alpaca row's prompt as plain text, for a model without a chat template."""
    headings = {"user": "### Instruction:\n", "assistant": "### Response:\n"}
    turns = [headings.get(message["role"], "") + message["content"] for message in prompt]
    return "\n\n".join([*turns, headings["assistant"]])


def _column_list(columns: set[str]) -> str:
    text = ", ".join(sorted(columns)) or "none"
    return text[:300]


def _standard_name(word: str, known: tuple[str, ...] | dict[str, str]) -> str:
    """The known name that a column, key or role stands for, as `Prompt:` does for `prompt`. Others stay as they are."""
    plain = word.strip().rstrip(".:").lower()
    if plain not in known:
        return word
    return known[plain] if isinstance(known, dict) else plain


def _text(value: object, name: str) -> str:
    """A column's value as text. A number is taken as JSON writes it."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and not math.isfinite(value):
        reason = f"its {name} is {json.dumps(value)}, which stands for a missing value"
        raise BadRow(reason, "fill it in, or remove the row.")
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"its {name} is {value!r:.60}, and must be text")


def _parsed(value: object) -> object:
    """The list or mapping that a cell holds as JSON, or as pandas prints it. Other values stay as they are."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            return parsed
    return value


def _token_list(row: Row, name: str) -> list[int]:
    values = _parsed(row[name])
    if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
        raise BadRow(f"its {name} must be a list of whole numbers")
    return values


def _is_conversation(value: object) -> bool:
    """Whether it is a list that starts with a message."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return any(_standard_name(str(key), _MESSAGE_KEYS) in ("role", "from") for key in value[0])


def _prompt_and_completion(prompt: object, completion: object) -> Row:
    """The two columns, both as text or both as messages."""
    if not isinstance(prompt, list) and not isinstance(completion, list):
        # A completion alone may well be text that spells out messages.
        if not (_is_conversation(_parsed(prompt)) and _is_conversation(_parsed(completion))):
            return {"prompt": _text(prompt, "prompt"), "completion": _text(completion, "completion")}
        prompt, completion = _parsed(prompt), _parsed(completion)
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": _text(prompt, "prompt")}]
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": _text(completion, "completion")}]
    return {"prompt": _messages(prompt, "prompt"), "completion": _messages(completion, "completion")}


def _conversation(row: Row) -> Row:
    """The row with standard `messages`, from its own or from ShareGPT's `conversations`, `system` and `tools`."""
    if row.get("messages") is not None:
        return row | {"messages": _messages(row["messages"], "messages")}
    messages = _messages(row.pop("conversations"), "conversations")
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row["system"], "system")})
    tools = _parsed(row.get("tools"))
    if isinstance(tools, list):
        row["tools"] = [_as_function(tool) for tool in tools]
    return row | {"messages": messages}


def _from_alpaca(row: Row) -> Row:
    """A `prompt` and a `completion` of messages, from Alpaca's columns."""
    prompt = []
    if row.get("system"):
        prompt.append({"role": "system", "content": _text(row["system"], "system")})
    history = _parsed(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadRow("its history must be a list of [instruction, response] pairs")
    for question, answer in history:
        prompt.append({"role": "user", "content": _text(question, "history")})
        prompt.append({"role": "assistant", "content": _text(answer, "history")})
    parts = [_text(row[key], key) for key in ("instruction", "input") if key in row]
    prompt.append({"role": "user", "content": "\n\n".join(part for part in parts if part.strip())})
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": _text(row["output"], "output")}]}


def _messages(value: object, name: str) -> list[Message]:
    turns = _parsed(value)
    if not isinstance(turns, list) or not turns:
        fix = 'write it as [{"role": "user", "content": "..."}, ...].'
        raise BadRow(f"its {name} is {value!r:.60}, and must be a list of messages", fix)
    return [_message(turn) for turn in turns]


def _message(turn: object) -> Message:
    """One message with standard keys and a standard role.

    A chat template prints `Assistant`, `gpt` or a missing text as it stands, and the model would learn that.
    """
    given = turn if isinstance(turn, dict) else {}
    message = {_standard_name(str(key), _MESSAGE_KEYS): value for key, value in given.items() if value is not None}
    roles = _ROLES if "role" in message else _SHAREGPT_ROLES
    for sharegpt_key, key in (("from", "role"), ("value", "content")):
        if sharegpt_key in message and key not in message:
            message[key] = message.pop(sharegpt_key)
    role = message.get("role")
    if isinstance(role, str):
        message["role"] = _standard_name(role, roles)

    # ShareGPT gives a tool call a role of its own, and OpenAI's older format a key of its own.
    if message.get("role") == "function_call":
        message |= {"role": "assistant", "tool_calls": message.pop("content", None)}
    if "function_call" in message:
        message.setdefault("tool_calls", message.pop("function_call"))
    if not message.get("tool_calls"):  # some templates take an empty list for a call
        message.pop("tool_calls", None)

    if not isinstance(role, str) or not any(key in message for key in _PAYLOADS):
        raise BadRow("a message needs a role and a content, or a tool call")
    if "tool_calls" in message:
        calls = as_list(_parsed(message["tool_calls"]))
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if "content" in message and not isinstance(message["content"], list | dict):
        message["content"] = _text(message["content"], "message's content")
    return message


def _tool_call(given: object) -> dict[str, Any]:
    """A tool call with its arguments as a mapping. OpenAI writes them as JSON text, which a template would quote."""
    call = _as_function(given)
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call needs the name of a function")
    arguments = _parsed(function.get("arguments") or {})
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise BadRow(f"the arguments of a tool call are not valid JSON: {arguments:.60}")
    return call | {"function": function | {"arguments": arguments}}


def _as_function(item: object) -> object:
    """Wraps a bare `{"name": ...}` as `{"type": "function", "function": ...}`. Anything else stays as it is."""
    if not isinstance(item, dict) or "name" not in item or "function" in item:
        return item
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    wrapped = {"type": "function", "function": function}
    if "id" in item:
        return {"id": item["id"], **wrapped}
    return wrapped


def _with_tools(row: Row) -> Row:
    """A conversation's row with `tools` and `chat_template_kwargs` parsed. OpenAI's older `functions` become tools."""
    if not isinstance(row.get("messages") or row.get("prompt"), list):
        return row
    functions = _parsed(row.get("functions"))
    if not row.get("tools") and isinstance(functions, list):
        row["tools"] = [_as_function(function) for function in functions]
    for name, kind, expected in (("tools", list, "a list"), ("chat_template_kwargs", dict, "a mapping")):
        if row.get(name) is not None:
            row[name] = _parsed(row[name]) or None
            if not isinstance(row[name], kind | None):
                raise BadRow(f"its {name} is {row[name]!r:.60}, and must be {expected}")
    return row
