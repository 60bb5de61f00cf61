"""The small files of a model's folder."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from mnlaunch.findings import Failure, Finding


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as problem:
        reason = problem.strerror if isinstance(problem, OSError) else problem
        raise Failure(Finding("export-failed", f"Cannot read it: {reason}.", "restore it.", file=str(path))) from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def copy(source: Path, patterns: Iterable[str], folder: Path) -> None:
    """Copies the matching files and folders, without their modes: a hub cache's may be private, or read-only."""
    matches: set[Path] = set()
    for pattern in patterns:
        matches.update(source.glob(pattern))
    for match in matches:
        if match.is_dir():
            (folder / match.name).mkdir(exist_ok=True)
            copy(match, ["*"], folder / match.name)
        else:
            shutil.copyfile(match, folder / match.name)


def copy_code(sources: Iterable[Path], folder: Path) -> None:
    """Copies the modules that the folder's configs name in `auto_map`, with those that they import.

    Other Python files beside a model, such as DeepSpeed's zero_to_fp32.py or a user's script, are no part of it.
    """
    sources = list(sources)
    for config in folder.glob("*config.json"):
        for module in _modules(read_json(config).get("auto_map")):
            files = [source / f"{module}.py" for source in sources if (source / f"{module}.py").is_file()]
            if not files:
                message = f"{config.name} names the module {module}, and {sources[0]} does not have it."
                raise Failure(Finding("export-failed", message, "copy it there from the base model."))
            for file in (files[0], *map(Path, get_relative_import_files(files[0]))):
                shutil.copyfile(file, folder / file.name)


def _modules(auto_map: object) -> set[str]:
    """The modules of an `auto_map`, whose entries are `module.Class`. One with `--` is in another repository."""
    if isinstance(auto_map, str):
        return set() if "--" in auto_map else {Path(auto_map.partition(".")[0]).name}
    if isinstance(auto_map, dict):
        auto_map = list(auto_map.values())
    if not isinstance(auto_map, list):
        return set()
    return set().union(*map(_modules, auto_map))
