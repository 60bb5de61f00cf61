"""What a run trains on, by content: it must be the same on every node, and on a resume the same as the checkpoint's."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig, TrainingArguments

from mnlaunch.artifacts.inputs import CHAT_TEMPLATE, ROWS, Inputs, RunInput, changed_since
from mnlaunch.training.inputs import files
from mnlaunch.training.inputs.comparing import compare_between_ranks, compare_samples, fingerprint_files
from mnlaunch.training.inputs.files import SCRIPT
from mnlaunch.training.inputs.hashing import Hashing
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
    """A collective that stops the built-in trainer, before anything is loaded, if the nodes' local files differ.

    The data is compared in full, since the data cache needs its hashes next. Of the model only samples are compared
    yet: it is hashed while the data is prepared and the model loads, and `of_run` waits for that.
    """
    if this_rank.is_measured:  # there are no other ranks to hash their shares
        return
    name = os.path.expanduser(options.get("model_name_or_path") or "")
    model_files = files.of_model(files.folder_of(name, options))
    if mesh.layout.nodes > 1:
        compare_samples(model_files if os.path.isdir(name) else {}, mesh)  # a hub model may not be fetched yet
    fingerprint_files(files.of_data(options), mesh)
    Hashing(model_files, mesh)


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
    if this_rank.is_measured:
        return {}
    options = this_rank.input_options
    tokenizer = getattr(processor, "tokenizer", processor)
    script = files.of_script()
    paths = files.of_loaded_model(config, tokenizer, options) | files.of_data(options) | script
    found_files = fingerprint_files(paths, mesh)

    rows_follow_from_files = not script and files.has_only_local_data(options)
    # A script's own stream may not start twice.
    loaded = of_rows(train_dataset, peek=bool(options), thorough=not rows_follow_from_files)
    if template := getattr(tokenizer, "chat_template", None):
        loaded[CHAT_TEMPLATE] = RunInput.of_value("The chat template", template)
    compared = {f"option/{name}": RunInput.of_value(f"The option {name}", value) for name, value in settings.items()}
    compare_between_ranks(compared | loaded, mesh)
    return found_files | loaded
