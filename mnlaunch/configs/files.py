"""Writes a job's generated files into a folder."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import yaml

from mnlaunch.configs.accelerate import accelerate_config
from mnlaunch.configs.deepspeed import deepspeed_config
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job


def write_configs(job: Job, layout: Layout, folder: Path) -> Path:
    """Write ds_config.json and accelerate.yaml, and return the latter's path."""
    ds_path, accelerate_path = folder / "ds_config.json", folder / "accelerate.yaml"
    write_file(ds_path, as_json(deepspeed_config(job, layout)))
    write_file(accelerate_path, as_yaml(accelerate_config(job, layout, str(ds_path.absolute()))))
    return accelerate_path


def as_json(data: Any) -> str:
    return json.dumps(data, indent=2) + "\n"


def as_yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def write_file(path: Path, text: str) -> None:
    """All or nothing, so that nodes on shared storage can write the same file at once."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as problem:
        message = f"Cannot write it: {problem.strerror}."
        raise Failure(Finding("path-missing", message, "choose a writable folder.", file=str(path))) from None
