"""The pydantic types of the options under `train`, one for each kind that train_options.json records.

A kind is a name such as "int", a choice such as "no|steps|epoch", or alternatives such as "int or str".
"""

from functools import cache
from typing import Annotated, Any, Literal, Union

from pydantic import (
    BeforeValidator,
    Field,
    Json,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from mnlaunch.job.document import SWITCHES, as_number

_BOOLEANS = SWITCHES | {"1": True, "0": False}


def as_bool(value: Any) -> bool | None:
    """The switch that a value is or spells, such as `yes` or `0`. None for any other value."""
    return _BOOLEANS.get(str(value).strip().lower())


def as_list(value: Any) -> Any:
    """A single value stands for a list of that one value."""
    return value if isinstance(value, list) else [value]


def _as_typed(value: Any, info: ValidationInfo) -> Any:
    """Gives back the text of a scalar that YAML read as a number or a switch: `run_name: 1.10` is not 1.1."""
    if isinstance(value, str | dict | list):
        return value
    spelling = info.context
    return spelling or str(value)


def _whole_number(value: Any) -> Any:
    """`1e3` is a float to YAML."""
    number = as_number(value)
    if isinstance(number, float) and number.is_integer():
        return int(number)
    return number


def _item_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _choice_word(value: Any) -> str:
    if value is False:  # YAML tools write `no` as false
        return "no"
    return str(value).strip().lower()


def _unchanged(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    check(value)
    return value


def _none_or(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Where text is not meant, the word `None` is Python's None."""
    return None if value == "None" else validate(value)


_Text = Annotated[StrictStr, BeforeValidator(_as_typed)]
_Number = Annotated[StrictInt | StrictFloat, BeforeValidator(as_number)]
_JsonObjectText = Annotated[Json[dict[str, Any]], WrapValidator(_unchanged)]

# The type of each kind other than "str", and how a message describes it.
_TYPES: dict[str, Any] = {
    "bool": Annotated[StrictBool, BeforeValidator(as_bool)],
    "int": Annotated[StrictInt, BeforeValidator(_whole_number)],
    "float": _Number,
    "numbers": Annotated[list[_Number], BeforeValidator(as_list)],
    # One name may stand alone: the ranks' parser makes a list of it.
    "list": Annotated[list[Annotated[StrictStr, BeforeValidator(_item_text)]], Field(strict=True)] | _Text,
    "dict": dict[Any, Any] | _JsonObjectText,
}
_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "numbers": "a list of numbers",
    "list": "a list of names or texts",
    "dict": "a mapping",
    "str": "text",
}


def converted(kind: str, value: Any, spelling: str | None) -> Any:
    """An option's value in the type of its kind. None stays None.

    Args:
        kind: The option's kind.
        value: What YAML made of the value.
        spelling: The value as it was typed, if it is a scalar.

    Raises:
        pydantic.ValidationError: The value is not of that kind.
    """
    if value is None or kind == "any":
        return value
    return _adapter(kind).validate_python(value, context=spelling)


def expected(kind: str) -> str:
    """What to give for an option of this kind, as in "a whole number or text"."""
    if "|" in kind:
        return f"one of {kind.replace('|', ', ')}"
    return " or ".join(_DESCRIPTIONS[name] for name in kind.split(" or "))


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    if kind == "str":
        return TypeAdapter(_Text)
    if "|" in kind:
        choices: Any = Literal[tuple(kind.split("|"))]
        return TypeAdapter(Annotated[choices, BeforeValidator(_choice_word)])
    # Beside another kind, "str" takes only what is text already.
    types = tuple(StrictStr if name == "str" else _TYPES[name] for name in kind.split(" or "))
    first_that_fits: Any = types[0]
    if len(types) > 1:
        first_that_fits = Annotated[Union[types], Field(union_mode="left_to_right")]  # noqa: UP007
    return TypeAdapter(Annotated[first_that_fits, WrapValidator(_none_or)])
