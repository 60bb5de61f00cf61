"""The model that a folder's config describes, without weights, and the check of stored weights against it."""

from pathlib import Path

import torch
import transformers

from mnlaunch.export.weights import StoredWeights
from mnlaunch.findings import Failure, Finding


def skeleton(folder: Path) -> transformers.PreTrainedModel:
    """The folder's model, on the meta device."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        architecture = config.architectures[0] if config.architectures else ""
        build = getattr(transformers, architecture, auto.from_config)
        with torch.device("meta"):
            return build(config).float()
    except (OSError, ValueError, ImportError) as problem:
        message = f"Cannot build the model in {folder}: {str(problem).strip().splitlines()[0]}"
        fix = "merge it with PEFT's merge_and_unload, or pass --no-merge."
        raise Failure(Finding("export-failed", message, fix)) from None


def check_sizes(stored: StoredWeights, folder: Path) -> None:
    """Refuses a tensor that is empty, or smaller than the folder's config makes it, as one rank's shard is.

    Sizes are compared, and not shapes, since transformers transposes some weights as it loads them.
    """
    try:
        parameters = dict(skeleton(folder).named_parameters(remove_duplicate=False))
    except Failure:  # an adapter, or a model with code of its own
        parameters = {}
    for name, tensor in stored.meta.items():
        least = parameters[name].numel() if name in parameters else 1
        if tensor.numel() < least:
            message = f"{name} has the shape {tuple(tensor.shape)}, which is not the full weight."
            fix = "export a checkpoint of that run, and have the script save with trainer.save_model()."
            raise Failure(Finding("export-failed", message, fix, file=str(folder)))
