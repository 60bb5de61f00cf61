"""Renders a conversation with the model's chat template, in the dialect that the template wants."""

import re
from dataclasses import dataclass
from functools import cached_property

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import get_training_chat_template
from trl.data_utils import prepare_multimodal_messages

from mnlaunch.data import coverage
from mnlaunch.data.chat import Chat
from mnlaunch.data.coverage import MarkedChat, Piece
from mnlaunch.data.dialects import DIALECTS, Dialect, in_dialect
from mnlaunch.data.report import RowFault
from mnlaunch.data.turns import Span, Turns
from mnlaunch.findings import Severity

MODEL = "<the model>"  # faults are cached by content, so its name is filled in when they are shown

_MOST_CACHED = 10_000  # shapes, and windows
_LONGEST_CACHED = 2000  # characters of a window
_OTHER_TEMPLATE = "set chat_template_path to a .jinja file or a model whose template renders that"
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_GENERATION_ANCHOR = "~^generation^~"
_AS_PYTHON = RowFault(
    "data-invalid",
    "error",
    f"a message's content is a list or a mapping, which the chat template of {MODEL} prints as Python source",
    "give the content as text; write a tool's result as JSON text.",
)


class UnusableRow(Exception):
    """A fault that leaves the row with no tokens."""

    def __init__(self, fault: RowFault) -> None:
        self.fault = fault


@dataclass(frozen=True)
class Rendering:
    """A conversation in its template's dialect, the text that the template makes of it, and what that text lacks."""

    chat: Chat
    text: str
    faults: list[RowFault]


class ChatTemplate:
    """A tokenizer's chat template.

    Args:
        tokenizer: The tokenizer that has it.
        masks: Whether the assistant's text will be told from the rest. TRL's variant of the template then renders it.
        multimodal: Whether the template takes each content as a list of parts.
        first_rules: Whether the run was begun under the first rules for rows: see `mnlaunch.artifacts.row_rules`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, masks: bool, multimodal: bool, first_rules: bool) -> None:
        self._tokenizer = tokenizer
        self._masks = masks
        self._multimodal = multimodal
        self._first_rules = first_rules
        self._by_shape: dict[object, tuple[Dialect, list[Piece]]] = {}  # what `_probe` found
        self._windows: dict[str, str | None] = {}

    def render(self, given: Chat) -> Rendering:
        """Renders a row's conversation, and checks the result against it. Raises UnusableRow if the template fails."""
        if not self._tokenizer.chat_template:
            what = f"it is a conversation, and {MODEL} has no chat template, as is usual for a base model"
            fix = "set chat_template_path to a .jinja file, or to a model with a template, such as its instruct model."
            raise UnusableRow(RowFault("chat-template-missing", "error", what, fix))
        shape = coverage.shape_of(given)
        if shape not in self._by_shape:
            if len(self._by_shape) > _MOST_CACHED:
                self._by_shape.clear()
            self._by_shape[shape] = self._probe(given)
        dialect, left_out = self._by_shape[shape]

        chat = in_dialect(given, dialect)
        text = self._apply(chat)
        if not self._first_rules and coverage.has_python_content(given, text):
            raise UnusableRow(_AS_PYTHON)
        faults = [self._drops(piece) for piece in coverage.missing_pieces(given, text, left_out)]
        return Rendering(chat, text, faults)

    def prompt(self, chat: Chat, turns: int) -> str:
        """The text of the first `turns` messages, and of what the template adds to ask for the next."""
        return self._apply(Chat(chat.messages[:turns], chat.tools, chat.options), prompted=True)

    def turns(self, rendering: Rendering) -> Turns:
        """Divides a rendering into its turns."""
        template = self._source(rendering.chat)  # a model may have another for conversations with tools

        def render(chat: Chat, prompted: bool) -> str | None:
            return self._try(chat, prompted, template)

        def render_window(chat: Chat, prompted: bool) -> str | None:
            key = repr((chat, prompted, hash(template)))
            if len(key) > _LONGEST_CACHED:
                return render(chat, prompted)
            if key not in self._windows:
                if len(self._windows) > _MOST_CACHED:
                    self._windows.clear()
                self._windows[key] = render(chat, prompted)
            return self._windows[key]

        return Turns(rendering.chat, rendering.text, render, render_window, anchors=not self._first_rules)

    def generation_spans(self, rendering: Rendering) -> list[Span] | None:
        """What the template's `{% generation %}` blocks have written, or None if it has none that can be traced.

        transformers can trace them too, but in time that is quadratic in their number.
        """
        template, tags = _GENERATION_TAG.subn(_with_anchor, self._source(rendering.chat))
        anchored = self._try(rendering.chat, False, template) if tags else None
        if anchored is None:
            return None
        pieces = anchored.split(_GENERATION_ANCHOR)
        if "".join(pieces) != rendering.text or len(pieces) % 2 == 0:
            return None
        spans = []
        position = 0
        for index, piece in enumerate(pieces):
            if index % 2:
                spans.append(Span(position, position + len(piece)))
            position += len(piece)
        return spans

    def turn_ending(self, *, is_last: bool) -> str:
        """All that follows the text of an assistant's turn. Empty if the template does not show that."""
        if not self._tokenizer.chat_template:
            return ""
        messages = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "marker0x"}]
        if not is_last:
            messages.append(messages[0])
        text = self._try(Chat(messages, None, {})) or ""
        return text.partition("marker0x")[2]

    def generation_prompt(self) -> str:
        """All that follows the text of a question, to ask for its answer. Empty if it does not show that."""
        if not self._tokenizer.chat_template:
            return ""
        chat = Chat([{"role": "user", "content": "marker0x"}], None, {})
        return (self._try(chat, prompted=True) or "").partition("marker0x")[2]

    @property
    def is_trls_variant(self) -> bool:
        """Whether the generation blocks are TRL's, and not those of the model's own template."""
        return self._variant is not None

    @cached_property
    def _variant(self) -> str | None:
        """TRL's variant of the template, which marks the assistant's text."""
        if not self._masks:
            return None
        try:
            return get_training_chat_template(self._tokenizer)
        except (ValueError, TypeError, TemplateError):  # TRL has none, and tried this one with rows of its own
            return None

    def _source(self, chat: Chat) -> str:
        return self._tokenizer.get_chat_template(chat.options.get("chat_template", self._variant), chat.tools or None)

    def _probe(self, chat: Chat) -> tuple[Dialect, list[Piece]]:
        """Finds the first dialect in which the template renders the tool calls, and what it leaves out in that one."""
        marked = MarkedChat(chat)
        left_out: dict[Dialect, list[Piece]] = {}
        for dialect in DIALECTS:
            text = self._try(in_dialect(marked.chat, dialect))
            if text is None:
                continue
            left_out[dialect] = marked.left_out(text)
            wants_text = marked.has_python_arguments(text) and not self._first_rules
            if coverage.CALLS not in left_out[dialect] and not wants_text:
                return dialect, left_out[dialect]
        if not left_out:  # rendering the row itself will say why the template fails
            return Dialect(empty_content=True), []
        best = min(left_out, key=lambda dialect: coverage.CALLS in left_out[dialect])
        return best, left_out[best]

    def _drops(self, piece: Piece) -> RowFault:
        what = f"the chat template of {MODEL} leaves out {piece.name}"
        if piece.is_metadata:
            return RowFault("data-template-drops", "info", f"{what}, which is taken for metadata", "")
        severity: Severity = "warning" if self._first_rules else "error"
        fix = f"{_OTHER_TEMPLATE}; or change the rows, or add data-template-drops to dataset_accept."
        return RowFault("data-template-drops", severity, what, fix)

    def _try(self, chat: Chat, prompted: bool = False, template: str | None = None) -> str | None:
        try:
            return self._apply(chat, prompted, template)
        except UnusableRow:
            return None

    def _apply(self, chat: Chat, prompted: bool = False, template: str | None = None) -> str:
        """Calls `apply_chat_template`, with the generation prompt if `prompted`. Raises UnusableRow if that fails."""
        messages = chat.messages
        settings = {"tools": chat.tools or None, **chat.options, "tokenize": False}
        if prompted:
            settings["add_generation_prompt"] = True
        try:
            settings["chat_template"] = template or self._source(chat)
            if self._multimodal:
                messages = prepare_multimodal_messages(messages)
            return self._tokenizer.apply_chat_template(messages, **settings)
        except Exception as problem:  # a template is a program, and can raise anything
            reason = str(problem).partition("\n")[0].rstrip(".")
            what = f"the chat template of {MODEL} fails on it: {reason:.200}"
            raise UnusableRow(
                RowFault("data-invalid", "error", what, f"correct the row, or {_OTHER_TEMPLATE}.")
            ) from None


def _with_anchor(tag: re.Match[str]) -> str:
    """A generation tag with an anchor just inside its block. It strips the white space that the tag did."""
    before, end, after = tag.groups()
    if end:
        return f"{{%{before} if true %}}{_GENERATION_ANCHOR}{{% endif %}}{{% endgeneration {after}%}}"
    return f"{{%{before} generation %}}{{% if true %}}{_GENERATION_ANCHOR}{{% endif {after}%}}"
