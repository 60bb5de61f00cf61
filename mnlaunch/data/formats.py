"""The forms that a row may have, and how each becomes one of TRL's. A row in TRL's form stays as it is.

To add a form, add a line to `_EXAMPLES` or `_PAIRS`. A row is read when it is stored and again when it is tokenized,
so reading a standard row must not change it.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from trl.data_utils import extract_prompt

from mnlaunch.artifacts import row_rules
from mnlaunch.data.cells import BadRow, as_text, parsed, plain_name, squeezed, texts_in
from mnlaunch.data.messages import (
    ANSWERS,
    QUESTIONS,
    Message,
    as_function,
    content_text,
    first_of,
    holds_messages,
    is_message,
    is_plainly_message,
    standard_messages,
    unknown_roles,
)
from mnlaunch.data.table import Row
from mnlaunch.methods import DEFAULT_METHOD, METHODS, MethodSpec

Form = Literal["input_ids", "prompt and completion", "messages", "text", "preference text", "preference messages"]

SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
HISTORIES = ("history", "chat_history")
CONTEXTS = ("input", "context")  # they follow the question in the user's turn
CONVERSATIONS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns", "contents")
TOOL_COLUMNS = ("tools", "functions", "chat_template_kwargs")

_SOURCES = ("source", "source_text", "src")
TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks", "attention_mask")
# These get their standard spelling. Other columns keep theirs.
_TRL_COLUMNS = ("text", "prompt", "completion", "messages", "tools", "input_ids", "chosen", "rejected")
_TEXT_FIELD = "<dataset_text_field>"  # stands for that column in the table of forms
_FORMS_FIX = (
    "give it `{text}`, `messages`, `conversations`, `prompt` and `completion`, or `question` and `answer`. "
    "Set dataset_text_field, or `rename` in an entry of `datasets`, for columns with other names. "
    "A CSV file's first line must name the columns."
)
_PAIR_METHODS = " or ".join(f"`method: {name}`" for name, method in METHODS.items() if method.row_form == "pair")
_PREFERENCE_FIX = (
    f"give it `prompt`, `chosen` and `rejected`, as text or as messages, which {_PAIR_METHODS} trains on. "
    "Set `rename` in an entry of `datasets` for columns with other names."
)


class _Cells:
    """A row's filled columns by their plain names. It notes which of them a form has read.

    Attributes:
        read: The columns that were read, as the row spells them.
        replaced: Those of them that the standard row holds in another shape, and so does not keep.
    """

    def __init__(self, row: Row, columns: Mapping[str, str]) -> None:
        self._row = row
        self._columns = columns
        self.read: set[str] = set()
        self.replaced: set[str] = set()

    def first(self, names: tuple[str, ...]) -> str | None:
        """The first of these columns that the row has."""
        return first_of(names, self._columns)

    def is_null(self, name: str) -> bool:
        """Whether the row has this column, with no value."""
        return name in self._row and self._row[name] is None

    def peek(self, name: str) -> Any:
        return self._row[self._columns[name]]

    def take(self, name: str) -> Any:
        self.read.add(self._columns[name])
        return self.peek(name)

    def replace(self, name: str) -> Any:
        self.replaced.add(self._columns[name])
        return self.take(name)

    def text_or_messages(self, name: str) -> str | list[Message]:
        """A prompt or an answer. ShareGPT gives an answer as one message, in no list."""
        value = self.take(name)
        if is_message(value) or (name in ("chosen", "rejected") and is_plainly_message(parsed(value))):
            return standard_messages([parsed(self.replace(name))], name)
        has_turns = isinstance(value, list) and not any(isinstance(item, str) for item in value)
        if has_turns or holds_messages(value):
            return standard_messages(self.replace(name), name)
        return as_text(value, name)


def _tokens(cells: _Cells, _ids: str) -> Row:
    columns = {name: _token_list(cells, name) for name in TOKEN_COLUMNS if cells.first((name,))}
    if cells.first(("loss_mask",)) and "assistant_masks" not in columns:
        columns["assistant_masks"] = _token_list(cells, "loss_mask")
    return columns


def _token_list(cells: _Cells, name: str) -> list[int]:
    values = parsed(cells.take(name))
    if isinstance(values, list) and set(map(type, values)) <= {int, bool}:
        return values
    if isinstance(values, list) and "mask" in name and all(value in (0, 1) for value in values):  # 0.0 and 1.0
        return list(map(int, values))
    raise BadRow(f"its {name} must be a list of whole numbers")


def _text(cells: _Cells, name: str) -> Row:
    value = cells.take(name)
    if holds_messages(value):
        fix = "rename that column to messages, with `rename` in an entry of `datasets`."
        raise BadRow("its text is a list of messages, which would be trained as it is printed", fix)
    return {name: as_text(value, "text")}


def _conversation(cells: _Cells, name: str) -> Row:
    messages = standard_messages(cells.replace(name), name)
    return {"messages": _with_system(cells, messages), **_tools(cells, are_bare=name != "messages")}


def _prompt_and_completion(cells: _Cells, question: str, answer: str) -> Row:
    """Two texts stay texts, as in TRL, unless the row has more to say, which only a conversation can hold."""
    prompt = cells.text_or_messages(question)
    completion = _answer_to(prompt, cells, answer)
    if isinstance(prompt, str) and isinstance(completion, str) and _stands_alone(cells, prompt):
        return {"prompt": prompt, "completion": completion}
    return {"prompt": _prompt_turns(cells, prompt), "completion": _answer_turns(completion), **_tools(cells)}


def _stands_alone(cells: _Cells, prompt: str) -> bool:
    """Whether the row has no history and no system text, or only one that the prompt was rendered with."""
    if cells.first(HISTORIES):
        return False
    name = cells.first(SYSTEMS)
    if name is None:
        return True
    system = cells.peek(name)
    return isinstance(system, str) and bool(system.strip()) and system.strip() in prompt


def _question_and_answer(cells: _Cells, question: str, answer: str) -> Row:
    if question == "input" and cells.is_null("instruction"):
        raise BadRow("its instruction is null", "fill it in, or remove the row.")
    prompt = _question(cells, question)
    completion = _answer_to(prompt, cells, answer)
    return {"prompt": _prompt_turns(cells, prompt), "completion": _answer_turns(completion), **_tools(cells)}


def _instruction_and_instance(cells: _Cells, instruction: str, name: str) -> Row:
    """Self-Instruct's format has an instruction's `input` and `output` in a list."""
    instances = parsed(cells.replace(name))
    if not isinstance(instances, list) or len(instances) != 1 or not isinstance(instances[0], dict):
        raise BadRow(f"its {name} must be a list of one input and output", "give each instance a row of its own.")
    instance = instances[0]
    if "output" not in instance or not instance.keys() <= {"input", "output"}:
        raise BadRow(f"its {name} must have an output, and nothing else but an input")
    row = _read({"instruction": cells.take(instruction), **instance}, _EXAMPLES, "text").row
    return {"prompt": _with_system(cells, row["prompt"]), "completion": row["completion"]}


def _answer_to(prompt: str | list[Message], cells: _Cells, name: str) -> str | list[Message]:
    """The answer's column. Beside a prompt of text, it may well be text that spells out messages."""
    if isinstance(prompt, str) and isinstance(cells.peek(name), str):
        return cells.take(name)
    return cells.text_or_messages(name)


def _question(cells: _Cells, name: str) -> str | list[Message]:
    """The question's column. If it is text, the row's `input` and `context` follow it, each after an empty line."""
    question = cells.text_or_messages(name)
    if isinstance(question, list):
        return question
    texts = [question]
    for other in CONTEXTS:
        if other == name or not cells.first((other,)):
            continue
        text = as_text(cells.take(other), other)
        is_alpacas = (name, other) == ("instruction", "input")
        if is_alpacas or text not in question:
            texts.append(text)
    return "\n\n".join(text for text in texts if text.strip())


def _prompt_turns(cells: _Cells, prompt: str | list[Message]) -> list[Message]:
    """A prompt as messages, after the row's system text. A prompt of text also comes after the row's history."""
    if isinstance(prompt, list):
        return _with_system(cells, prompt)
    turns = []
    name = cells.first(HISTORIES)
    if name and parsed(cells.take(name)):
        turns = standard_messages(cells.take(name), name)
    return _with_system(cells, [*turns, {"role": "user", "content": prompt}])


def _answer_turns(answer: str | list[Message]) -> list[Message]:
    return answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]


def _with_system(cells: _Cells, messages: list[Message]) -> list[Message]:
    """The messages after the row's system text, unless they have their own."""
    name = cells.first(SYSTEMS)
    if name is None or messages[0]["role"] in ("system", "developer"):
        return messages
    text = content_text(cells.take(name), name)
    if not text:
        return messages
    return [{"role": "system", "content": text}, *messages]


def _tools(cells: _Cells, are_bare: bool = False) -> Row:
    """A conversation's `tools` and `chat_template_kwargs`, parsed. OpenAI's older `functions` become tools.

    With `are_bare`, a tool may lack its `{"type": "function"}` wrapper, as in ShareGPT, and gets one.
    """
    columns: Row = {}
    if not cells.first(TOOL_COLUMNS):
        return columns
    for name, kind, expected in (("tools", list, "a list"), ("chat_template_kwargs", dict, "a mapping")):
        if cells.first((name,)):
            columns[name] = parsed(cells.take(name)) or None
            if not isinstance(columns[name], kind | None):
                raise BadRow(f"its {name} is {columns[name]!r:.60}, and must be {expected}")
    tools = columns.get("tools")
    if not tools and cells.first(("functions",)) and isinstance(parsed(cells.peek("functions")), list):
        tools = parsed(cells.take("functions"))
        are_bare = True
    if isinstance(tools, list) and len(tools) == 1 and isinstance(tools[0], dict) and len(tools[0]) == 1:
        declared = tools[0].get("functionDeclarations") or tools[0].get("function_declarations")  # Gemini's
        if isinstance(declared, list):
            tools = declared
            are_bare = True
    if isinstance(tools, list) and (
        are_bare or any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)
    ):
        columns["tools"] = [as_function(tool) for tool in tools] or None
    return columns


def _pair(cells: _Cells, chosen: str, rejected: str) -> Row:
    """`prompt`, `chosen` and `rejected`, all as text or all as messages."""
    answers = {"chosen": cells.text_or_messages(chosen), "rejected": cells.text_or_messages(rejected)}
    source = cells.first(("prompt", *CONVERSATIONS[:2], *QUESTIONS, *CONVERSATIONS))
    if source is None or all(_repeats_prompt(answer) for answer in answers.values()):
        pair = _with_common_prompt(answers)
        _check_prompt_is_kept(cells, pair)
        is_text = isinstance(pair["prompt"], str)
    else:
        prompt = cells.text_or_messages(source) if source == "prompt" else _pairs_prompt(cells, source)
        pair = {"prompt": prompt, **answers}
        has_only_text = all(isinstance(part, str) for part in pair.values())
        is_text = has_only_text and source == "prompt" and _stands_alone(cells, pair["prompt"])

    if not is_text:
        pair = {name: _answer_turns(pair[name]) for name in answers} | {"prompt": _prompt_turns(cells, pair["prompt"])}
        pair |= _tools(cells, are_bare=source == "conversations")
    # TRL would take a conversation beside the pair for the row's own form.
    for name in CONVERSATIONS[:2]:
        if cells.first((name,)) and name != source:
            _check_is_in(pair, standard_messages(cells.replace(name), name), name)
    return pair


def _pairs_prompt(cells: _Cells, name: str) -> str | list[Message]:
    if name in CONVERSATIONS:
        return standard_messages(cells.replace(name), name)
    return _question(cells, name)


def _openai_pair(cells: _Cells, request: str, chosen: str, rejected: str) -> Row:
    """OpenAI's preference format has the conversation and the tools inside `input`."""
    inner = parsed(cells.replace(request))
    if not isinstance(inner, dict) or "messages" not in inner:
        raise BadRow('its input must be {"messages": [...]}', _PREFERENCE_FIX)
    answers = {"chosen": cells.replace(chosen), "rejected": cells.replace(rejected)}
    return _read(inner | answers, _PAIRS, "text").row


def _pair_beside_conversation(cells: _Cells, conversation: str, rejected: str) -> Row:
    """The conversation's last turn is the chosen answer, as in ms-swift."""
    *prompt, chosen = _with_system(cells, standard_messages(cells.replace(conversation), conversation))
    if not prompt or chosen["role"] != "assistant":
        raise BadRow(f"its {conversation} must end with the chosen answer, after a prompt", _PREFERENCE_FIX)
    answers = {"chosen": [chosen], "rejected": _answer_turns(cells.text_or_messages(rejected))}
    return {"prompt": prompt, **answers, **_tools(cells)}


def _repeats_prompt(answer: str | list[Message]) -> bool:
    """Whether an answer is the full conversation, as in UltraFeedback."""
    return isinstance(answer, list) and answer[0]["role"] in ("system", "developer", "user")


def _with_common_prompt(answers: Row) -> Row:
    """As in TRL, the prompt is what the two have in common."""
    chosen, rejected = answers.values()
    if type(chosen) is not type(rejected) or not chosen or not rejected or chosen[0] != rejected[0]:
        raise BadRow("it has no prompt, and its chosen and its rejected do not start alike", _PREFERENCE_FIX)
    pair = extract_prompt(answers)
    if isinstance(chosen, list) and not pair["prompt"]:
        raise BadRow("it has no prompt, and its chosen or its rejected is a single message", _PREFERENCE_FIX)
    return dict(pair)


def _check_prompt_is_kept(cells: _Cells, pair: Row) -> None:
    """The row's own `prompt` gives way to the one that its two conversations share, so it must say nothing else."""
    if cells.first(("prompt",)):
        _check_is_in(pair, cells.text_or_messages("prompt"), "prompt")


def _check_is_in(pair: Row, copy: str | list[Message], name: str) -> None:
    kept = squeezed(" ".join(text for _, text in texts_in(pair)))
    for key, text in texts_in(copy):
        if key != "role" and squeezed(text) not in kept:
            fix = f"correct it, or leave {name} out with `columns` in an entry of `datasets`."
            raise BadRow(f"its {name} has text that is not in the conversations of its chosen and its rejected", fix)


class _Convention(NamedTuple):
    """One way to lay out a row.

    Attributes:
        name: What `mnlaunch data` calls it.
        needs: The columns that it needs, each as the names that it may have.
        convert: Gives TRL's columns. It is called with the cells, and the name of each needed column.
    """

    name: str
    needs: tuple[tuple[str, ...], ...]
    convert: Callable[..., Row]


# A row is read by the first convention for which it has the columns.
_EXAMPLES = (
    _Convention("tokens", (("input_ids",),), _tokens),
    _Convention("prompt and completion", (("prompt",), ("completion",)), _prompt_and_completion),
    _Convention("messages", (("messages",),), _conversation),
    _Convention("ShareGPT", (("conversations",),), _conversation),
    _Convention("text", ((_TEXT_FIELD,),), _text),
    _Convention("Alpaca", (("instruction",), ("output",)), _question_and_answer),
    _Convention("question and answer", (QUESTIONS, ANSWERS), _question_and_answer),
    _Convention("conversation", (CONVERSATIONS,), _conversation),
    _Convention("context and response", (("context",), ("response",)), _question_and_answer),
    _Convention("source and target", (_SOURCES, ("target", "target_text", "tgt")), _question_and_answer),
    _Convention("Self-Instruct", (("instruction",), ("instances",)), _instruction_and_instance),
)
_CHOSEN = ("chosen_messages", "chosen_response", "response_chosen", "chosen_answer", "preferred", "response_j")
_REJECTED = ("rejected_messages", "rejected_response", "response_rejected", "rejected_answer", "response_k", "rejected")
_PAIRS = (
    _Convention("preference pair", (("chosen",), ("rejected",)), _pair),
    _Convention(
        "OpenAI's preference pair", (("input",), ("preferred_output",), ("non_preferred_output",)), _openai_pair
    ),
    _Convention("preference pair", (_CHOSEN, _REJECTED), _pair),
    _Convention("answer and rejected answer", (ANSWERS, ("rejected_response",)), _pair),
    _Convention("conversation and rejected answer", (CONVERSATIONS, ("rejected_response",)), _pair_beside_conversation),
)


class Reading(NamedTuple):
    """A row in a standard form, and how it was read.

    Attributes:
        form: Which of TRL's forms it now has.
        row: That form's columns, and the row's other columns.
        convention: The name of the form that it came in.
        columns: The columns that were read, as the row spelt them.
    """

    form: Form
    row: Row
    convention: str
    columns: set[str]

    @property
    def is_chat(self) -> bool:
        """Whether it is made of messages, and so is meant for a chat template."""
        return self.form == "messages" or (
            self.form not in ("text", "input_ids") and isinstance(self.row["prompt"], list)
        )


def method_in(options: Mapping[str, Any]) -> MethodSpec:
    """The method that an options mapping names under "method"."""
    return METHODS[options.get("method", DEFAULT_METHOD.name)]


@dataclass(frozen=True)
class Standardizer:
    """Brings a row into one of the forms that a method trains on. Its other columns are kept.

    Attributes:
        pairs: Whether the method trains on preference pairs.
        text_field: The column of a plain-text row.
        is_of_first_rules: Whether the run resumes a checkpoint that was trained under the first `row_rules`.
    """

    pairs: bool
    text_field: str
    is_of_first_rules: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Standardizer":
        pairs = method_in(options).row_form == "pair"
        return cls(pairs, options.get("dataset_text_field", "text"), row_rules.are_first(options))

    def __call__(self, row: object) -> tuple[Form, Row]:
        """Returns the row's form, and the row with that form's columns. Raises BadRow if it has no such form."""
        reading = self.read(row)
        return reading.form, reading.row

    def read(self, row: object) -> Reading:
        """As calling it, but it also tells how the row was read."""
        if isinstance(row, list) and holds_messages(row):
            row = {"messages": row}
        if not isinstance(row, dict):
            example = '{"prompt": "...", "chosen": "...", "rejected": "..."}' if self.pairs else '{"text": "..."}'
            raise BadRow(f"a row must be an object, such as {example}")
        ignored = _ignored_by_first_rules(row, self) if self.is_of_first_rules else set()
        return _read(row, _PAIRS if self.pairs else _EXAMPLES, self.text_field, ignored)


def _ignored_by_first_rules(row: Row, standard: Standardizer) -> set[str]:
    """The columns that did not reach the rows of such a checkpoint, and so must not when it is resumed."""
    filled = {plain_name(name) for name, value in row.items() if value is not None}
    is_trls = "prompt" in filled and (standard.pairs or "completion" in filled)
    if is_trls or "messages" in filled:
        read = {"prompt"}
    elif "conversations" in filled:
        read = {"system"}
    else:
        read = {"instruction", "input", "system", "history"}
    ignored = {*QUESTIONS, *CONTEXTS, *SYSTEMS, *HISTORIES, "loss_mask"} - read
    return {name for name in row if plain_name(name) in ignored and name != standard.text_field}


def _read(given: Row, conventions: tuple[_Convention, ...], text_field: str, ignored: Container[str] = ()) -> Reading:
    filled = tuple(name for name, value in given.items() if value is not None and name not in ignored)
    columns = _by_plain_name(filled, text_field)
    match = _match(filled, conventions, text_field)
    if match is None:
        raise _formless(filled, conventions, text_field)
    convention, needed = match
    cells = _Cells(given, columns)
    converted = convention.convert(cells, *needed)

    row = {}
    for name, value in given.items():
        standard_name = _standard_name(name, columns, text_field)
        is_kept = name not in cells.replaced or standard_name in converted
        if is_kept and (value is not None or standard_name not in row):
            row[standard_name] = value
    if _TEXT_FIELD in converted:
        return Reading("text", row | {text_field: converted[_TEXT_FIELD]}, convention.name, cells.read)
    return Reading(_form_of(converted), row | converted, convention.name, cells.read)


def _standard_name(name: str, columns: Mapping[str, str], text_field: str) -> str:
    """A column's name in the standard row. TRL's own columns get TRL's spelling, unless another column has it."""
    plain = plain_name(name)
    is_trls = plain in _TRL_COLUMNS or plain == text_field
    if is_trls and name != text_field and columns.get(plain, name) == name:
        return plain
    return name


def _form_of(converted: Row) -> Form:
    if "chosen" in converted:
        return "preference messages" if isinstance(converted["prompt"], list) else "preference text"
    if "input_ids" in converted:
        return "input_ids"
    return "messages" if "messages" in converted else "prompt and completion"


@lru_cache(maxsize=1024)
def _by_plain_name(filled: tuple[str, ...], text_field: str) -> dict[str, str]:
    """The columns by their plain names. Of `prompt` and `Prompt`, the one that is spelt plainly counts."""
    columns: dict[str, str] = {}
    for name in filled:
        if name == plain_name(name) or plain_name(name) not in columns:
            columns[plain_name(name)] = name
    if text_field in filled:
        columns[_TEXT_FIELD] = text_field
    elif text_field in columns:
        columns[_TEXT_FIELD] = columns[text_field]
    return columns


@lru_cache(maxsize=1024)
def _match(
    filled: tuple[str, ...], conventions: tuple[_Convention, ...], text_field: str
) -> tuple[_Convention, list[str]] | None:
    """The first convention for which a row has the columns, and their plain names."""
    columns = _by_plain_name(filled, text_field)
    for convention in conventions:
        needed = [first_of(names, columns) or "" for names in convention.needs]
        if all(needed):
            return convention, needed
    return None


def _formless(filled: tuple[str, ...], conventions: tuple[_Convention, ...], text_field: str) -> BadRow:
    """The error for a row whose filled columns make none of the forms."""
    columns = _by_plain_name(filled, text_field)
    present = ", ".join(sorted(filled))[:300] or "none"
    if conventions is _PAIRS:
        lacking = "rejected" if "chosen" in columns else "chosen"
        return BadRow(f"it has no {lacking}, and has the columns: {present}", _PREFERENCE_FIX)
    if _match(filled, _PAIRS, text_field):
        fix = f"set {_PAIR_METHODS}; or for SFT, rename chosen to completion or messages in an entry of `datasets`."
        return BadRow("it is a preference pair, with a chosen and a rejected", fix)
    fix = _FORMS_FIX.replace("{text}", text_field)
    for needed in ({"prompt", "completion"}, {"instruction", "output"}):
        missing = needed - columns.keys()
        if len(missing) == 1:
            return BadRow(f"it has no {missing.pop()}, and has the columns: {present}", fix)
    return BadRow(f"it has the columns: {present}", fix)


def messages_of(form: Form, row: Row) -> list[Message] | None:
    """The full conversation of a standard row, or None for plain text."""
    if form == "messages":
        return row["messages"]
    if form == "prompt and completion" and isinstance(row["prompt"], list):
        return [*row["prompt"], *row["completion"]]
    return None


def is_alpaca(row: Row) -> bool:
    """Whether a standard row's messages were made of columns of text, such as Alpaca's.

    A model without a chat template can take such a row under headings.
    """
    turns = [*row["prompt"], *row["completion"]]
    if len(row["completion"]) != 1 or any(turn.keys() != {"role", "content"} for turn in turns):
        return False
    if unknown_roles(turns) or not all(isinstance(turn["content"], str) for turn in turns):
        return False
    sources = {*QUESTIONS, *ANSWERS, *SYSTEMS, *HISTORIES} - {"prompt", "completion"}
    return any(value is not None and plain_name(name) in sources for name, value in row.items())


def alpaca_as_text(prompt: list[Message]) -> str:
    """An Alpaca row's prompt as plain text, for a model without a chat template."""
    headings = {"user": "### Instruction:\n", "assistant": "### Response:\n"}
    turns = [headings.get(message["role"], "") + message["content"] for message in prompt]
    return "\n\n".join([*turns, headings["assistant"]])
