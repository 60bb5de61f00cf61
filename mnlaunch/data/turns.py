"""Finds where each turn of a conversation stands in its rendering, for any chat template.

Rendering each prefix of the conversation would take quadratic time, and fails for a template that treats the last turn
in its own way. So the conversation is rendered once with anchors around its texts, which places the texts. What the
template writes between two texts is then learnt from a window of one or two messages that ends at the border.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mnlaunch.data.chat import Chat, Message, TextKind, with_texts

# Renders a conversation, with or without the generation prompt. It gives None where the template fails.
Render = Callable[[Chat, bool], str | None]

# No filter of a template changes these characters.
_ANCHOR = re.compile(r"~\^(\d+)\.(\d+)\^~")
_TAG = re.compile(r"<[^<>\s]*>|\[/?\w+\]")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z|\[/?\w*\Z")
_TRAILING_TAGS = re.compile(r"(?:\s|<[^<>\s]*>)+\Z")
_QUESTION = {"role": "user", "content": "x"}


class TurnNotFound(Exception):
    """The rendering cannot be divided into the conversation's turns."""


class Span(NamedTuple):
    """A range of characters in a rendering."""

    start: int
    end: int


class _Place(NamedTuple):
    """Where a message's texts stand: from the first one's start to the last one's end, which has the anchor `last`."""

    start: int
    end: int
    last: int


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many characters, or tokens, two sequences start with alike."""
    count = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        count += 1
    return count


def _anchor(message: int, number: int) -> str:
    return f"~^{message}.{number}^~"


def _anchored(given: Message, index: int, *, names: bool, shorten: bool = False) -> Message:
    """The message with an anchor before and after each text.

    Args:
        given: The message.
        index: Its place in the conversation that will be rendered.
        names: Whether the names of its tool calls count as texts.
        shorten: Whether to put one letter in place of each text, so that many messages come out the same.
    """
    count = 0

    def enclose(text: str) -> str:
        nonlocal count
        count += 2
        return _anchor(index, count - 2) + text + _anchor(index, count - 1)

    def change(text: str, _kind: TextKind) -> str:
        return enclose("x" if shorten else text)

    message = with_texts(given, change)
    if names and "tool_calls" in given:
        message["tool_calls"] = []
        for call in given["tool_calls"]:
            function = call["function"] | {"name": enclose(call["function"]["name"])}
            message["tool_calls"].append(call | {"function": function})
    return message


class Turns:
    """The turns of one rendered conversation. Its methods raise TurnNotFound.

    Args:
        chat: The conversation.
        text: Its rendering.
        render: Renders a conversation with the same template.
        render_window: The same, for short conversations that many rows share. It should have a cache.
        anchors: Without them, each border is found by rendering all the messages before it.
    """

    def __init__(self, chat: Chat, text: str, render: Render, render_window: Render, anchors: bool = True) -> None:
        self._chat = chat
        self._text = text
        self._render = render
        self._render_window = render_window
        self._places: dict[int, _Place] = {}
        self._anchors_names = False
        if anchors:
            self._place_texts()

    def answer(self, index: int) -> Span:
        """What the model writes for a message: all that follows the generation prompt, up to the turn's end."""
        place = self._places.get(index)
        if index == 0:
            return Span(place.start if place else 0, self._border(1))
        start = self._after_prompt(index)
        if place:
            start = min(start, place.start)
        return Span(start, self._border(index + 1))

    def whole(self, index: int) -> Span:
        """A message with its header and its end."""
        place = self._places.get(index)
        if place and self._chat.messages[index]["role"] in ("system", "developer"):  # it may stand in another turn
            return Span(place.start, place.end)
        try:
            start = self._border(index) if index else 0
        except TurnNotFound:  # some templates cannot render a system message alone
            if not place:
                raise
            start = place.start
        return Span(min(start, place.start) if place else start, self._border(index + 1))

    def _place_texts(self) -> None:
        """Finds the texts, unless the anchors change the rendering. A template may act on a tool's name."""
        for names in (True, False):
            messages = [_anchored(message, index, names=names) for index, message in enumerate(self._chat.messages)]
            anchored = self._render(Chat(messages, self._chat.tools, self._chat.options), False)
            if anchored is not None and _ANCHOR.sub("", anchored) == self._text:
                self._places = _places_in(anchored)
                self._anchors_names = names
                return

    def _border(self, count: int) -> int:
        """Where the first `count` messages end."""
        if count == len(self._chat.messages):
            return len(self._text)
        for start, tail_of in self._tails(count):
            closing = tail_of(False)
            if closing is not None and self._fits(start, closing):
                return start + self._matching(start, closing)
        raise TurnNotFound

    def _after_prompt(self, index: int) -> int:
        """Where the generation prompt before a message ends, as far as the rendering has that prompt."""
        for start, tail_of in self._tails(index):
            closing, prompted = tail_of(False), tail_of(True)
            if closing is None or prompted is None:
                continue
            ends = []
            if self._fits(start, closing):
                ends.append(start + self._matching(start, prompted))
            # The turn before may end otherwise once it is not the last. The prompt is then looked for by itself.
            if start and index in self._places and index - 1 in self._places:
                prompt = prompted[shared_start(closing, prompted) :]
                header = _TRAILING_TAGS.sub("", prompt)
                position = self._text.find(header, start, self._places[index].start) if header else -1
                if position >= 0:
                    ends.append(position + self._matching(position, prompt))
            if ends:
                return max(ends)
        raise TurnNotFound

    def _fits(self, start: int, closing: str) -> bool:
        """Whether the rendering has `closing` at `start`, but for what a template writes only at the very end."""
        rest = closing[self._matching(start, closing) :]
        words = re.findall(r"[^\W_]+", _TAG.sub(" ", rest))
        return all(word.lower() == "assistant" for word in words)  # some always add the generation prompt

    def _matching(self, start: int, tail: str) -> int:
        """How many characters of `tail` the rendering has from `start`. Half a tag does not count."""
        if self._text.startswith(tail, start):
            return len(tail)
        common = tail[: shared_start(tail, self._text[start : start + len(tail)])]
        return len(_UNFINISHED_TAG.sub("", common))

    def _tails(self, count: int) -> Iterator[tuple[int, Callable[[bool], str | None]]]:
        """Ways to learn what ends the first `count` messages, the cheapest first.

        Each is a position in the rendering, and a function that gives what the template writes from there on, with or
        without the generation prompt.
        """
        messages, tools, options = self._chat.messages, self._chat.tools, self._chat.options
        last = next((index for index in reversed(range(count)) if index in self._places), None)
        if last is not None:
            place = self._places[last]
            first = last
            while first and messages[first]["role"] in ("tool", "ipython"):  # a result needs its call
                first -= 1
            window = [_QUESTION] if messages[first]["role"] == "assistant" else []
            window += messages[first:last]
            window.append(_anchored(messages[last], 0, names=self._anchors_names, shorten=True))
            window += messages[last + 1 : count]
            anchor = _anchor(0, place.last)
            yield place.end, self._tail_after(anchor, Chat(window, None, options))
            # A template may need the system text and the tools, or write them into the user's last turn.
            system = messages[:1] if first and messages[0]["role"] == "system" else []
            yield place.end, self._tail_after(anchor, Chat(system + window, tools, options))
        prefix = Chat(messages[:count], tools, options)
        yield 0, lambda prompted: self._render(prefix, prompted)

    def _tail_after(self, anchor: str, window: Chat) -> Callable[[bool], str | None]:
        def tail(prompted: bool) -> str | None:
            _, found, after = (self._render_window(window, prompted) or "").partition(anchor)
            return _ANCHOR.sub("", after) if found else None

        return tail


def _places_in(anchored: str) -> dict[int, _Place]:
    """Where each message's texts stand once the anchors are removed. Of a text that is repeated, the first counts."""
    places: dict[int, _Place] = {}
    seen = set()
    removed = 0
    for match in _ANCHOR.finditer(anchored):
        position = match.start() - removed
        removed += len(match[0])
        if match[0] in seen:
            continue
        seen.add(match[0])
        index = int(match[1])
        start = places[index].start if index in places else position
        places[index] = _Place(start, position, int(match[2]))
    return places
