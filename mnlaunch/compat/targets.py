"""A name in a library that mnlaunch patches or relies on, and the check that it is still what it was."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import wrapt

from mnlaunch.compat import versions
from mnlaunch.findings import Failure

DECLARED: list["Target"] = []

# Takes the stock function, bound to its object; that object; and the call's arguments and keywords.
Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


@dataclass(eq=False)
class Target:
    """A name in a library that mnlaunch depends on. Making one declares it, and `startup.check` then examines it.

    Attributes:
        path: "module:name" or "module:Class.name".
        parameters: A function's first parameters, without self. Any after them must be optional.
        uses: Names that the function's code must mention. They show that a patched name is still called, or an
            attribute still set.
        replaced: Whether mnlaunch has patched it, after which only its presence can be checked.
    """

    path: str
    parameters: str | None = None
    uses: str = ""
    replaced: bool = False

    def __post_init__(self) -> None:
        DECLARED.append(self)

    @property
    def library(self) -> str:
        return self.path.partition(":")[0].partition(".")[0]

    def get(self) -> Any:
        """The library's object. Raises a finding if it has changed."""
        if problem := self.problem():
            raise Failure(versions.unsupported(self.library, problem))
        return pkgutil.resolve_name(self.path)

    def replace(self, value: object) -> None:
        """Puts `value` in its place, if it is still what it was."""
        self.get()
        is_in_a_class = "." in self.path.partition(":")[2]
        owner, _, name = self.path.rpartition("." if is_in_a_class else ":")
        setattr(pkgutil.resolve_name(owner), name, value)
        self.replaced = True

    def wrap(self, wrapper: Wrapper) -> None:
        """From now on, each call goes through `wrapper`. Unlike `replace`, it keeps a class method's other wrappers."""
        self.get()
        module, _, name = self.path.partition(":")
        wrapt.wrap_function_wrapper(module, name, wrapper)
        self.replaced = True

    def problem(self) -> str | None:
        """What has changed, as a sentence. None if nothing has."""
        name = self.path.replace(":", ".")
        try:
            found = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError):
            return f"{name} is missing."
        if self.replaced or (self.parameters is None and not self.uses):
            return None
        if not callable(found):
            return f"{name} is not a function."
        taken = [each for each in inspect.signature(found).parameters.values() if each.name not in ("self", "cls")]
        if taken and taken[0].kind == inspect.Parameter.VAR_POSITIONAL:  # a profiler's or a logger's wrapper
            return None
        if self.parameters is not None and not _takes(taken, self.parameters.split()):
            now = ", ".join(each.name for each in taken)
            before = ", ".join(self.parameters.split())
            return f"{name} takes ({now}), not ({before})."
        if self.uses:
            unused = set(self.uses.split()) - _names(inspect.unwrap(found).__code__)
            if unused:
                return f"{name} does not use {', '.join(sorted(unused))}."
        return None


def _takes(taken: list[inspect.Parameter], expected: list[str]) -> bool:
    """Whether a function's parameters begin with the `expected` names, and it can be called with only those."""
    first = taken[: len(expected)]
    rest = taken[len(expected) :]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    optional = all(each.default is not each.empty or each.kind in variadic for each in rest)
    return [each.name for each in first] == expected and optional


def _names(code: CodeType) -> set[str]:
    """Its globals, attributes and strings, and those of the functions inside it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return names
