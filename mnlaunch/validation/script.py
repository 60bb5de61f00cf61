"""Reads a user's script, without running it, for what the ranks refuse under TP. Other modules are not followed."""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mnlaunch.compat.transformers.loop import NOT_UNDER_TP
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.text import read_bytes
from mnlaunch.methods import METHODS


def _class_names(*references: str | None) -> list[str]:
    """The class of each "module:Class" that is given."""
    return [reference.rpartition(":")[2] for reference in references if reference]


_OWN_TRAINERS = _class_names(
    *(method.trainer for method in METHODS.values()),
    *(method.encoder_decoder_trainer for method in METHODS.values()),
)
# By library, the classes and functions with which a script trains correctly under TP. All of TRL's trainers do.
_TP_SAFE_TRAINERS = {
    "transformers": ["Trainer", "Seq2SeqTrainer"],
    "mnlaunch": ["make_trainer", "prepare", "main", *_OWN_TRAINERS],
}
# Bounds on the walk through a script's own classes.
_MAX_SUBCLASSES = 6
_MAX_BASES = 4
_USE_A_TRAINER = "train with transformers' Trainer or one of TRL's, or set parallel.tp to 1."


@dataclass(frozen=True)
class _Trainer:
    """A way in which the script may train."""

    known: bool = True  # False for a class from another module, which only the ranks can judge
    refusal: Finding | None = None


def tp_findings(path: str) -> list[Finding]:
    """Whether the script at `path` trains in a way that works under TP.

    They are errors if every trainer in it is refused, and warnings if that depends on what it does when it runs.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # about the script's escape sequences
            tree = ast.parse(read_bytes(path))
    except UsageError:
        return [_unchecked(path, "It cannot be read here")]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as problem:
        return [_unchecked(path, "This Python cannot parse it", getattr(problem, "lineno", None))]

    script = _Script(path, tree)
    trainers = list(script.trainers()) or list(script.own_loops())
    refusals = list(dict.fromkeys(trainer.refusal for trainer in trainers if trainer.refusal))
    if trainers and all(trainer.refusal for trainer in trainers):
        return refusals
    if refusals:
        note = "The ranks will stop if the script takes that trainer."
        return [replace(each, message=f"{each.message} {note}", severity="warning") for each in refusals]
    if not trainers or not all(trainer.known for trainer in trainers):
        return [_unchecked(path, "Its trainer is not defined in this file")]
    return []


def _unchecked(path: str, reason: str, line: int | None = None) -> Finding:
    message = f"{reason}, so only the ranks can tell whether the script works under TP."
    return Finding("tp-unchecked", message, "try it on a small model first.", "warning", file=path, line=line)


class _Script:
    """A script's syntax tree, with its classes and what its imported names stand for."""

    def __init__(self, path: str, tree: ast.Module) -> None:
        self._path = path
        self._nodes = list(ast.walk(tree))
        self._classes = {node.name: node for node in self._nodes if isinstance(node, ast.ClassDef)}
        self._imports: dict[str, str] = {}  # what each name stands for, as a dotted path
        self._star_module = ""  # the library of a `from ... import *`
        for node in self._nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    if alias.asname:
                        self._imports[alias.asname] = alias.name
            elif isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                for alias in node.names:
                    self._imports[alias.asname or alias.name] = f"{module}.{alias.name}"
                if node.names[0].name == "*" and module in ("trl", *_TP_SAFE_TRAINERS):
                    self._star_module = module

    def trainers(self) -> Iterator[_Trainer]:
        """Each trainer that is called or passed on. An import, a base class or an annotation alone trains nothing."""
        for node in self._nodes:
            for value in _used_values(node):
                trainer = self._trainer(value)
                if trainer and not trainer.refusal and _has_model_init(node):
                    fix = "pass the model itself, or set parallel.tp to 1."
                    trainer = self._refused(value, "model_init does not work under TP.", fix)
                if trainer:
                    yield trainer

    def own_loops(self) -> Iterator[_Trainer]:
        """A refusal for each call that starts a training loop without a Trainer."""
        calls = [(self._dotted(node.func), node) for node in self._nodes if isinstance(node, ast.Call)]
        has_accelerator = any(name == "accelerate.Accelerator" for name, _ in calls)
        for name, call in calls:
            if name == "deepspeed.initialize" or (has_accelerator and name.endswith(".prepare")):
                message = "This starts DeepSpeed's own TP outside a Trainer, where mnlaunch cannot keep the loss right."
                yield self._refused(call, message, _USE_A_TRAINER)

    def _trainer(self, node: ast.expr, subclasses: tuple[str, ...] = ()) -> _Trainer | None:
        """The trainer that an expression names, or None. `subclasses` are the script's classes that led to it."""
        own = self._classes.get(node.id) if isinstance(node, ast.Name) else None
        if own and own.name not in subclasses and len(subclasses) < _MAX_SUBCLASSES:
            return self._subclass(own, (*subclasses, own.name))
        name = self._dotted(node)
        module, _, attribute = name.rpartition(".")
        library = module.partition(".")[0] or self._star_module
        if attribute in _TP_SAFE_TRAINERS.get(library, ()):
            return _Trainer()
        if not attribute.endswith("Trainer"):
            return None
        return _Trainer(known=library == "trl")

    def _subclass(self, node: ast.ClassDef, subclasses: tuple[str, ...]) -> _Trainer | None:
        """One of the script's classes: it is its first trainer base, unless it overrides a method that TP needs."""
        bases = (self._trainer(base, subclasses) for base in node.bases[:_MAX_BASES])
        inherited = next(filter(None, bases), None)
        if inherited is None:
            return None
        for method in node.body:
            if isinstance(method, ast.FunctionDef) and method.name in NOT_UNDER_TP:
                name = f"{node.name}.{method.name}"
                message = f"{name} is not known to be right when each rank holds a shard of each weight."
                fix = f"use Trainer's own {method.name}, or set parallel.tp to 1."
                return self._refused(method, message, fix)
        return inherited

    def _refused(self, node: ast.expr | ast.stmt, message: str, fix: str) -> _Trainer:
        return _Trainer(refusal=Finding("script-unsupported", message, fix, file=self._path, line=node.lineno))

    def _dotted(self, node: ast.expr) -> str:
        """The full dotted name of an expression such as `tr.SFTTrainer`. Empty if it is not a name."""
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            return ""
        return ".".join([self._imports.get(node.id, node.id), *attributes])


def _used_values(node: ast.AST) -> list[ast.expr]:
    """What this node calls, or hands on to be called: `kind = KTOTrainer if kto else SFTTrainer`."""
    match node:
        case ast.Call():
            return [node.func]
        case ast.Assign() | ast.AnnAssign() | ast.Return() if node.value:
            return [node.value]
        case ast.IfExp():
            return [node.body, node.orelse]
        case ast.Dict():
            return node.values
    return []


def _has_model_init(node: ast.AST) -> bool:
    keywords = node.keywords if isinstance(node, ast.Call) else []
    return any(keyword.arg == "model_init" and ast.unparse(keyword.value) != "None" for keyword in keywords)
