"""Evaluates shell words and variables statically. What only running the script would tell becomes a marker."""

import ast
import operator
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import NamedTuple

from mnlaunch.check.own_values import gives_own_value
from mnlaunch.check.shell_syntax import Branch, array_items

# Markers are private-use characters: they survive being quoted, stored in a variable and parsed again by `bash -c`.
UNKNOWN = "\ue000"
BATCH_RANK = "\ue001"  # a rank variable as the batch shell sees it: 0, whichever node gets it
TASK_RANK = "\ue002"  # a rank variable as each task of srun sees it
_BREAK = "\ue003"  # between the fields of a word, or the items of an array
PER_TASK = "\ue004"  # a host name or a random number, of which each shell that works it out gets its own
NODE_LIST = f"\ue005{UNKNOWN}"  # Slurm's short form of the job's nodes, such as gpu[1-4]
# These two exist only inside srun's tasks, and `as_unknown` removes them from all that is kept of a script.
SHARED = "\ue006"  # an unknown value that all tasks have alike, since the shell that starts srun has worked it out
UNSET = "\ue007"  # a variable that nothing in the script sets
MARKER = re.compile("[\ue000-\ue007]")

PER_TASK_VARIABLES = (
    *("HOSTNAME", "SLURMD_NODENAME", "SLURM_TOPOLOGY_ADDR", "RANDOM", "SRANDOM", "EPOCHSECONDS", "EPOCHREALTIME"),
    *("$", "BASHPID", "PPID", "SLURM_TASK_PID"),
)

MAX_VALUE = 1 << 16  # characters; a longer value is unknown
MAX_NESTING = 40  # of quotes and substitutions


class _Delimited(NamedTuple):
    """How a quotation or substitution ends, and which characters can open another one inside it."""

    closer: str
    inner_openers: str


_BY_OPENER = {
    '"': _Delimited('"', "\\$`"),
    "`": _Delimited("`", "\\"),
    "(": _Delimited(")", "\\$`'\"("),
    "{": _Delimited("}", "\\$`'\""),
}
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?!$-]", re.ASCII)
# The inside of ${NAME}, ${NAME[@]} or ${NAME:-default}.
_BRACED = re.compile(
    r"(?P<name>[A-Za-z_]\w*|[\d@*])(?P<subscript>\[[@*]\])?(?::?(?P<operator>[-=?])(?P<default>.*))?",
    re.ASCII | re.DOTALL,
)
# ${HOSTNAME%%.*}, ${NODES[$SLURM_NODEID]} and the like, whose value is as much a task's own as their variable's.
_SHORT_NAME = re.compile(r"(?P<name>\w+)%%?\.\*")
_ITEM = re.compile(r"\w+\[\$?\{?(?P<name>[A-Za-z_]\w*)\}?\]")
_SPECIAL = re.compile(r"""['"`\\$(){}]""")
_LITERAL = re.compile(r"""[^\\$`'"]+""")
# Schedulers and wrappers set these, so a script's default for one says little.
_SET_FROM_OUTSIDE = re.compile(r"SLURM|RANK|MASTER|ADDR|NODE|WORLD|HOST|MACHINE|IP$", re.I)
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}

Variables = Mapping[str, str]
BranchPath = tuple[object, ...]  # an object for each branch, from the outermost


def is_known(text: str) -> bool:
    """Whether a value holds no marker, and so is the same whenever and wherever the script runs."""
    return not MARKER.search(text)


def as_shared(text: str) -> str:
    """A value as srun's tasks get it from the shell that starts srun."""
    return text.replace(UNKNOWN, SHARED).replace(PER_TASK, SHARED)


def as_unknown(text: str) -> str:
    """A value without the markers SHARED and UNSET."""
    return text.replace(SHARED, UNKNOWN).replace(UNSET, UNKNOWN)


def is_shared(text: str) -> bool:
    """Whether all of srun's tasks certainly have this value alike."""
    return not re.search(f"[{UNKNOWN}{TASK_RANK}{PER_TASK}]", text)


def fields(word: str, variables: Variables, depth: int = 0) -> list[str]:
    """The arguments that one word of a command becomes, after expansion and word splitting."""
    text = _expand(word, variables, depth, split=True)
    arguments = [field for field in text.split(_BREAK) if field]
    if not arguments and word[:1] in "'\"" and "@" not in word:  # "" is one empty argument, and an empty "$@" is none
        return [""]
    return arguments


def value(word: str, variables: Variables, depth: int = 0) -> str:
    """What a variable holds after `NAME=word`."""
    if word.startswith("(") and depth < MAX_NESTING:
        items = []
        for item in array_items(word):
            items += fields(item, variables, depth + 1)
        return as_array(items)
    return _expand(word, variables, depth, split=False).replace(_BREAK, " ")


def as_array(items: list[str]) -> str:
    """The value of a variable that is an array of these items."""
    text = "".join(_BREAK + item for item in items)
    return text if len(text) <= MAX_VALUE else UNKNOWN


@dataclass
class _BlockVariable:
    """A variable that a conditional block assigns.

    Attributes:
        before: Its value when the block opened.
        after: What it may hold after any of the branches that have ended; None until one has.
    """

    before: str
    after: str | None = None


def always_precedes(earlier: BranchPath, later: BranchPath) -> bool:
    """Whether a command in the branch `earlier` has run whenever one further down, in the branch `later`, runs."""
    return later[: len(earlier)] == earlier


class Branches:
    """Tracks assignments through conditional blocks.

    Inside a branch, that branch's assignments hold. After the block, a variable may have any branch's value, or its
    old one.

    Attributes:
        path: The branches around the present command, those in outer shells included.
    """

    def __init__(self, variables: MutableMapping[str, str], path: BranchPath = ()) -> None:
        self.variables = variables
        self.path = path
        self.open_blocks: list[dict[str, _BlockVariable]] = []

    def assign(self, name: str, value: str) -> None:
        if self.open_blocks:
            self.open_blocks[-1].setdefault(name, _BlockVariable(self.variables.get(name, UNKNOWN)))
        self.variables[name] = value

    def follow(self, mark: Branch) -> None:
        """Open a block, go on to its next branch, or close it."""
        if mark is Branch.OPEN:
            self.open_blocks.append({})
            self.path += (object(),)
            return
        if not self.open_blocks:
            return
        self._end_branch()
        self.path = self.path[:-1]
        if mark is Branch.NEXT:
            self.path += (object(),)
        else:
            for name, variable in self.open_blocks.pop().items():
                assert variable.after is not None
                self.assign(name, _either(variable.before, variable.after))

    def _end_branch(self) -> None:
        """Note what the branch has assigned, and undo it for the next one."""
        for name, variable in self.open_blocks[-1].items():
            if variable.after is None:
                variable.after = self.variables[name]
            else:
                variable.after = _either(self.variables[name], variable.after)
            self.variables[name] = variable.before


def _either(one: str, other: str) -> str:
    """The value of a variable that may hold either. If one only adds words to the other, the common words are kept."""
    if one == other:
        return one
    shorter, longer = sorted((one, other), key=len)
    if not shorter or not longer.startswith(shorter):
        return UNKNOWN
    around_the_join = longer[len(shorter) - 1 : len(shorter) + 1]
    if re.search(rf"[\s{_BREAK}]", around_the_join):
        return f"{shorter}{_BREAK}{UNKNOWN}"
    return UNKNOWN


def _expand(word: str, variables: Variables, depth: int, split: bool, quoted: bool = False) -> str:
    """Remove a word's quotes and expand its variables.

    Args:
        word: The text, as the script has it.
        variables: Those that are known. Any other expands to UNKNOWN.
        depth: The number of quotations and substitutions around the word.
        split: Whether the blanks in an unquoted expansion separate fields.
        quoted: Whether the word is the inside of double quotes.
    """
    parts = []
    size = 0
    index = 0
    while index < len(word):
        char = word[index]
        literal = _LITERAL.match(word, index)
        name = _NAME.match(word, index + 1) if char == "$" else None
        if literal:
            end = literal.end()
            part = literal[0]
        elif quoted and char in "'\"":
            end = index + 1
            part = char
        elif name:
            end = name.end()
            part = variables.get(name[0], UNKNOWN)
        else:
            end = _end_of(word, index)
            part = _expand_construct(word[index:end], variables, depth + 1, quoted)

        size += len(part)
        if size > MAX_VALUE:
            return UNKNOWN
        if char == "$" and split and not quoted:
            part = re.sub(r"[ \t\n]+", _BREAK, part)
        parts.append(part)
        index = end
    return "".join(parts)


def _end_of(word: str, start: int, depth: int = 0) -> int:
    """The index after the escape, quotation or substitution that opens at `start`."""
    opener = word[start]
    if opener == "\\":
        return min(start + 2, len(word))
    if opener == "'":
        closing_quote = word.find("'", start + 1)
        return closing_quote + 1 if closing_quote >= 0 else len(word)
    if opener == "$":
        if word.startswith(("(", "{"), start + 1):
            return _end_of(word, start + 1, depth)
        return start + 1

    delimited = _BY_OPENER[opener]
    index = start + 1
    while special := _SPECIAL.search(word, index):
        if special[0] == delimited.closer:
            return special.end()
        if special[0] in delimited.inner_openers and depth < MAX_NESTING:
            index = _end_of(word, special.start(), depth + 1)
        else:
            index = special.end()
    return len(word)


def _expand_construct(text: str, variables: Variables, depth: int, quoted: bool) -> str:
    """The value of one escape, quotation or substitution."""
    if depth > MAX_NESTING:
        return UNKNOWN
    if text.startswith("\\"):
        return _unescape(text, quoted)
    if text.startswith("'"):
        return text[1:-1]
    if text.startswith('"'):
        return _expand(text[1:-1], variables, depth, split=False, quoted=True)
    if text.startswith("$(("):
        return _arithmetic(_expand(text[3:-2], variables, depth, split=False), variables)
    if text.startswith("${"):
        return _expand_braces(text[2:-1], variables, depth)
    if text.startswith("$("):
        return _output(text[2:-1], variables, depth)
    if text.startswith("`"):
        return _output(text[1:-1], variables, depth)
    return "$" if text == "$" else UNKNOWN


def _output(command: str, variables: Variables, depth: int) -> str:
    """The marker for what a command prints. A function's is kept like a variable, under its name with brackets."""
    function = variables.get(f"{command.strip().partition(' ')[0]}()")
    if function:
        return function
    words = _expand(command, variables, depth, split=False)
    own_marker = re.search(f"[{TASK_RANK}{PER_TASK}]", words)
    if not gives_own_value(command, has_own_argument=bool(own_marker)):
        return UNKNOWN
    return own_marker[0] if own_marker else PER_TASK


def _unescape(escape: str, quoted: bool) -> str:
    char = escape[1:]
    if char == "\n":  # a continued line
        return ""
    if quoted and char not in '$`"\\':  # inside double quotes, the backslash stays before any other character
        return escape
    return char


def _expand_braces(inside: str, variables: Variables, depth: int) -> str:
    braced = _BRACED.fullmatch(inside)
    if not braced:
        derived = _SHORT_NAME.fullmatch(inside) or _ITEM.fullmatch(inside)
        origin = variables.get(derived["name"]) if derived else None
        return origin if origin in (PER_TASK, TASK_RANK) else UNKNOWN
    name = braced["name"]
    text = variables.get(name, UNKNOWN)
    if braced["operator"] in ("-", "="):
        default = _expand(braced["default"], variables, depth, split=False)
        is_unset = text == UNSET or (not variables.get(name) and not _SET_FROM_OUTSIDE.search(name))
        if is_unset:
            return default
        if text == SHARED and not is_shared(default):  # it may be empty
            return UNKNOWN
    if braced["subscript"] == "[*]":
        return text.replace(_BREAK, " ").lstrip()
    return text


def _arithmetic(expression: str, variables: Variables) -> str:
    """The value of `$((expression))`. One that depends on the rank or the task is that marker."""
    text = re.sub(r"[A-Za-z_]\w*", lambda name: variables.get(name[0], UNKNOWN)[:200], expression[:200]).strip()
    marker = re.search(f"[{BATCH_RANK}{TASK_RANK}{PER_TASK}]", text)
    if marker:
        return marker[0]
    if not is_known(text):
        return SHARED if is_shared(text) else UNKNOWN
    if not re.fullmatch(r"[\d +*/%()-]{1,99}", text):
        return UNKNOWN
    try:
        return str(_evaluate(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError):
        return UNKNOWN


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        apply = _OPERATORS[type(node.op)]
        return int(apply(_evaluate(node.left), _evaluate(node.right)))
    raise ValueError
