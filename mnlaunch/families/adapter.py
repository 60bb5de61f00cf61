"""A saved LoRA adapter that a job names as its model, to train on from it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnlaunch.findings import Finding, UsageError
from mnlaunch.hub import HubModel, loading_options
from mnlaunch.job.schema import Job
from mnlaunch.job.text import read_text

CONFIG_FILE = "adapter_config.json"
MERGE_FIRST = "merge it with `mnlaunch export ADAPTER --out FOLDER`, and give that folder as model_name_or_path."
KEEP_ITS_OPTIONS = f"remove it, to train on from that adapter. Otherwise {MERGE_FIRST}"

_ALL_LINEAR = ["all-linear"]
# TRL's name for each option of an adapter, and PEFT's.
_OPTIONS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


@dataclass(frozen=True)
class SavedAdapter:
    """A saved adapter.

    Attributes:
        folder: Where it is.
        settings: What its adapter_config.json holds.
        wants_all_linear: Whether the job asks for `all-linear`. PEFT saves the modules' names in its place, so only the
            base model can tell whether they are all.
    """

    folder: Path
    settings: dict[str, Any]
    wants_all_linear: bool = False

    @classmethod
    def named_by(cls, train: Mapping[str, Any], env: Mapping[str, str] | None = None) -> "SavedAdapter | None":
        """The adapter that `model_name_or_path` names, if it names one that is on this machine.

        Raises:
            UsageError: Its config cannot be read, or names no base model.
        """
        file = _config_file(train, env)
        if file is None or os.path.exists(file.with_name("config.json")):
            return None
        try:
            settings = json.loads(read_text(str(file)))
        except (ValueError, RecursionError):
            settings = None
        base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
        if not base or not isinstance(base, str):
            message = "It is no JSON object that names the adapter's base model."
            raise UsageError(Finding("invalid-value", message, "set base_model_name_or_path in it.", file=str(file)))
        return cls(file.parent, settings, _comparable(train.get("lora_target_modules")) == _ALL_LINEAR)

    @property
    def base(self) -> str:
        """The folder or the hub name of the model that it adapts."""
        return os.path.expanduser(self.settings["base_model_name_or_path"])

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").exists()

    @property
    def options(self) -> dict[str, Any]:
        """The options under `train` that would make such an adapter."""
        given = {name: self.settings.get(peft_name) for name, peft_name in _OPTIONS.items()}
        return {"use_peft": True} | {name: value for name, value in given.items() if value is not None}

    def on_base(self, train: Mapping[str, Any]) -> dict[str, Any]:
        """The options `train`, naming the base model in place of the adapter."""
        loading = {key: value for key, value in loading_options(train).items() if key not in ("revision", "subfolder")}
        location = {"model_name_or_path": self.base, "model_revision": self.settings.get("revision") or "main"}
        return {**train, **location, "model_init_kwargs": loading}

    def refusals(self, given: Mapping[str, Any]) -> list[Finding]:
        """Why it cannot be trained on with the options that a job or its flags have `given`."""
        findings = []
        if self.settings.get("peft_type") != "LORA" or self.settings.get("trainable_token_indices"):
            message = (
                f"{self.folder} is not a plain LoRA adapter, or has tokens of its own, so it cannot be trained on."
            )
            findings.append(Finding("model-unsupported", message, MERGE_FIRST))
        saved = self.options
        for name in ("use_peft", *_OPTIONS):
            if given.get(name) is None:
                continue
            if _comparable(given[name]) not in (_comparable(saved.get(name)), _ALL_LINEAR):
                message = (
                    f"{name} is {given[name]!r:.80}, and the adapter in {self.folder} has {saved.get(name)!r:.80}."
                )
                findings.append(Finding("contradiction", message, KEEP_ITS_OPTIONS))
        return findings


def _config_file(train: Mapping[str, Any], env: Mapping[str, str] | None) -> Path | None:
    name = os.path.expanduser(str(train.get("model_name_or_path") or ""))
    if os.path.isdir(name):
        file = Path(name, str(loading_options(train).get("subfolder") or ""), CONFIG_FILE)
        return file if os.path.isfile(file) else None
    on_hub = HubModel.of(train, env)
    return on_hub.cached_file(CONFIG_FILE) if on_hub else None


def _comparable(value: object) -> object:
    """An option's value, with names of modules in one order, and with one value for off and unset."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return sorted(map(str, value)) or None
    return value or None


def with_adapter_options(job: Job) -> Job:
    """The job with the LoRA options of the adapter that it trains on from, if it does."""
    adapter = None if job.script else SavedAdapter.named_by(job.train, job.env)
    if adapter is None:
        return job
    return job.model_copy(update={"train": job.train | adapter.options})


def on_base_model(job: Job) -> Job:
    """The job as one that makes a new adapter like the one that it trains on from, if it does."""
    adapter = None if job.script else SavedAdapter.named_by(job.train, job.env)
    if adapter is None:
        return job
    return job.model_copy(update={"train": adapter.on_base(job.train) | adapter.options})
