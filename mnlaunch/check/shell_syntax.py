"""A shell script's commands and branches, in order, as tree-sitter parses them. It reads past errors."""

import re
import time
from dataclasses import dataclass, field
from enum import Enum, auto

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

MAX_SECONDS = 2  # of CPU time; the largest script allowed takes a twentieth of that

_BASH = Language(tree_sitter_bash.language())
_COMMANDS = ("command", "declaration_command", "unset_command", "variable_assignments", "variable_assignment")
_BLOCKS = (
    "if_statement",
    "case_statement",
    "while_statement",
    "for_statement",
    "c_style_for_statement",
    "function_definition",
)

# Valid shell that the grammar misreads. The parser sees underscores there, and words are cut from the real text.
_MASKED = re.compile(
    r"""[^\x01-\x7f]                          # one byte for each character keeps the offsets
    | \\[^\n'"] | `\#[^`\n]*+`                # it loses an escaped blank, and the ` that ends a comment
    | \$[\w@*?!$-] | \$\{[\w\[\]@*]*+\}       # it ends the word $A/x/$B/y early
    | \$\(\((?:[^()\n"]|\([^()\n"]*+\))*+\)\) # it knows less arithmetic than bash
    | (?<=\w)\+?=(?![(=])                     # after A=1 B=2, it takes `elif` for a command
    | \bexport(?=[ \t]+\w+=[^(])              # and, with the = masked, it expects only names after export
    """,
    re.VERBOSE | re.ASCII,
)
# It also ends a here-document at any line that begins with the delimiter, and allows no & or ; after one.
_HERE_DOCUMENT = re.compile(
    r"""^[^#\n]*?(?<!<)(?P<operator><<-?)[ \t]*(?P<quote>['"\\]?)(?P<name>[A-Za-z_][\w.-]*+)(?:\\\n|.)*+\n?
    (?P<body>(?:.*+\n)*?)(?:[ \t]*+(?P<end>(?P=name))[ \t]*$|.*+\Z)""",
    re.VERBOSE | re.MULTILINE,
)


class Branch(Enum):
    """Marks, among a script's statements, the commands that may not run.

    OPEN and CLOSE enclose an `if`, a `case`, a loop, a function, or the right side of `&&` or `||`. NEXT begins
    another branch of the same block.
    """

    OPEN = auto()
    NEXT = auto()
    CLOSE = auto()


@dataclass
class Command:
    """One simple command, or a line of assignments.

    Attributes:
        words: Its words, still quoted and unexpanded.
        piped: Whether it reads another command's output.
        stdin: Its here-document, as one quoted word.
        outputs: The words that name the files to which its output is redirected.
    """

    line: int
    last_line: int
    words: list[str] = field(default_factory=list)
    piped: bool = False
    stdin: str | None = None
    outputs: list[str] = field(default_factory=list)


class Syntax:
    """A parsed script, flattened into a list. Making one raises TimeoutError if parsing takes too long.

    Attributes:
        statements: The commands in order, with the marks of the blocks around them.
        comments: The comments that begin a line, by line number.
        functions: The body of each function, by its name.
    """

    def __init__(self, text: str) -> None:
        self.statements: list[Command | Branch] = []
        self.comments: dict[int, str] = {}
        self.functions: dict[str, str] = {}
        self._text = text
        self._latest_command = Command(1, 1)
        self._here_documents = _find_here_documents(text)

        root = _parse(_hide_here_documents(text, self._here_documents))
        pending: list[Node | Branch] = [root]  # a stack in place of recursion: a script may nest to any depth
        previous_type = ""
        while pending:
            item = pending.pop()
            if isinstance(item, Branch):
                self.statements.append(item)
            else:
                pending += reversed(self._visit(item, previous_type))
                previous_type = item.type

    def _visit(self, node: Node, previous_type: str) -> list[Node | Branch]:
        """Record what the node says, and return what is to be visited next."""
        line = node.start_point.row + 1
        if previous_type in ("&&", "||"):
            return [Branch.OPEN, node, Branch.CLOSE]
        if node.type == "function_definition":
            name, *_ = _words(node.children_by_field_name("name"), self._text) or [""]
            self.functions[name] = self._text[node.start_byte : node.end_byte].partition("{")[2]
        if node.type in _BLOCKS:
            header = Command(line, line)
            loop_variable = _words(node.children_by_field_name("variable"), self._text)
            if loop_variable:
                header.words = ["for", *loop_variable]
            self.statements += [Branch.OPEN, header]
            return [*node.children, Branch.CLOSE]
        if node.type in _COMMANDS:
            parts = [node] if node.type == "variable_assignment" else node.children
            arguments = [part for part in parts if not part.type.endswith("_redirect")]
            self._add_commands(arguments, piped=previous_type in ("|", "|&"))
            return [part for part in parts if part.type in ("file_redirect", "comment")]
        if node.type.endswith(("_substitution", "test_command")):
            return []

        if node.type in ("elif_clause", "else_clause", "case_item"):
            self.statements.append(Branch.NEXT)
        elif node.type == "file_redirect":
            self._add_redirect(node)
        elif node.type == "comment" and node.start_point.column == 0:
            self.comments[line] = self._text[node.start_byte : node.end_byte]
        return list(node.children)

    def _add_commands(self, parts: list[Node], piped: bool) -> None:
        """Add a command for each line. The grammar lets one run on into the next line, as after `a | b | c`."""
        for line_parts in _split_at_newlines(parts, self._text):
            first_line = line_parts[0].start_point.row + 1
            last_line = line_parts[-1].end_point.row + 1
            self._latest_command = Command(first_line, last_line, _words(line_parts, self._text), piped)
            self.statements.append(self._latest_command)
            piped = False

    def _add_redirect(self, node: Node) -> None:
        """Attach a redirection, or a here-document that is hidden as one, to the command before it."""
        command = self._latest_command
        command.last_line = max(command.last_line, node.end_point.row + 1)
        # The grammar takes the arguments after a redirection for more destinations.
        target, *arguments = _words(node.children_by_field_name("destination"), self._text) or [""]
        command.words += arguments

        offsets = {part.type: part.start_byte for part in node.children}
        if offsets.keys() & {">", ">>", "&>", "&>>"}:
            command.outputs.append(target)
        elif offsets.get("<") in self._here_documents:
            document = self._here_documents[offsets["<"]]
            command.last_line = node.start_point.row + document[0].count("\n")
            command.stdin = _as_quoted_word(document)


def _find_here_documents(text: str) -> dict[int, re.Match[str]]:
    """The here-documents that are closed, by the offset of their `<<`."""
    return {match.start("operator"): match for match in _HERE_DOCUMENT.finditer(text) if match["end"]}


def _hide_here_documents(text: str, documents: dict[int, re.Match[str]]) -> str:
    """The text with each `<<END` turned into `< END`, and its body into blanks. Offsets and lines stay the same."""
    chars = list(text)
    for document in documents.values():
        operator = slice(*document.span("operator"))
        chars[operator] = "<".ljust(len(document["operator"]))
        body = slice(document.start("body"), document.end())
        chars[body] = re.sub(".", " ", text[body])
    return "".join(chars)


def _as_quoted_word(document: re.Match[str]) -> str:
    """A word that expands as a here-document does: not at all if its delimiter is quoted."""
    body = document["body"]
    if document["quote"]:
        escaped = body.replace("'", "'\\''")
        return f"'{escaped}'"
    escaped = re.sub(r'(\\.)|"', lambda match: match[1] or '\\"', body)
    return f'"{escaped}"'


def array_items(array: str) -> list[str]:
    """The words of `(a "b c")`, still quoted."""
    text = f"A={array}"
    node = _parse(text).named_descendant_for_byte_range(len("A="), len(text))
    if not node or node.type != "array":
        return []
    return _words(node.named_children, text)


def _parse(text: str) -> Node:
    """The tree of a text, within MAX_SECONDS: recovering from thousands of open brackets takes quadratic time."""
    masked = _MASKED.sub(lambda match: "_" * len(match[0]), text).encode()
    deadline = time.thread_time() + MAX_SECONDS

    def read(offset: int, _point: object) -> bytes:
        if time.thread_time() >= deadline:
            return b""  # the parser takes this for the end of the text
        return masked[offset : offset + 256]

    tree = Parser(_BASH).parse(read)
    if time.thread_time() >= deadline:
        raise TimeoutError
    return tree.root_node


def _split_at_newlines(nodes: list[Node], text: str) -> list[list[Node]]:
    lines: list[list[Node]] = []
    for node in nodes:
        if not lines or "\n" in _between(lines[-1][-1], node, text):
            lines.append([])
        lines[-1].append(node)
    return lines


def _words(nodes: list[Node], text: str) -> list[str]:
    """The text of the nodes as words. Nodes with no blank between them are one word."""
    words: list[str] = []
    previous = None
    for node in nodes:
        if node.type == "comment" or node.is_missing:
            continue
        if previous is None or _between(previous, node, text):
            words.append("")
        words[-1] += text[node.start_byte : node.end_byte]
        previous = node
    return words


def _between(left: Node, right: Node, text: str) -> str:
    """The text between two nodes, without line continuations."""
    return text[left.end_byte : right.start_byte].replace("\\\n", "")
