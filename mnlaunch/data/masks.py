"""Decides which tokens of a rendered conversation are trained."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from mnlaunch.data.cells import BadRow
from mnlaunch.data.chat import Message, texts_of
from mnlaunch.data.report import RowFault
from mnlaunch.data.template import MODEL, ChatTemplate, Rendering, UnusableRow
from mnlaunch.data.turns import Span, TurnNotFound, Turns, shared_start

Mask = list[int]  # 1 for each token that is trained

_UNMARKED = RowFault(
    "chat-template-unmarked",
    "error",
    f"only some of its turns are to be trained, and they cannot be told apart in what the template of {MODEL} writes",
    "set assistant_only_loss, and chat_template_path to a copy with {% generation %}...{% endgeneration %} around the "
    "assistant's turns.",
)


@dataclass(frozen=True)
class Expansion:
    """What a model's processor makes of a text before it tokenizes it: each placeholder becomes one image's text."""

    placeholder: str = ""
    texts: Sequence[str] = ()

    def applied_to(self, text: str) -> str:
        """Expands a text, or the start of one. Raises BadRow if it has more placeholders than there are images."""
        if not self.texts:
            return text
        first, *rest = text.split(self.placeholder)
        if len(rest) > len(self.texts):
            raise BadRow(f"its text has {self.placeholder}, where it has no image", "remove the token.")
        return first + "".join(image + piece for image, piece in zip(self.texts, rest, strict=False))

    def moved(self, position: int, text: str) -> int:
        """Where a position of `text` lies once that is expanded."""
        return len(self.applied_to(text[:position])) if self.texts else position


class EndTokens:
    """The tokens with which a model ends a turn or a text.

    Attributes:
        ids: Its end-of-sequence token, and the one that its chat template writes after the assistant's text.
        spellings: Those tokens as text.
        closes_turns: Whether the chat template writes one of them after the assistant's last text.
        prompt_ending: How a prompt that the template has rendered ends, if that has a special token. Else empty.
        between_turns: The special token that follows the assistant's text when another turn comes, if one does.
        tokenizer_adds_start: Whether the tokenizer puts the beginning-of-sequence token before every text.
        tokenizer_adds_end: Whether it puts the end-of-sequence token after every text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special = {index for index, token in added.items() if token.special} - {tokenizer.unk_token_id}
        ending = tokenizer.encode(template.turn_ending(is_last=True), add_special_tokens=False)
        closers = [token for token in ending if token in self._special]
        self.ids = {token for token in (tokenizer.eos_token_id, *closers[:1]) if token is not None}
        self.spellings = tuple(tokenizer.convert_ids_to_tokens(sorted(self.ids)))
        self.closes_turns = bool(closers)
        prompt_ending = template.generation_prompt().strip()
        is_distinct = not self._special.isdisjoint(tokenizer.encode(prompt_ending, add_special_tokens=False))
        self.prompt_ending = prompt_ending if is_distinct else ""
        following = tokenizer.encode(template.turn_ending(is_last=False).strip(), add_special_tokens=False)
        self.between_turns = next((token for token in following[:1] if token in self._special), None)
        bare = tokenizer.encode("a", add_special_tokens=False)
        framed = tokenizer.encode("a")
        self.tokenizer_adds_start = framed[:1] == [tokenizer.bos_token_id] != bare[:1]
        self.tokenizer_adds_end = framed[-1:] == [tokenizer.eos_token_id] != bare[-1:]

    def is_blank(self, token: int) -> bool:
        return not self._tokenizer.decode([token]).strip()

    def _last_word(self, ids: list[int], end: int) -> int | None:
        """The last token before the index `end` that is not blank."""
        return next((ids[index] for index in reversed(range(end)) if not self.is_blank(ids[index])), None)

    def through_end_of_turn(self, ids: list[int], end: int) -> int:
        """Moves the `end` of a turn's tokens past the token that ends the turn, if that comes next.

        Some templates write it outside their generation block. Others have none but the next turn's first token.
        """
        last = self._last_word(ids, end)
        if last in self.ids:
            return end
        for index in range(end, len(ids)):
            token = ids[index]
            if token in self.ids or (token in self._special and last not in self._special):
                return index + 1
            if not self.is_blank(token):
                break
        return end


class ChatTokens:
    """The tokens of one rendered conversation, and masks over them. A mask that cannot be found raises UnusableRow.

    Args:
        tokenizer: The model's.
        template: The one that has rendered it.
        rendering: The conversation and its text.
        end_tokens: The model's, or None to end each turn where the template's marks do.
        expansion: That of the conversation's images, if it has any.

    Attributes:
        ids: The tokens.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: ChatTemplate,
        rendering: Rendering,
        end_tokens: EndTokens | None,
        expansion: Expansion | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._rendering = rendering
        self._end_tokens = end_tokens
        self._expansion = expansion or Expansion()
        text = self._expansion.applied_to(rendering.text)
        self._encoded = tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
        self.ids: list[int] = self._encoded["input_ids"]

    def assistant_mask(self) -> Mask:
        """1 for what the assistant writes, with the token that ends each of its turns."""
        spans = self._template.generation_spans(self._rendering)
        messages = self._rendering.chat.messages
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if spans is None:
            spans = [self._answer(index) for index in answers]
        elif self._end_tokens and self._template.is_trls_variant:
            # Where thinking is off by default, TRL's variant writes a turn's reasoning outside its generation block.
            spans += [self._answer(index) for index in answers if _has_reasoning(messages[index])]
        return self._mask(self._with_end_token(self._tokens_in(span)) for span in spans)

    def mask_without(self, turns: Collection[int]) -> Mask:
        """0 for the messages with these indices."""
        ranges = []
        for index in turns:
            try:
                tokens = self._tokens_in(self._turns.whole(index))
            except TurnNotFound:
                raise UnusableRow(_UNMARKED) from None
            if self._rendering.chat.messages[index]["role"] == "assistant":
                tokens = self._with_blanks(self._with_end_token(tokens))
            ranges.append(tokens)
        return [1 - bit for bit in self._mask(ranges)]

    def completion_mask(self, prompt_turns: int) -> Mask:
        """1 for what follows the first `prompt_turns` messages and the generation prompt."""
        prompt = self._template.prompt(self._rendering.chat, prompt_turns)
        prompt_ids = self._tokenizer.encode(self._expansion.applied_to(prompt), add_special_tokens=False, verbose=False)
        start = shared_start(prompt_ids, self.ids)
        # The template may write a prompt differently once more turns follow, as by moving the system text.
        if self._end_tokens and self._encoded.encodings and not self._rendering.text.startswith(prompt):
            start = max(start, self._tokens_in(self._answer(prompt_turns)).start)
        return self._mask([range(start, len(self.ids))])

    @cached_property
    def _turns(self) -> Turns:
        return self._template.turns(self._rendering)

    def _answer(self, index: int) -> Span:
        try:
            return self._turns.answer(index)
        except TurnNotFound:
            raise UnusableRow(_UNMARKED) from None

    @cached_property
    def _offsets(self) -> list[tuple[int, int]]:
        if not self._encoded.encodings:  # only a fast tokenizer knows its tokens' characters
            what = f"only some of its turns are to be trained, and the tokenizer of {MODEL} cannot place its tokens"
            raise UnusableRow(_UNMARKED._replace(what=what, fix="give the rows as `prompt` and `completion`."))
        return self._encoded.encodings[0].offsets

    def _tokens_in(self, span: Span) -> range:
        """The indices of the tokens that have a character in the span."""
        span = Span(*(self._expansion.moved(position, self._rendering.text) for position in span))
        first = bisect_right(self._offsets, span.start, key=lambda offset: offset[1])
        end = bisect_left(self._offsets, span.end, key=lambda offset: offset[0])
        return range(first, end)

    def _with_end_token(self, tokens: range) -> range:
        if self._end_tokens is None:
            return tokens
        return range(tokens.start, self._end_tokens.through_end_of_turn(self.ids, tokens.stop))

    def _with_blanks(self, tokens: range) -> range:
        """With the white space that follows, which a template may write only when another turn comes."""
        stop = tokens.stop
        while self._end_tokens and stop < len(self.ids) and self._end_tokens.is_blank(self.ids[stop]):
            stop += 1
        return range(tokens.start, stop)

    def _mask(self, ranges: Iterable[range]) -> Mask:
        mask = [0] * len(self.ids)
        for tokens in ranges:
            mask[tokens.start : tokens.stop] = [1] * len(tokens)
        return mask


def _has_reasoning(message: Message) -> bool:
    return any(kind == "reasoning" for _text, kind in texts_of(message))
