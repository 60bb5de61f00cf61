"""The export's README.md: a model card that states only what the run's own records show."""

import textwrap
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from mnlaunch import __version__
from mnlaunch.export.origin import Origin
from mnlaunch.findings import Failure
from mnlaunch.hub import HubModel, is_hub_name
from mnlaunch.job.mixture import ALL_BUILDERS, PLACEHOLDER, DataSource, sources_of

_LICENSE_KEYS = ("license", "license_name", "license_link")
_OPTIONS = ("learning_rate", "lora_r", "lora_alpha")


def write_card(folder: Path, origin: Origin, form: str, dtype: str, is_adapter: bool = False) -> None:
    """Writes the card. Cards get published, so of local files it gives only the names.

    Args:
        folder: The export.
        origin: What is known of the training.
        form: A sentence on what the weights are.
        dtype: Theirs.
        is_adapter: Whether they are an adapter's.
    """
    metadata: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    facts: dict[str, object] = {}
    if isinstance(origin.base, HubModel):
        metadata["base_model"] = origin.base.name
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
        facts["Base model"] = origin.base.name
    elif origin.base:
        facts["Base model"] = f"the local folder {Path(origin.base).name}"
    metadata |= _license_of(origin.base_at_hand())

    on_hub, local = _data_sets(origin)
    if on_hub:
        metadata["datasets"] = on_hub
    if on_hub or local:
        facts["Data"] = ", ".join([*on_hub, *local])
    facts |= _training_facts(origin)
    facts["Weights"] = dtype

    lines = ["---", yaml.safe_dump(metadata, sort_keys=False).strip(), "---", ""]
    lines += [f"{form} Exported by mnlaunch {__version__}.", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    for prompt in _prompt_formats(origin):
        lines += ["", "It was trained on prompts of this form:", "", textwrap.indent(prompt, "    ")]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _license_of(base: Path | None) -> dict[str, Any]:
    if base is None:
        return {}
    try:
        metadata = metadata_load(base / "README.md") or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return {key: metadata[key] for key in _LICENSE_KEYS if key in metadata}


def _sources(origin: Origin) -> list[DataSource]:
    """The job's data sets, if they are known. A script may have read any."""
    if origin.job is None or origin.job.script:
        return []
    try:
        return sources_of(origin.job.train)
    except Failure:
        return []


def _prompt_formats(origin: Origin) -> list[str]:
    """The texts that `format` has put around the prompts. The model needs them in place of a chat template."""
    formats = [text for source in _sources(origin) for text in source.format.get("prompt", ())]
    return [text for text in dict.fromkeys(formats) if PLACEHOLDER.sub("", text).strip()]


def _data_sets(origin: Origin) -> tuple[list[str], list[str]]:
    """The names of the job's data sets on the hub, and those of its files."""
    # Away from the job's folder, a local path may look like a name on the hub. Only local files are hashed.
    has_files = any(name.startswith("data/") for name in origin.inputs)
    on_hub = []
    local = []
    for source in _sources(origin):
        may_be_on_hub = is_hub_name(source.path) and source.path not in ALL_BUILDERS and not source.is_local
        if may_be_on_hub and origin.inputs and not has_files:
            on_hub.append(source.path)
        else:
            local.append(Path(source.label.partition("?")[0]).name)  # a URL's query may be a secret
    return on_hub, local


def _training_facts(origin: Origin) -> dict[str, object]:
    manifest = origin.manifest
    if manifest is None:
        return {}
    facts: dict[str, object] = {}
    if "method" in manifest.options:
        facts["Method"] = manifest.options["method"].upper()
    if manifest.step:
        facts["Steps"] = f"{manifest.step} of {manifest.max_steps}" if manifest.max_steps else manifest.step
    if manifest.global_batch:
        facts["Global batch"] = manifest.global_batch
    for name in _OPTIONS:
        if name in manifest.options:
            facts[f"`{name}`"] = manifest.options[name]
    for change in manifest.changes:
        facts[f"`{change['option']}` before step {change['from_step']}"] = change["was"]
    return facts
