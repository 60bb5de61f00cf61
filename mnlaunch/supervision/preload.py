"""What a node's fork server imports, and whether a user's script behaves the same in a fork of it."""

import ast
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from mnlaunch.compat.versions import TRAINING_LIBRARIES
from mnlaunch.job.schema import Job
from mnlaunch.job.script import TRL_SCRIPTS, file_of, is_module
from mnlaunch.runtime.forks import FIRST_FORK

COLD_VARIABLE = "MNLAUNCH_COLD_START"

LAUNCHER_IMPORTS = ("torch", FIRST_FORK, "accelerate.commands.launch", "torch.distributed.run")
_DEEPSPEED = "deepspeed.launcher.runner"  # accelerate imports DeepSpeed whatever the engine
_LIBRARIES = {*TRAINING_LIBRARIES, "huggingface_hub", "mnlaunch"}
_HARMLESS = {"packaging", "yaml", "tqdm", "psutil", "rich", "PIL", "requests"}  # which neither set nor patch anything
_MOST_SCRIPT_BYTES = 1 << 20
# The source of a call or an assignment's target that changes the environment or the import path.
_CHANGE = r"(\[.*\]|\.(update|setdefault|pop|clear|insert|append|extend|remove))?"
_STATE = re.compile(rf"(\w+\.)?environb?{_CHANGE}|sys\.(path|modules|meta_path){_CHANGE}|(\w+\.)?(putenv|unsetenv)")


@dataclass(frozen=True)
class ScriptImports:
    """The training libraries that the fork server may import for a script, or why it may import none."""

    libraries: tuple[str, ...] = ()  # `module` or `module:name`, in the script's order
    obstacle: str | None = None  # why they must not be imported before the script starts


class _Import(NamedTuple):
    line: int
    name: str  # `module` or `module:name`

    @property
    def package(self) -> str:
        return re.split("[.:]", self.name)[0]


def imports_for(job: Job, environ: Mapping[str, str]) -> list[str]:
    """The modules that the fork server imports for a job, in order.

    Preflight's worker is the first fork. DeepSpeed comes last, since some releases initialise CUDA.
    """
    if environ.get(COLD_VARIABLE) == "1":
        return [*LAUNCHER_IMPORTS, _DEEPSPEED]
    trainer = read_script(job.script, job.env).libraries if job.script else ["mnlaunch.training.sft"]
    return [*LAUNCHER_IMPORTS, "mnlaunch.training.rank", *trainer, _DEEPSPEED]


def read_script(script: str, env: Mapping[str, str] = os.environ) -> ScriptImports:
    """Finds a script's top-level imports of the training libraries, without running it.

    They cannot be made early if the script may prepare for them: libraries read variables as they are imported, and
    some packages patch them, or must come before them.

    Args:
        script: A path or a module's name.
        env: The ranks' variables, whose PYTHONPATH may hold that module.
    """
    try:
        with open(file_of(script, env.get("PYTHONPATH", "")), "rb") as file:
            tree = ast.parse(file.read(_MOST_SCRIPT_BYTES))
            if file.read(1):
                return ScriptImports(obstacle=f"{script} is too long to examine")
        change = next(filter(_changes_state, ast.walk(tree)), None)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):  # the rank will say what is wrong
        return ScriptImports(obstacle=f"{script} cannot be examined")
    imports = _imports_in(tree)
    if script.startswith(TRL_SCRIPTS) and is_module(script):  # they import inside `main`, and prepare nothing
        return ScriptImports(tuple(one.name for one in imports if one.package in _LIBRARIES))
    if isinstance(change, ast.expr):
        return ScriptImports(obstacle=f"{script}:{change.lineno} changes the environment or the import path")

    top_level_lines = {node.lineno for node in tree.body}
    libraries = [one for one in imports if one.line in top_level_lines and one.package in _LIBRARIES]
    known_packages = _LIBRARIES | _HARMLESS | sys.stdlib_module_names
    for one in imports:
        follows_libraries = bool(libraries) and one.line > libraries[-1].line
        if one.package not in known_packages and not follows_libraries:
            return ScriptImports(obstacle=f"{script}:{one.line} imports {one.package} before the training libraries")
    return ScriptImports(tuple(one.name for one in libraries))


def _changes_state(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute | ast.Name) and bool(_STATE.fullmatch(ast.unparse(node.func)))
    is_target = isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load)
    return is_target and bool(_STATE.fullmatch(ast.unparse(node)))


def _imports_in(tree: ast.Module) -> list[_Import]:
    """All imports at any depth, by line."""
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [_Import(node.lineno, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            imports += [_Import(node.lineno, f"{module}:{alias.name}") for alias in node.names]
    return sorted(imports, key=lambda one: one.line)


def obstacle_to_forks(script: str | None) -> str | None:
    """Why the ranks must start as new interpreters, or None if they may be forks of this process.

    It is called in a fork of the server, for each attempt, since the script may have been edited.
    """
    folders = [str(Path.cwd())]
    if script and not is_module(script):
        folders.append(str(Path(script).resolve().parent))
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names:
            continue
        local = PathFinder.find_spec(name, folders)
        if not local or not local.origin:
            continue
        imported = vars(module).get("__file__")
        if imported and Path(local.origin).resolve() != Path(imported).resolve():
            return f"{local.origin} takes the place of the installed {name}"
    return read_script(script).obstacle if script else None
