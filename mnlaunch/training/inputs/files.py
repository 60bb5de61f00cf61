"""Finds the files of a run's model, tokenizer, data and script.

Each function returns paths by a name that does not depend on where the files are, such as model/config.json.
`options` are what `input_options` gives, and are empty for a script that reads its own.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

import mnlaunch
from mnlaunch.artifacts.fingerprints import model_files, tokenizer_files
from mnlaunch.compat.transformers import models
from mnlaunch.data.paths import local_files
from mnlaunch.findings import Failure
from mnlaunch.hub import HubModel
from mnlaunch.job.mixture import sources_of

SCRIPT = "script"


def folder_of(name: str, options: Mapping[str, Any]) -> Path | None:
    """The local folder of a model or a tokenizer: the one that `name` is, or the hub's cached one."""
    if hub_model := HubModel.of({**options, "model_name_or_path": name}):
        for file_name in ("config.json", "adapter_config.json", "tokenizer_config.json"):
            if file := hub_model.cached_file(file_name):
                return file.parent
        return None
    if not os.path.isdir(name):
        return None
    subfolder = (options.get("model_init_kwargs") or {}).get("subfolder") or ""
    return Path(name, subfolder)


def of_model(folder: Path | None) -> dict[str, Path]:
    """The files in a model's folder. For an adapter, also those of its base."""
    if folder is None:
        return {}
    paths = model_files(folder)
    if not (folder / "config.json").exists():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            adapter = json.loads((folder / "adapter_config.json").read_bytes())
            if base := folder_of(adapter["base_model_name_or_path"], {}):
                paths += model_files(base)
    return _named("model", paths)


def folder_of_model(config: PreTrainedConfig | None, options: Mapping[str, Any]) -> Path | None:
    """The folder that a model was loaded from."""
    if commit := models.commit_of(config):
        options = {**options, "model_revision": commit}
    return folder_of(getattr(config, "name_or_path", None) or "", options)


def of_loaded_model(config: PreTrainedConfig | None, tokenizer: Any, options: Mapping[str, Any]) -> dict[str, Path]:
    """The files that a model and its tokenizer were loaded from."""
    model_name = getattr(config, "name_or_path", None)
    model_folder = folder_of_model(config, options)

    tokenizer_name = getattr(tokenizer, "name_or_path", "")
    tokenizer_folder = model_folder if tokenizer_name == model_name else folder_of(tokenizer_name, {})
    paths = of_model(model_folder)
    if tokenizer_folder:
        paths |= _named("tokenizer", tokenizer_files(tokenizer_folder))
    return paths


def of_data(options: Mapping[str, Any]) -> dict[str, Path]:
    """The local files of the data sets."""
    if not options:
        return {}
    try:
        return _named("data", local_files(options))
    except Failure:  # other nodes may have them; if none has, loading them says so
        return {}


def has_only_local_data(options: Mapping[str, Any]) -> bool:
    """Whether `of_data` gives every file that the rows are read from."""
    sources = sources_of(options)
    return bool(sources) and all(source.is_local for source in sources)


def of_script() -> dict[str, Path]:
    """The main script, unless that is mnlaunch's own."""
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or mnlaunch.__file__)
    if path.is_relative_to(Path(mnlaunch.__file__).parent):
        return {}
    return {SCRIPT: path}


def _named(kind: str, paths: Iterable[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for index, path in enumerate(paths):
        name = f"{kind}/{path.name}"
        if name in named:  # from another folder
            name = f"{name} ({index})"
        named[name] = path
    return named
