"""TRL's flag parser, extended to every value that a job can hold: mappings, lists, nulls and any text."""

import json
import types
import typing
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from trl import TrlParser

from mnlaunch.compat import versions
from mnlaunch.findings import Finding, UsageError, nearest
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.train import RENAMED, options, other_method_fix
from mnlaunch.methods import DEFAULT_METHOD, METHODS, MethodSpec

_LEFT_TO_TRL = object()  # what `_decode` returns for a value that TRL's parser reads well


class Flag(NamedTuple):
    """A flag as it was spelt, and the words that follow it."""

    spelling: str
    words: list[str]


class FlagParser(TrlParser):
    """Reads `--name=VALUE` as JSON where that gives one of the option's types, and else as TRL does.

    Args:
        groups: The dataclasses whose fields are the options.
        method: The method that they belong to, for messages.
    """

    def __init__(self, groups: Sequence[type], method: MethodSpec = DEFAULT_METHOD) -> None:
        self._method = method
        self._types: dict[str, set[type]] = {}
        for group in groups:
            for name, hint in typing.get_type_hints(group).items():
                self._types[name] = types_of(hint)
        super().__init__(groups, allow_abbrev=False)

    def parse(self, argv: list[str]) -> list[Any]:
        """One object for each group."""
        return list(self.parse_args_into_dataclasses(argv))

    def parse_known_args(self, args: list[str], namespace: Namespace | None = None) -> tuple[Namespace, list[str]]:
        """argparse's step. It gets only the flags that are not decoded here. Of a repeated option, the last counts."""
        for_argparse: list[str] = []
        decoded: dict[str, Any] = {}
        for spelling, words in _split_into_flags(args):
            name = spelling.removeprefix("--").replace("-", "_")
            if name in RENAMED:
                name = RENAMED[name]
                spelling = f"--{name}"
            accepted = self._types.get(name, set())
            if not words and bool in accepted:  # TRL wants a value after --bf16, which people have always written bare
                words = ["true"]

            decoded.pop(name, None)
            if not accepted:  # argparse has a --no_NAME for each switch that is on by default
                decoded.pop(name.removeprefix("no_"), None)
            value = _decode(words[0], accepted) if accepted and len(words) == 1 else _LEFT_TO_TRL
            if value is not _LEFT_TO_TRL:
                decoded[name] = value
            elif len(words) == 1 and spelling.startswith("--"):
                for_argparse.append(f"{spelling}={words[0]}")  # joined, since the value may start with a dash
            else:
                for_argparse += [spelling, *words]

        parsed, unknown = super().parse_known_args(for_argparse, namespace)
        if unknown:  # now, since making the training options joins the process group
            raise UsageError(self._unknown_flag(unknown[0]))
        vars(parsed).update(decoded)
        return parsed, []

    def error(self, message: str) -> NoReturn:
        libraries = f"trl {versions.installed('trl')} with transformers {versions.installed('transformers')}"
        raise UsageError(Finding("invalid-value", f"{libraries} refuses {message.rstrip('.')}.", "see --help."))

    def _unknown_flag(self, word: str) -> Finding:
        flag = word.partition("=")[0]
        name = flag.lstrip("-").replace("-", "_")
        if name in options(self._method.name) and name not in self._types:
            return versions.lacks_option(name)
        fix = other_method_fix(name, self._method.name)
        if not fix:
            guess = nearest(name, self._types)
            fix = f"did you mean --{guess}?" if guess else "see --help."
        return Finding("unknown-key", f"{flag} is not an option of TRL's {self._method.label}.", fix)


def method_in(argv: list[str]) -> MethodSpec:
    """The method that the flags name, which decides what other flags there are. The parser refuses an unknown one."""
    name = DEFAULT_METHOD.name
    for spelling, words in _split_into_flags(argv):
        if spelling == "--method" and words:
            name = words[0].strip('"')
    return METHODS.get(name, DEFAULT_METHOD)


def is_given(name: str, argv: list[str]) -> bool:
    """Whether the flags set this option, under its present name or an old one."""
    names = [flag.spelling.removeprefix("--").replace("-", "_") for flag in _split_into_flags(argv)]
    return name in (RENAMED.get(given, given) for given in names)


def _split_into_flags(argv: list[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in argv:
        if word.startswith("--") or not flags:
            spelling, equals, value = word.partition("=")
            flags.append(Flag(spelling, [value] if equals else []))
        else:
            flags[-1].words.append(word)
    return flags


def types_of(hint: Any) -> set[type]:
    """The plain types that a type hint allows: `list[str] | None` gives list and NoneType."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(types_of, typing.get_args(hint)))
    if origin is typing.Literal:
        return {bool} if False in typing.get_args(hint) else {str}
    return {origin or hint}


def _decode(text: str, accepted: set[type]) -> Any:
    """A flag's value as one of the `accepted` types, or `_LEFT_TO_TRL`."""
    if bool in accepted and as_bool(text) is not None:
        return as_bool(text)
    # Of an option that is text or something else, TRL's parser would take only one of the two.
    is_text_or_more = str in accepted and bool(accepted & {list, bool})
    if_not_json = text if is_text_or_more else _LEFT_TO_TRL
    if text == "None" and str not in accepted:
        text = "null"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return if_not_json
    if isinstance(value, str) and str not in accepted and list in accepted:
        return [value]
    if isinstance(value, dict) and str in accepted:  # transformers reads these itself, and the numbers quoted in them
        return _LEFT_TO_TRL
    return value if type(value) in accepted else if_not_json
