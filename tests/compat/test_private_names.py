"""Private names of the libraries stay in mnlaunch.compat. Only the trainers use some, which compat declares."""

import ast
from pathlib import Path

import trl

import mnlaunch
from mnlaunch.compat import startup, targets, versions

PACKAGE = Path(mnlaunch.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def test_no_private_name_of_a_library_is_used_outside_compat():
    """A private name counts as mnlaunch's own where mnlaunch defines it, unless a Trainer has it too."""
    files = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "compat")]
    nodes = [(path, node) for path in files for node in ast.walk(ast.parse(path.read_text()))]
    trainers = {name for name in dir(trl.SFTTrainer) if callable(getattr(trl.SFTTrainer, name))}
    own = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for _, node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.attr for _, node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    own = (own - trainers) | {"_exit", "_current_frames", "_asdict", "_replace"}  # Python documents these four
    startup.check()
    declared = {name for target in targets.DECLARED for name in [target.path.rpartition(".")[2], *target.uses.split()]}
    found = []
    for path, node in nodes:
        names = []
        if isinstance(node, ast.Attribute) and node.attr not in own:
            names = [node.attr]
        elif isinstance(node, ast.ClassDef) and node.name.endswith("Trainer"):
            names = [method.name for method in node.body if getattr(method, "name", "") in trainers]
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in versions.TRAINING_LIBRARIES:
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        if path.parent.name == "trainers":
            names = [name for name in names if name not in declared]
        found += [f"{path.relative_to(PACKAGE)}:{node.lineno} {name}" for name in names if is_private(name)]
    assert not found, "\n".join(found)
