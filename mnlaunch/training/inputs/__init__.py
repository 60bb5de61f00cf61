"""What a run trains on, by content: it must be the same on every node, and on a resume the same as the checkpoint's."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig, TrainingArguments

from mnlaunch.artifacts.fingerprints import Fingerprint
from mnlaunch.training.inputs import files
from mnlaunch.training.inputs.comparing import ROWS, Inputs, RunInput, compare_between_ranks, fingerprint_files
from mnlaunch.training.inputs.files import SCRIPT
from mnlaunch.training.inputs.rows import of_rows
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.process import this_rank

if TYPE_CHECKING:  # a script need not import TRL
    from trl import ModelConfig, ScriptArguments

__all__ = ["ROWS", "SCRIPT", "Inputs", "changed_since", "compare_files_between_nodes", "input_options", "of_run"]


def input_options(data: "ScriptArguments", args: TrainingArguments, model: "ModelConfig") -> dict[str, Any]:
    """The built-in trainer's options that say where its model and its data are."""
    return {
        **vars(data),
        **vars(model),
        "chat_template_path": getattr(args, "chat_template_path", None),
        "model_init_kwargs": args.model_init_kwargs,
    }


def compare_files_between_nodes(options: Mapping[str, Any], mesh: Mesh) -> None:
    """A collective that stops the built-in trainer, before anything is loaded, if the nodes' local files differ."""
    if mesh.layout.nodes == 1:
        return
    name = os.path.expanduser(options.get("model_name_or_path") or "")
    folder = files.folder_of(name, options) if os.path.isdir(name) else None  # a hub model may not be fetched yet
    fingerprint_files(files.of_model(folder) | files.of_data(options), mesh)


def of_run(
    config: PreTrainedConfig | None, processor: Any, train_dataset: object, settings: Mapping[str, Any], mesh: Mesh
) -> Inputs:
    """A collective that fingerprints a trainer's inputs, and stops every rank if they differ between ranks.

    Args:
        config: The model's, which says where its files are.
        processor: The tokenizer, or a processor that has one.
        train_dataset: The rows as they are trained on.
        settings: Options that must be the same on every rank too. They are not returned.
        mesh: All its ranks take part.
    """
    options = this_rank.input_options
    tokenizer = getattr(processor, "tokenizer", processor)
    data_files = files.of_data(options)
    paths = files.of_loaded_model(config, tokenizer, options) | data_files | files.of_script()
    found_files = fingerprint_files(paths, mesh)

    # A script's own stream may not start twice, and its rows may come from files that are not known.
    loaded = of_rows(train_dataset, peek=bool(options), thorough=not data_files)
    if template := getattr(tokenizer, "chat_template", None):
        loaded["chat template"] = RunInput.of_value("The chat template", template)
    compared = {f"option/{name}": RunInput.of_value(f"The option {name}", value) for name, value in settings.items()}
    compare_between_ranks(compared | loaded, mesh)
    return found_files | loaded


def changed_since(recorded: Mapping[str, Any], inputs: Inputs) -> dict[str, str]:
    """A sentence for each input that differs from what a manifest has `recorded`. A renamed file does not."""
    was = {name: Fingerprint(**fields) for name, fields in recorded.items()}
    gone = [name for name in was if name not in inputs and not name.startswith(ROWS)]
    changes = {}
    for name, now in inputs.items():
        if name in was:
            if not now.fingerprint.matches(was[name]):
                changes[name] = f"{now.label} has changed."
            continue
        old_names = [old for old in gone if was[old].matches(now.fingerprint)]
        if old_names:
            gone.remove(old_names[0])
        elif not name.startswith(ROWS):
            changes[name] = f"{now.label} is new."
    for name in gone:
        changes[name] = f"{name} is gone."
    return changes
