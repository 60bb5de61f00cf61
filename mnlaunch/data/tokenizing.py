"""Turns one row into the tokens and labels that TRL's SFTTrainer would give it, whatever forms the other rows have."""

from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

from mnlaunch.artifacts import row_rules
from mnlaunch.data.accounting import account_for
from mnlaunch.data.cells import BadRow, check_size, size_of
from mnlaunch.data.chat import Chat
from mnlaunch.data.formats import Form, Standardizer, alpaca_as_text, is_alpaca, messages_of
from mnlaunch.data.image_files import ImageSource
from mnlaunch.data.masks import ChatTokens, EndTokens, Mask
from mnlaunch.data.messages import Message, unknown_roles
from mnlaunch.data.model import Model
from mnlaunch.data.report import RowFault
from mnlaunch.data.splits import Options
from mnlaunch.data.table import Row
from mnlaunch.data.template import ChatTemplate, UnusableRow
from mnlaunch.data.turns import shared_start

IGNORED = -100  # the label of a token that is not trained
EXPANSION_KEY = "<expansion>"  # under which a standard row carries the `Expansion` of its images

NOTHING_TO_LEARN = RowFault(
    "data-nothing-to-learn",
    "warning",
    "it has nothing to learn: its text, its completion or the assistant's part is empty or missing",
    "fill it in, or remove the row. The assistant's role must be `assistant`.",
)
_NO_END = RowFault(
    "data-no-end-of-turn",
    "warning",
    "its trained tokens do not end with an end-of-turn token, so the model will not learn to stop",
    "set eos_token, or set chat_template_path to a template that ends the assistant's text with a token of this model.",
)
_WEIGHT = RowFault(
    "data-weight-ignored",
    "warning",
    "a message is marked as not to be trained, and this run, which an earlier release began, trains it",
    "start a new run, in another output_dir, to have such turns masked.",
)
NO_TURNS = RowFault(
    "data-not-conversational",
    "warning",
    "assistant_only_loss is set, and it is plain text, so all of it is trained",
    "give it as `messages`, or remove assistant_only_loss.",
)


class PlacedImage(NamedTuple):
    """An image of a tokenized row: where it is, a hash of its bytes, and the indices of its tokens."""

    source: ImageSource
    checksum: int
    span: range


@dataclass
class Tokens:
    """A tokenized row.

    Attributes:
        input_ids: Its tokens. Empty if the row cannot be used.
        labels: The same tokens, with IGNORED for those that are not trained. An encoder-decoder's are its target's.
        faults: What is wrong with the row.
        is_chat: Whether it went through the chat template.
        is_text: Whether it is plain text that is trained throughout, so that packing may split it.
        rejected: A preference pair's rejected sequence. The other fields are then the chosen one's.
        images: Its images, in order.
    """

    input_ids: list[int]
    labels: list[int]
    faults: list[RowFault] = field(default_factory=list)
    is_chat: bool = False
    is_text: bool = False
    rejected: "Tokens | None" = None
    images: list[PlacedImage] = field(default_factory=list)

    @property
    def sequences(self) -> list["Tokens"]:
        """The one sequence of an example, or the two of a pair."""
        return [self, self.rejected] if self.rejected else [self]


def is_unlabelled(labels: list[int]) -> bool:
    """Whether none of these tokens is trained."""
    return labels.count(IGNORED) == len(labels)


class RowTokenizer:
    """Tokenizes one example of any form, and labels the tokens that are trained.

    Attributes:
        model: The model whose tokenizer and chat template it uses.
        identity: Everything that decides its results, for a cache key.
    """

    def __init__(self, model: Model, options: Options) -> None:
        tokenizer = model.tokenizer
        self.model = model
        self._tokenizer = tokenizer
        self._standard = Standardizer.of(options)
        self._assistant_only: bool = options.get("assistant_only_loss", False)
        self._completion_only: bool | None = options.get("completion_only_loss")  # None: wherever there is a prompt
        self._first_rules = row_rules.are_first(options)
        self._template = ChatTemplate(
            tokenizer, masks=self._assistant_only, multimodal=model.multimodal, first_rules=self._first_rules
        )
        self._end_tokens = EndTokens(tokenizer, self._template)
        self._added_ids = set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id}
        self.identity = [model.identity, self._standard, self._assistant_only, self._completion_only, self._first_rules]

    def __call__(self, given: Row) -> Tokens:
        """Tokenizes a row as it was read. One that cannot be used has no tokens, and a fault that is an error."""
        try:
            return self._tokenize(*self._standard(given))
        except BadRow as problem:
            return Tokens([], [], [RowFault("data-invalid", "error", str(problem), problem.fix)])
        except UnusableRow as problem:
            return Tokens([], [], [problem.fault])

    def _tokenize(self, form: Form, row: Row) -> Tokens:
        column_faults = account_for(form, row, self._standard)
        tokens = self.tokenize_standard(form, row)
        tokens.faults += column_faults
        return tokens

    def tokenize_standard(self, form: Form, row: Row) -> Tokens:
        """Tokenizes a row that is in a standard form. Raises BadRow or UnusableRow if it cannot be used."""
        if form == "input_ids":
            return self._pretokenized(row)
        messages = messages_of(form, row)
        has_prompt = form == "prompt and completion"
        if has_prompt and not messages:
            return self._plain(row["prompt"], row["completion"])
        if has_prompt and not self._tokenizer.chat_template and is_alpaca(row):
            return self._plain(alpaca_as_text(row["prompt"]), row["completion"][0]["content"])
        if self.model.config.is_encoder_decoder:
            raise BadRow("an encoder-decoder trains on `prompt` and `completion` text", "use those two columns.")
        if messages:
            return self._chat(row, messages, prompt_turns=len(row["prompt"]) if has_prompt else 0)
        tokens = self._plain(None, row[self._standard.text_field])
        if self._assistant_only:
            tokens.faults.append(NO_TURNS)
        return tokens

    def _pretokenized(self, row: Row) -> Tokens:
        """A row that brings its own `input_ids`, and perhaps labels or masks."""
        ids = row["input_ids"]
        labels = row.get("labels")
        masks = self._given_masks(row)
        if not self.model.config.is_encoder_decoder:
            for column in [*masks, labels or ids]:
                if len(column) != len(ids):
                    raise BadRow("its labels or masks are not as long as its input_ids")
        if labels is None:
            labels = _labels(ids, masks)
        elif not self._first_rules and not self.model.config.is_encoder_decoder:
            labels = _labels(labels, masks)
        if row.get("attention_mask") is not None and not self._first_rules:
            ids, labels = self._without_padding(ids, labels, row["attention_mask"])

        used = set(ids) | (set(labels) - {IGNORED})
        if used and (min(used) < 0 or max(used) >= self.model.vocabulary_size):
            reason = f"it has token ids outside the model's vocabulary of {self.model.vocabulary_size}"
            raise BadRow(reason, "tokenize it with this model's tokenizer, or give the text.")
        faults = [NOTHING_TO_LEARN] if is_unlabelled(labels) else []
        return Tokens(ids, labels, faults, is_text=labels == ids)

    def _without_padding(self, ids: list[int], labels: list[int], mask: list[int]) -> tuple[list[int], list[int]]:
        """A pretokenized row's tokens and labels, without those that its attention mask hides."""
        if len(mask) != len(ids):
            raise BadRow("its attention_mask is not as long as its input_ids")
        if not set(mask) <= {0, 1}:
            reason = "its attention_mask has other values than 0 and 1, as one that numbers packed sequences does"
            raise BadRow(reason, "give each sequence a row of its own, and set packing.")
        if not self.model.config.is_encoder_decoder:
            return list(compress(ids, mask)), list(compress(labels, mask))
        # The mask is the encoder's. The target's padding has none.
        padding = {IGNORED, self._tokenizer.pad_token_id} - {self._tokenizer.eos_token_id}
        end = len(labels)
        while end and labels[end - 1] in padding:
            end -= 1
        return list(compress(ids, mask)), labels[:end]

    def _given_masks(self, row: Row) -> list[Mask]:
        """The masks of a pretokenized row. By default, TRL applies a completion_mask only beside the two texts."""
        completion_only = self._completion_only
        if completion_only is None:
            has_texts = row.get("prompt") is not None and row.get("completion") is not None
            completion_only = has_texts or not self._first_rules
        names = ["assistant_masks"]
        if completion_only:
            names.append("completion_mask")
        return [row[name] for name in names if row.get(name) is not None]

    def _plain(self, prompt: str | None, target: str) -> Tokens:
        """Text without a chat template, ended with the end token. `prompt` is None for a row that is one text."""
        eos = self._tokenizer.eos_token or ""
        text = target.removesuffix(eos)
        faults = []
        if not text.strip():
            faults.append(NOTHING_TO_LEARN)
        if not eos:
            faults.append(_NO_END)
        if self.model.config.is_encoder_decoder:
            encoded = self._tokenizer(prompt, text_target=target, verbose=False)
            ids = self._without_repeated_ends(encoded["input_ids"], prompt or "")
            return Tokens(ids, self._without_repeated_ends(encoded["labels"], target), faults)

        ids = self._ids((prompt or "") + target + ("" if self._is_ended(target) else eos))
        masks = []
        if prompt is not None and (self._completion_only is not False or self._assistant_only):
            start = shared_start(self._ids(prompt), ids)  # tokens can merge across the border
            masks.append([0] * start + [1] * (len(ids) - start))
        return Tokens(ids, _labels(ids, masks), faults, is_text=prompt is None)

    def _is_ended(self, text: str) -> bool:
        """Whether the text has its end token already, as one that a chat template has rendered does."""
        if self._first_rules:
            return text.endswith(self._tokenizer.eos_token or "")
        return text.rstrip().endswith(self._end_tokens.spellings)

    def _ids(self, text: str) -> list[int]:
        ids = self._tokenizer(text=text, verbose=False, return_attention_mask=False)["input_ids"]
        return self._without_repeated_ends(ids, text)

    def _without_repeated_ends(self, ids: list[int], text: str) -> list[int]:
        """A text's tokens, without a start or end token that the tokenizer has added where the text has its own."""
        if self._first_rules:
            return ids
        bos = self._tokenizer.bos_token
        if self._end_tokens.tokenizer_adds_start and bos and text.lstrip().startswith(bos):
            ids = ids[1:]
        if self._end_tokens.tokenizer_adds_end and self._is_ended(text):
            ids = ids[:-1]
        return ids

    def _chat(self, row: Row, messages: list[Message], prompt_turns: int) -> Tokens:
        """A conversation, through the chat template. Its first `prompt_turns` messages are the row's prompt."""
        masked_turns = {index for index, message in enumerate(messages) if message.get("weight") == 0}
        messages = [_without_mark(message) for message in messages]
        if not self._first_rules:
            messages = [self._unrendered(message) for message in messages]
        given = Chat(messages, row.get("tools"), row.get("chat_template_kwargs") or {})
        rendering = self._template.render(given)
        if not self._first_rules:  # the headers of many short turns can be far longer than their texts
            check_size(size_of(rendering.text), "B of text")
        end_tokens = None if self._first_rules else self._end_tokens
        tokens = ChatTokens(self._tokenizer, self._template, rendering, end_tokens, row.get(EXPANSION_KEY))

        masks = []
        if self._assistant_only:
            masks.append(tokens.assistant_mask())
            masked_turns = {index for index in masked_turns if messages[index]["role"] == "assistant"}
        if prompt_turns and self._completion_only is not False:
            masks.append(tokens.completion_mask(prompt_turns))
            masked_turns -= set(range(prompt_turns))
        faults = list(rendering.faults)
        if masked_turns and self._first_rules:
            faults.append(_WEIGHT)
            masked_turns = set()
        if masked_turns:
            masks.append(tokens.mask_without(masked_turns))
        labels = _labels(tokens.ids, masks)

        trained_answers = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index >= prompt_turns and index not in masked_turns:
                trained_answers.append(message)
        closing = self._missing_end(messages, trained_answers, labels)
        labels += closing
        faults += self._chat_faults(messages, trained_answers, labels)
        return Tokens(tokens.ids + closing, labels, faults, is_chat=True)

    def _unrendered(self, message: Message) -> Message:
        """The message without an end token that the template would repeat. Raises BadRow for a rendered prompt."""
        content = message.get("content")
        if not isinstance(content, str):
            return message
        ends = self._end_tokens
        text = content.rstrip()
        if message["role"] == "user" and ends.prompt_ending and text.endswith(ends.prompt_ending):
            fix = "to train it as it is, rename its columns to prompt and completion in an entry of `datasets`."
            raise BadRow("its question has been through the chat template already, and would go through it again", fix)
        if message["role"] == "assistant" and ends.closes_turns:
            for spelling in ends.spellings:
                if text.endswith(spelling):
                    return message | {"content": text.removesuffix(spelling)}
        return message

    def _missing_end(self, messages: list[Message], answers: list[Message], labels: list[int]) -> list[int]:
        """Under assistant_only_loss, the last turn's end token, if the template writes it only between turns."""
        token = self._end_tokens.between_turns
        if token is None or not self._assistant_only or self._first_rules:
            return []
        ends_with_text = bool(answers) and messages[-1] is answers[-1] and "tool_calls" not in messages[-1]
        return [token] if ends_with_text and not self._ends_turn(labels) else []

    def _chat_faults(self, messages: list[Message], answers: list[Message], labels: list[int]) -> list[RowFault]:
        """What is wrong with a conversation, of which `answers` are the assistant's messages that are trained."""
        faults = []
        if not any(map(_says_something, answers)) or is_unlabelled(labels):
            faults.append(NOTHING_TO_LEARN)
        elif messages[-1] is answers[-1] and not self._ends_turn(labels):
            faults.append(_NO_END)
        for role in unknown_roles(messages):
            what = f"a message has the role {role!r:.40}, which the model is unlikely to know"
            faults.append(RowFault("data-role-unknown", "warning", what, "use system, user, assistant or tool."))
        return faults

    def _ends_turn(self, labels: list[int]) -> bool:
        """Whether the last trained token, blank ones aside, is one that can end a turn."""
        for label in reversed(labels):
            if label != IGNORED and not self._end_tokens.is_blank(label):
                return label in self._added_ids or label in self._end_tokens.ids
        return False


def _without_mark(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}


def _says_something(message: Message) -> bool:
    content = message.get("content")
    if isinstance(content, str):
        content = content.strip()
    return bool(content or message.get("tool_calls"))


def _labels(ids: list[int], masks: list[Mask]) -> list[int]:
    """The tokens, with IGNORED wherever one of the masks is 0."""
    labels = list(ids)
    for mask in masks:
        labels = [label if bit else IGNORED for label, bit in zip(labels, mask, strict=True)]
    return labels
