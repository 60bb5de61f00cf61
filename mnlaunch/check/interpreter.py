"""Follows a shell script statically, through its variables, srun and `bash -c`, to the commands that start training."""

import re
from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from mnlaunch.check import shell_values
from mnlaunch.check.bash_parser import require_parsable, syntax_error
from mnlaunch.check.launches import LaunchCommand, Locate, basename, flags_in_variables, parse_launch
from mnlaunch.check.own_values import gives_own_value
from mnlaunch.check.script import OtherCommand, Script
from mnlaunch.check.shell_syntax import Branch, Command, Syntax
from mnlaunch.check.shell_values import (
    BATCH_RANK,
    MAX_NESTING,
    PER_TASK,
    TASK_RANK,
    UNKNOWN,
    Branches,
    BranchPath,
    always_precedes,
    as_shared,
    as_unknown,
)
from mnlaunch.check.slurm_options import SrunStep, gpus_per_node, parse_slurm_arguments, read_directives, step_of
from mnlaunch.check.sources import Setting, Settings, SourceFile
from mnlaunch.check.task_variables import shared_flags, untouched_variables
from mnlaunch.findings import Finding, Severity, UsageError
from mnlaunch.job.document import wrong_file

MAX_WORDS = 50_000  # the budget of work for one script; see `_Interpreter.spend`
MAX_SHELLS = 5  # inside one another
MAX_PARSES = 20  # of the texts that a script hands to other shells

_CHARACTERS_PER_WORD = 50  # what counts as one word of the budget, where text or variables are copied
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<append>\+?)=(?P<value>.*)", re.ASCII | re.DOTALL)
_PROGRAM_NAME = re.compile(rf"[\w.{UNKNOWN}-]+")
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_SET_UNKNOWN_VALUES = ("for", "read", "unset", "mapfile", "readarray", "let")
_RANK_VARIABLES = ("SLURM_PROCID", "SLURM_NODEID")
_NODE_LIST_VARIABLES = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
_REMOTE_STARTERS = ("ssh", "pdsh", "mpirun", "mpiexec", "clush", "ray", "xargs", "parallel")  # not followed further
_SHELL_COMMANDS = ("bash", "sh", "/bin/bash")
_TRANSPARENT = ("exec", "time", "nohup", "command")  # wrappers that a job need not keep
# Commands that never run their arguments.
_INERT = re.compile(
    r"echo|printf|cat|grep|pgrep|pkill|which|type|pip3?|cd|ls|cp|mv|rm|mkdir|touch|tee|module|ml|source|\.|\[\[?|test"
    r"|hostname|nvidia-smi|sleep|date|sed|awk|chmod|sbatch|git|set|trap|export"
)

# Reads the script that a setting names, or returns None if it is not here.
Opener = Callable[[Setting], SourceFile | None]


@dataclass(frozen=True)
class _Shell:
    """The shell in which a command runs.

    Attributes:
        source: The file that its text comes from.
        step: The srun that started it.
        prefix: The wrappers that it runs inside, such as `apptainer exec IMAGE`.
        depth: The number of shells around it.
        within: The command whose argument is its text, as with `bash -c`. Its own lines then mean nothing in the file.
    """

    source: SourceFile
    variables: MutableMapping[str, str]
    step: SrunStep | None = None
    prefix: tuple[str, ...] = ()
    depth: int = 0
    within: Command | None = None

    def in_file(self, command: Command) -> Command:
        """The command that holds this one's place in the file."""
        return self.within or command

    def setting(self, name: str, value: object, command: Command) -> Setting:
        return Setting(name, value, self.source.file, self.in_file(command).line)

    def wrapped_in(self, words: list[str]) -> "_Shell":
        wrappers = dropwhile(lambda word: word in _TRANSPARENT, words)
        return replace(self, prefix=(*self.prefix, *wrappers))


def read_script(source: SourceFile, open_script: Opener) -> Script:
    """Evaluate a script without running it.

    Raises:
        UsageError: bash cannot parse it, or it is past a limit.
        TimeoutError: Parsing it takes too long.
    """
    syntax = Syntax(source.text)
    require_parsable(source, syntax)
    command_lines = (statement.line for statement in syntax.statements if isinstance(statement, Command))
    first_command = next(command_lines, len(source.text))
    directives, findings = read_directives(syntax.comments, first_command, source.file)
    script = Script(source, directives, findings)
    _Interpreter(script, open_script).run(syntax, _Shell(source, _slurm_variables(directives)))
    return script


def _slurm_variables(directives: Settings) -> dict[str, str]:
    """The variables that Slurm gives the batch shell."""
    nodes = directives["nodes"].count
    gpus = gpus_per_node(directives)
    tasks_per_node = step_of(directives, Settings()).tasks_per_node

    variables = dict.fromkeys(_RANK_VARIABLES, BATCH_RANK)
    variables |= dict.fromkeys(_NODE_LIST_VARIABLES, shell_values.NODE_LIST)
    variables |= dict.fromkeys(shell_values.PER_TASK_VARIABLES, PER_TASK)
    if nodes:
        variables["SLURM_NNODES"] = variables["SLURM_JOB_NUM_NODES"] = str(nodes)
    if gpus:
        variables["SLURM_GPUS_ON_NODE"] = str(gpus)
    if nodes and tasks_per_node:
        variables["SLURM_NTASKS"] = str(nodes * tasks_per_node)
    return variables


def _stray_flags(launch: Command, following: Command, source: SourceFile) -> list[Finding]:
    """Flags that stand as a command of their own below a launch, because a backslash is missing."""
    if not (following.words and re.match(r"--[A-Za-z]", following.words[0])):
        return []
    flag = following.words[0].partition("=")[0]
    message = f"The command above ends before {flag:.60}: training starts without it and the flags after it."
    fix = "end each line above with a backslash, with no space, comment or empty line after it."
    lines_between = source.text.split("\n")[launch.last_line : following.line - 1]
    may_be_notes = any(not line.strip() for line in lines_between)
    severity: Severity = "warning" if may_be_notes else "error"
    return [Finding("syntax-error", message, fix, severity, file=source.file, line=following.line)]


def _spaced_assignment(command: Command, source: SourceFile) -> Finding | None:
    """`NAME = value` runs a command called NAME. The script goes on, so it is an error only where NAME is needed."""
    words = list(dropwhile(lambda word: word in _DECLARATIONS, command.words))
    if len(words) < 2 or not words[1].startswith("="):
        return None
    name = words[0]
    if not name.isidentifier() or _INERT.fullmatch(name):
        return None
    is_read = re.search(rf"\$(\{{{name}\}}|{name}\b)", source.text)
    is_needed = is_read and not re.search(rf"\b{name}=", source.text)
    severity: Severity = "error" if is_needed else "warning"
    message = f"With a space before the =, this does not set {name:.60}."
    fix = "remove the spaces around the =."
    return Finding("syntax-error", message, fix, severity, file=source.file, line=command.line)


def _unwrapped(shell: _Shell) -> _Shell:
    """The shell of a script file. The `bash` that runs the file wraps nothing."""
    if shell.prefix and shell.prefix[-1] in _SHELL_COMMANDS:
        return replace(shell, prefix=shell.prefix[:-1])
    return shell


def _is_run(words: list[str], index: int, command_start: int) -> bool:
    """Whether the word at `index` names a script that is run, and not a file that another command reads."""
    return index == command_start or words[index - 1] in _SHELL_COMMANDS


def _lines_by_word(text: str) -> dict[str, list[int]]:
    """The numbers of the lines that hold each word, comment lines aside."""
    lines: dict[str, list[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.lstrip().startswith("#"):
            for word in re.findall(r"[\w.-]+", line):
                lines.setdefault(word, []).append(number)
    return lines


class _Interpreter:
    """Walks through a script's statements, every branch included, and fills in a `Script`."""

    def __init__(self, script: Script, open_script: Opener) -> None:
        self.script = script
        self.open_script = open_script
        self.environment = Settings()  # what is exported at this point
        self.branch: BranchPath = ()  # that of the present command
        self.assigned_in: dict[str, BranchPath] = {}  # the branch of each variable's last assignment
        self.words_spent = 0
        self.texts_given_to_bash: set[str] = set()
        self.word_lines: dict[str, dict[str, list[int]]] = {}  # `_lines_by_word` of each file

    def spend(self, words: int, shell: _Shell) -> None:
        """Count work against MAX_WORDS. A short script can expand without end, so whatever grows is counted."""
        self.words_spent += words
        if self.words_spent > MAX_WORDS:
            message = f"With its variables expanded, the script passes the limit of {MAX_WORDS:,} words."
            raise wrong_file(message, shell.source.file)

    def run(self, syntax: Syntax, shell: _Shell) -> None:
        """Evaluate the statements of one shell."""
        outer_branch = self.branch
        branches = Branches(shell.variables, outer_branch)
        for name, body in syntax.functions.items():
            if gives_own_value(body.removesuffix("}"), has_own_argument=False):
                shell.variables[f"{name}()"] = PER_TASK
        previous_launch: Command | None = None  # the previous command, if it started training
        for statement in syntax.statements:
            if isinstance(statement, Branch):
                branches.follow(statement)
                continue
            self.branch = branches.path
            if not shell.within:
                self.look_for_typos(statement, previous_launch, shell)
            launches_before = len(self.script.launches)
            self.run_statement(statement, shell, branches)
            previous_launch = statement if len(self.script.launches) > launches_before else None
        self.branch = outer_branch

    def look_for_typos(self, command: Command, previous_launch: Command | None, shell: _Shell) -> None:
        """Record the mistakes that are valid shell."""
        if previous_launch:
            self.script.findings += _stray_flags(previous_launch, command, shell.source)
        spaced = _spaced_assignment(command, shell.source)
        if spaced:
            self.script.findings.append(spaced)
            self.spend(len(shell.source.text) // 100, shell)  # that searched the whole text

    def run_statement(self, command: Command, shell: _Shell, branches: Branches) -> None:
        self.spend(len(command.words) + len(branches.open_blocks) // MAX_NESTING, shell)
        for word in command.outputs:
            name = basename(as_unknown(shell_values.value(word, shell.variables)))
            is_first_write = name not in self.script.written
            self.script.written.add(name)
            self.script.written_texts.pop(name, None)
            if command.stdin and command.words == ["cat"] and is_first_write:
                self.script.written_texts[name] = shell_values.value(command.stdin, shell.variables)

        assignments = list(takewhile(_ASSIGNMENT.fullmatch, command.words))
        words = command.words[len(assignments) :]
        if not words or command.words[0] in _DECLARATIONS:
            self.assign(command, shell, branches)
        elif words[0] in _SET_UNKNOWN_VALUES:
            for name in re.findall(r"\w+", " ".join(words[1:])):
                branches.assign(name, UNKNOWN)
                self.environment.pop(name, None)
        else:
            self.run_command(replace(command, words=words), assignments, shell)

    def assign(self, command: Command, shell: _Shell, branches: Branches) -> None:
        """Evaluate `A=1 B+=2`, or a declaration such as `export A=1 B`."""
        for word in command.words:
            name = word
            assignment = _ASSIGNMENT.fullmatch(word)
            if assignment:
                name = assignment["name"]
                value = shell_values.value(assignment["value"], shell.variables)
                self.spend(len(value) // _CHARACTERS_PER_WORD, shell)
                if assignment["append"]:
                    value = shell.variables.get(name, UNKNOWN)[: shell_values.MAX_VALUE] + value
                branches.assign(name, value)
                self.script.assigned.add(name)
                self.assigned_in[name] = self.branch
                if branches.open_blocks:
                    self.script.conditional.add(name)
            is_exported = command.words[0] == "export" or name in self.environment
            if is_exported and name in shell.variables:
                self.export(shell.setting(name, shell.variables[name], command))

    def export(self, variable: Setting) -> None:
        self.script.exports.append(replace(variable, value=as_unknown(variable.value)))
        self.environment[variable.name] = variable

    def run_command(self, command: Command, assignments: list[str], shell: _Shell) -> None:
        """Evaluate a command that starts a program. The `assignments` before it hold for it alone."""
        script = self.script
        launches_before = len(script.launches)
        beside_before = len(script.beside_launch)
        exports_before = len(script.exports)

        outer_environment = self.environment
        self.spend(len(outer_environment) // _CHARACTERS_PER_WORD, shell)
        self.environment = Settings(outer_environment)
        own_variables = {}
        for assignment in assignments:
            name, _, word = assignment.partition("=")
            own_variables[name] = shell_values.value(word, shell.variables)
        for name, value in own_variables.items():
            self.export(shell.setting(name, value, command))
        self.expand_and_follow(command, shell, own_variables)
        self.environment = outer_environment
        if len(script.launches) > launches_before:
            return

        # It started no training, so what it exported or ran inside itself does not matter.
        del script.beside_launch[beside_before:]
        del script.exports[exports_before:]
        if shell.depth:
            script.beside_launch.append(shell.setting(command.words[0], None, command))
        else:
            script.others.append(OtherCommand(command, self.branch))

    def expand_and_follow(self, command: Command, shell: _Shell, own_variables: dict[str, str]) -> None:
        words: list[str] = []
        for word in command.words:
            fields = shell_values.fields(word, shell.variables)
            self.spend(len(fields) + sum(map(len, fields)) // _CHARACTERS_PER_WORD, shell)
            words += fields
        if not words or _INERT.fullmatch(basename(words[0])):
            return
        stdin = shell_values.value(command.stdin, shell.variables) if command.stdin else None
        if own_variables:  # as in bash, the command's own words do not see them
            shell = replace(shell, variables=ChainMap(own_variables, shell.variables))
        self.follow(words, stdin, shell.in_file(command), shell)

    def follow(self, words: list[str], stdin: str | None, command: Command, shell: _Shell) -> None:
        """Look past srun and wrappers (env, containers, uv run, ...) for a shell, a script or a launcher."""
        locate = self.locator(command, shell)
        wrappers_start = 0  # the first word after the latest srun and its options
        marked_words = list(words)  # with SHARED and UNSET, which only other shells and `shared_flags` need
        words = [as_unknown(word) for word in words]
        for index in range(len(words)):
            if index < wrappers_start:
                continue
            word = words[index]
            assignment = _ASSIGNMENT.fullmatch(marked_words[index])
            if assignment:  # as in `env NAME=value`
                self.export(locate(assignment["name"], assignment["value"]))
                shell = replace(shell, variables=ChainMap({assignment["name"]: assignment["value"]}, shell.variables))
                continue
            program = basename(word)
            if not _PROGRAM_NAME.fullmatch(program):
                continue

            self.spend((len(words) + len(shell.prefix)) // 100, shell)
            arguments = marked_words[index + 1 :]
            wrapped = shell.wrapped_in(words[wrappers_start:index])
            if program == "srun":
                marked_words = [as_shared(word) for word in marked_words]
                words = [as_unknown(word) for word in marked_words]
                stdin = stdin and as_shared(stdin)
                srun = parse_slurm_arguments(words[index + 1 :])
                wrappers_start = index + 1 + srun.length
                if not any(_INERT.fullmatch(argument) for argument in arguments[: srun.length + 1]):
                    self.script.reaches_other_nodes = True
                shell = self.task_shell(srun.options, locate, wrapped)
            elif program in _REMOTE_STARTERS:
                self.script.reaches_other_nodes = True
                return
            elif program == "eval":
                self.run_subshell(" ".join(arguments), command, wrapped)
                return
            elif program in ("bash", "sh", "zsh"):
                if self.run_inline_text(program, arguments, stdin, command, wrapped):
                    return
            elif program in self.script.written_texts and _is_run(words, index, wrappers_start):
                text = self.script.written_texts[program]
                self.run_subshell(as_shared(text) if shell.step else text, command, _unwrapped(wrapped), arguments)
                return
            elif program.endswith((".sh", ".bash", ".slurm")):
                source = self.open_script(locate(program, word))
                if source:
                    self.run_script_file(source, arguments, wrapped)
                    return
            elif launch := parse_launch(words[index:], locate):
                self.add_launch(launch, marked_words[index:], stdin, command, wrapped)
                return

    def task_shell(self, options: Iterable[tuple[str, object]], locate: Locate, shell: _Shell) -> _Shell:
        """The shell of each task that an srun with these options starts."""
        srun_options = Settings()
        for name, value in options:
            srun_options[name] = replace(locate("srun", value), name=f"srun --{name}")
        for name, variable in self.environment.items():
            self.environment[name] = replace(variable, value=as_shared(variable.value))
        variables = {name: as_shared(value) for name, value in shell.variables.items() if not name.endswith("()")}
        variables |= dict.fromkeys(_RANK_VARIABLES, TASK_RANK)
        variables |= dict.fromkeys(shell_values.PER_TASK_VARIABLES, PER_TASK)
        self.spend(len(variables) // _CHARACTERS_PER_WORD, shell)
        return replace(shell, variables=variables, step=step_of(self.script.directives, srun_options))

    def add_launch(
        self, launch: LaunchCommand, words: list[str], stdin: str | None, command: Command, shell: _Shell
    ) -> None:
        """Record a launch. Its `words` still have the markers SHARED and UNSET."""
        launch.branch = self.branch
        last_line = shell.source.text.split("\n")[command.last_line - 1 : command.last_line]
        launch.in_background = bool(re.search(r"(?<![&>])&(?![&>])", "".join(last_line)))
        launch.conditional = {name for name, at in self.assigned_in.items() if not always_precedes(at, self.branch)}
        from_variables = flags_in_variables(launch, self.environment)
        for name, at in from_variables.items():
            value = UNKNOWN if at.name in launch.conditional else at.value
            from_variables[name] = replace(at, value=value)
            launch.flags[name] = replace(at, value=as_unknown(value))
        if shell.step:
            launch.shared_flags = shared_flags(launch, words, from_variables)
        launch.step = shell.step
        launch.prefix = list(shell.prefix)
        for name, variable in self.environment.items():
            launch.environment[name] = replace(variable, value=as_unknown(variable.value))
        if stdin:
            launch.stdin = Setting("stdin", as_unknown(stdin), shell.source.file, command.last_line - stdin.count("\n"))
        self.script.launches.append(launch)

    def run_inline_text(
        self, program: str, arguments: list[str], stdin: str | None, command: Command, shell: _Shell
    ) -> bool:
        """Evaluate `bash -c TEXT` or `bash <<END`. Returns False if the shell is given its commands in another way."""
        flags = list(takewhile(lambda word: word.startswith("-"), arguments))
        operands = arguments[len(flags) :]
        if operands and any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags):
            text = operands[0]
        elif stdin and not operands:
            text = stdin
        else:
            return False
        if program != "zsh":
            self.check_inline_syntax(text, command, shell)
        self.run_subshell(text, command, shell, operands[2:])  # the word after the text is $0
        return True

    def check_inline_syntax(self, text: str, command: Command, shell: _Shell) -> None:
        if not self.may_ask_bash(text):
            return
        error = syntax_error(text)
        if not error:
            return
        reason = shell_values.MARKER.sub("...", error.text)
        message = f"bash cannot parse the command that this line gives it: {reason}."
        fix = "look for a quote or a bracket in the variables that make it up."
        finding = Finding("syntax-error", message, fix, file=shell.source.file, line=command.line)
        if UNKNOWN not in as_unknown(text):
            raise UsageError(finding)
        self.script.findings.append(replace(finding, severity="warning"))  # what is unknown may complete it

    def run_script_file(self, source: SourceFile, arguments: list[str], shell: _Shell) -> None:
        if self.may_ask_bash(source.text):
            require_parsable(source, Syntax(source.text))
        self.run_subshell(source.text, None, replace(_unwrapped(shell), source=source), arguments)

    def may_ask_bash(self, text: str) -> bool:
        """Whether to start `bash -n` for a text. Each is parsed once, and no more than MAX_PARSES of them."""
        if text in self.texts_given_to_bash or len(self.texts_given_to_bash) >= MAX_PARSES:
            return False
        self.texts_given_to_bash.add(text)
        return True

    def run_subshell(
        self, text: str, within: Command | None, shell: _Shell, arguments: list[str] | None = None
    ) -> None:
        """Evaluate a text in a new shell, with `arguments` as $1, $2 and so on."""
        if shell.depth >= MAX_SHELLS:
            return
        self.spend(len(text) // _CHARACTERS_PER_WORD + 20, shell)
        positional = {}
        if arguments:
            positional = {str(number): argument for number, argument in enumerate(arguments, 1)}
            positional["@"] = positional["*"] = shell_values.as_array(arguments)
        if shell.step and not shell.prefix:
            positional = untouched_variables(text, shell.variables, shell.step, self.script) | positional
        variables = ChainMap(positional, shell.variables)
        self.run(Syntax(text), replace(shell, variables=variables, depth=shell.depth + 1, within=within))

    def locator(self, command: Command, shell: _Shell) -> Locate:
        """Places a command's words. One may have come through variables, so it is at its last mention up to there."""
        file = shell.source.file
        if file not in self.word_lines:
            self.word_lines[file] = _lines_by_word(shell.source.text)

        def locate(word: str, value: object) -> Setting:
            lines = self.word_lines[file].get(word, [])
            mentions_so_far = bisect_right(lines, command.last_line)
            line = lines[mentions_so_far - 1] if mentions_so_far else command.line
            return Setting(word, value, file, line)

        return locate
