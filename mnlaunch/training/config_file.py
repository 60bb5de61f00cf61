"""TRL's `--config FILE`, turned into flags.

The method, the hub's files and the options are all read from the flags, at different times. Expanding the file first
lets each of them see what it holds. This module imports no training library.
"""

import os
from pathlib import Path
from typing import Any

import yaml

from mnlaunch.configs.accelerate import built_in_flag
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.train import RENAMED


def with_config_file(argv: list[str]) -> list[str]:
    """`argv` with the file's options in place of `--config FILE`. They come first, so that a flag overrides them.

    As in TRL, the file's `env` section sets environment variables.
    """
    for index, word in enumerate(argv):
        if word.startswith("--config="):
            return _flags_in(word.removeprefix("--config=")) + with_config_file(argv[:index] + argv[index + 1 :])
        if word == "--config" and index + 1 < len(argv):
            return _flags_in(argv[index + 1]) + with_config_file(argv[:index] + argv[index + 2 :])
    return argv


def _flags_in(path: str) -> list[str]:
    options = _read(path)
    variables = options.pop("env", None) or {}
    if not isinstance(variables, dict):
        raise UsageError(Finding("invalid-value", "`env` is not a mapping.", "write NAME: VALUE under it.", file=path))
    for name, value in variables.items():
        os.environ[str(name)] = str(value)
    flags = []
    for name, value in options.items():
        if value is False and str(name).endswith("_strategy"):  # YAML reads `save_strategy: no` as false
            value = "no"
        flags += built_in_flag(RENAMED.get(name, name), value)
    return flags


class _Loader(yaml.SafeLoader):
    """Leaves a date, as in `run_name: 2025-01-31`, the text that it is."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)


def _read(path: str) -> dict[str, Any]:
    try:
        options = yaml.load(Path(path).read_bytes(), _Loader)
    except OSError as error:
        message = f"Cannot read it: {error.strerror}."
        raise UsageError(Finding("path-missing", message, "correct --config.", file=path)) from None
    except yaml.YAMLError as error:
        raise UsageError(Finding("invalid-value", f"It is not valid YAML: {error}", "correct it.", file=path)) from None
    if not isinstance(options, dict):
        raise UsageError(Finding("invalid-value", "It holds no options.", "write NAME: VALUE on each line.", file=path))
    return options
