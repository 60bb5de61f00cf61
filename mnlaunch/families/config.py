"""A model's config.json: found in its folder or the hub's cache, and read as transformers would read it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mnlaunch.families.adapter import SavedAdapter
from mnlaunch.families.recorded import Recorded, recorded
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.hub import HubModel
from mnlaunch.job.document import scalar
from mnlaunch.job.schema import Job
from mnlaunch.job.text import json_mistake, read_text

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_MAX_SIZE = 1 << 24
_TOWER = re.compile(r"\w*(vision|visual|audio|speech|encoder|perceiver|vq)\w*_config")
_BY_HAND = "pass the model's config.json with --model-config."


class ModelConfig:
    """A model's config.json, read without transformers.

    Sizes and switches are those of a multimodal model's language model, and what the file leaves out has its type's
    recorded default. A value of the wrong kind raises UsageError when it is asked for.

    Attributes:
        model_type: The type that the file states.
        text_type: The type of its language model, which differs only in a multimodal model.
        record: What is recorded of `model_type`. Empty if nothing is.
        text_record: The same for `text_type`.
        is_recorded: Whether the record covers both types.
        has_remote_code: Whether the model's repository brings its own classes.
        quantization: The `quantization_config` of a checkpoint that is stored quantized.
    """

    def __init__(self, data: Mapping[str, Any], file: str = "config.json") -> None:
        text = _section(data, "text_config")
        self.file = file
        self._values = {**data, **text}

        self.model_type = _model_type(data)
        record = recorded(self.model_type)
        self.record = record or Recorded()
        self.text_type = _model_type(text) or self.record.text_type or self.model_type
        text_record = recorded(self.text_type)
        self.text_record = text_record or self.record
        has_known_text = text_record is not None or self.text_type == self.record.text_type
        self.is_recorded = record is not None and has_known_text

        self.has_remote_code = bool(data.get("auto_map"))
        self.quantization = _section(data, "quantization_config")
        self.quantized = bool(data.get("quantization_config"))
        self.is_encoder_decoder = data.get("is_encoder_decoder", self.record.defaults.get("is_encoder_decoder")) is True

    @property
    def name(self) -> str:
        """The model type, as messages give it."""
        return self.model_type[:60] or "unnamed"

    @property
    def experts(self) -> int:
        """The experts in a layer, or 0 in a dense model."""
        # A count that the file states beats the default of another spelling.
        stated = [key for key in EXPERT_COUNTS if key in self._values]
        counts = [self.value(key) for key in stated or EXPERT_COUNTS]
        return max((count for count in counts if type(count) is int and count <= _MAX_SIZE), default=0)

    def value(self, key: str, default: Any = None) -> Any:
        """The file's value under `key` or its type's own name for that, else the type's default, else `default`."""
        record = self.text_record
        if key not in self._values:
            key = record.aliases.get(key, key)
        value = self._values.get(key, record.defaults.get(key))
        if isinstance(value, str):
            value = scalar(value.strip())
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        """A whole number of 1 or more. Without a `default`, the key is required."""
        value = self.value(key, default)
        if value is None:
            message = f"It has no {key}, so it does not describe a Llama-like, GPT-2 or T5 model."
            raise UsageError(Finding("model-unknown", message, "check that it is a language model's.", file=self.file))
        if type(value) not in (int, float) or not 1 <= value <= _MAX_SIZE or value != int(value):
            raise self._invalid(key, value, f"give a whole number from 1 to {_MAX_SIZE:,}.")
        return int(value)

    def count(self, key: str, default: int = 0) -> int:
        """A size that may be zero."""
        if not self.value(key, default):
            return 0
        return self.size(key, default)

    def is_on(self, key: str, default: bool | float = False) -> bool:
        """Whether a switch is true, or a rate such as a dropout is not zero."""
        value = self.value(key, default)
        if not isinstance(value, int | float):
            fix = "give true or false." if isinstance(default, bool) else "give a number."
            raise self._invalid(key, value, fix)
        return bool(value)

    def towers(self) -> dict[str, "ModelConfig"]:
        """The configs of a multimodal model's other parts, by their keys."""
        towers = {}
        for key, value in self._values.items():
            if isinstance(value, dict) and _TOWER.fullmatch(key):
                towers[key] = ModelConfig(value, self.file)
        return towers

    def _invalid(self, key: str, value: object, fix: str) -> UsageError:
        return UsageError(Finding("invalid-value", f"{key} is {value!r:.80}.", fix, file=self.file))


def _model_type(data: Mapping[str, Any]) -> str:
    return str(data.get("model_type") or "").strip().lower()


def _section(data: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The mapping under `key`, or an empty one if there is anything else."""
    value = data.get(key)
    return value if isinstance(value, dict) else {}


def local_config(job: Job) -> ModelConfig | None:
    """The config of the job's model, if this machine has it. Only a mistake in its JSON is raised."""
    try:
        return read_config(find_config(job, download=False))
    except Failure as failure:
        if failure.findings[0].code == "syntax-error" and not job.script:
            raise
        return None


def find_config(job: Job, download: bool) -> Path:
    """The folder of the job's model, or its config.json in the hub's cache. For an adapter, its base model's.

    Args:
        download: Whether to ask the hub for a file that is not cached.

    Raises:
        Failure: If there is neither.
    """
    if adapter := SavedAdapter.named_by(job.train, job.env):
        job = job.model_copy(update={"train": adapter.on_base(job.train)})
    name = str(job.train.get("model_name_or_path") or "")
    key = "train.model_name_or_path"
    if not name:
        raise UsageError(job.finding("missing-key", "train", f"{key} is not set.", f"set it, or {_BY_HAND}"))
    folder = os.path.expanduser(name)
    if os.path.exists(folder):
        subfolder = _section(job.train, "model_init_kwargs").get("subfolder") or ""
        return Path(folder, str(subfolder))
    model = HubModel.of(job.train, job.env)
    if not model:
        message = f"{name!r:.200} is neither a folder here nor a name on the hub."
        raise Failure(job.finding("path-missing", key, message, f"correct it, or {_BY_HAND}"))
    if not download and not model.cached_file("config.json"):
        message = f"{name} is not a folder here, and its config.json is not in the hub's cache."
        raise Failure(job.finding("path-missing", key, message, _BY_HAND))
    try:
        return model.fetch_file("config.json")
    except Failure as failure:
        (cause,) = failure.findings
        raise Failure(job.finding("path-missing", key, cause.message, f"{cause.fix} Or {_BY_HAND}")) from None


def read_config(path: Path) -> ModelConfig:
    """Reads a config.json, or the one in a model's folder. Raises UsageError if it holds no JSON object."""
    file = str(path / "config.json" if os.path.isdir(path) else path)
    text = read_text(file)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise UsageError(_not_json(text, problem, file)) from None
    if not isinstance(data, dict):
        raise UsageError(Finding("syntax-error", "It holds no JSON object.", "check the path.", file=file))
    return ModelConfig(data, file)


def _not_json(text: str, problem: Exception, file: str) -> Finding:
    """Names the mistake, such as a comment. transformers' parser is strict too, so it cannot be forgiven here."""
    if not text.strip():
        reason = "it is empty"
    elif isinstance(problem, json.JSONDecodeError):
        reason = json_mistake(problem)
    else:
        reason = "it is nested too deeply, or a number is too long"
    message = f"This is not valid JSON, and transformers would refuse it too: {reason}."
    return Finding("syntax-error", message, "correct it.", file=file, line=getattr(problem, "lineno", None))
