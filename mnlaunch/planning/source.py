"""Finds a model's config.json: in its folder, in the hub's cache, or by downloading that one file."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.schema import Job
from mnlaunch.job.secrets import redact
from mnlaunch.job.text import json_mistake, read_text
from mnlaunch.job.train import HUB_NAME

DOWNLOAD_SECONDS = 20
_BY_HAND = "pass the model's config.json with --model-config."


def find_config(job: Job, download: bool) -> Path:
    name = str(job.train.get("model_name_or_path") or "")
    revision = str(job.train.get("model_revision") or "main")
    key = "train.model_name_or_path"
    if not name:
        raise UsageError(job.finding("missing-key", "train", f"{key} is not set.", f"set it, or {_BY_HAND}"))
    if os.path.exists(folder := os.path.expanduser(name)):
        return Path(folder)
    if not HUB_NAME.fullmatch(name):
        message = f"{name!r:.200} is neither a folder here nor a name on the hub."
        raise Failure(job.finding("path-missing", key, message, f"correct it, or {_BY_HAND}"))
    found = _cached(name, revision) or (_downloaded(name, revision) if download else "it is not in the hub's cache")
    if isinstance(found, str):
        message = f"{name} is not a folder here, and its config.json could not be fetched: {found}."
        fix = f"check the name; for a gated model, export HF_TOKEN. Or {_BY_HAND}"
        raise Failure(job.finding("path-missing", key, message, fix))
    return found


def read_config(path: Path) -> tuple[dict[str, Any], str]:
    """The settings, and the file's name. `path` may be the model's folder."""
    file = str(path / "config.json" if os.path.isdir(path) else path)
    text = read_text(file)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise UsageError(_not_json(text, problem, file)) from None
    if not isinstance(data, dict):
        raise UsageError(Finding("syntax-error", "It holds no JSON object.", "check the path.", file=file))
    return data, file


def _not_json(text: str, problem: Exception, file: str) -> Finding:
    """transformers reads the file with a strict parser too, so what people add to JSON is named, not forgiven."""
    if not text.strip():
        reason = "it is empty"
    elif isinstance(problem, json.JSONDecodeError):
        reason = json_mistake(problem)
    else:
        reason = "it is nested too deeply, or a number is too long"
    message = f"This is not valid JSON, and transformers would refuse it too: {reason}."
    return Finding("syntax-error", message, "correct it.", file=file, line=getattr(problem, "lineno", None))


def _cached(name: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    return Path(path) if isinstance(path, str) else None


def _downloaded(name: str, revision: str) -> Path | str:
    """The file, or why not. The hub's client retries for minutes where a login node's firewall drops its packets."""
    from huggingface_hub import hf_hub_download

    outcome: list[Path | str] = [f"the hub did not answer within {DOWNLOAD_SECONDS} s"]

    def fetch() -> None:
        try:
            outcome.append(Path(hf_hub_download(name, "config.json", revision=revision)))
        except Exception as problem:  # the client raises its HTTP library's errors as well as its own
            outcome.append(redact(f"{type(problem).__name__}, {str(problem).splitlines()[0]:.200}").rstrip("."))

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(DOWNLOAD_SECONDS)
    return outcome[-1]
