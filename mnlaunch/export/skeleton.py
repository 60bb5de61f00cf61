"""The model that a folder's config describes, without weights, and the check of stored weights against it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from mnlaunch.export.files import read_json
from mnlaunch.export.weights import StoredWeights
from mnlaunch.findings import Failure, Finding, listed

_SAVE_IN_FULL = "export a checkpoint of that run, and have the script save with trainer.save_model()."


def skeleton(folder: Path, labels: int | None = None) -> transformers.PreTrainedModel:
    """The folder's model, on the meta device. With `labels`, it has a classifier's head of that size instead."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        architecture = config.architectures[0] if config.architectures else ""
        build = getattr(transformers, architecture, auto.from_config)
        if labels:
            config.num_labels = labels
            build = transformers.AutoModelForSequenceClassification.from_config
        with torch.device("meta"):
            return build(config).float()
    except (OSError, ValueError, ImportError, StrictDataclassError) as problem:
        message = f"Cannot build the model in {folder}: {str(problem).strip().splitlines()[0]}"
        fix = "correct its config.json. For code of its own, use PEFT's merge_and_unload, or pass --no-merge."
        raise Failure(Finding("export-failed", message, fix)) from None


def check_not_empty(stored: StoredWeights, folder: Path) -> None:
    """Refuses an empty tensor, which is what ZeRO-3 leaves in the place of a sharded one."""
    for name, tensor in stored.meta.items():
        if not tensor.numel():
            message = f"{name} has the shape {tuple(tensor.shape)}, which is not the full weight."
            raise Failure(Finding("export-failed", message, _SAVE_IN_FULL, file=str(folder)))


def check_tensors(stored: StoredWeights, folder: Path) -> bool:
    """Refuses tensors that are missing, empty, or of another shape than the folder's config makes them.

    transformers loads them onto the meta device, since only it knows how it renames, fuses and transposes them.

    Returns:
        False for a model with code of its own, which can be checked only for empty tensors.
    """

    def refusal(message: str) -> Failure:
        return Failure(Finding("export-failed", message, _SAVE_IN_FULL, file=str(folder)))

    check_not_empty(stored, folder)
    if has_own_code(folder):
        return False
    model = skeleton(folder)
    try:
        with _quiet():
            _, outcome = type(model).from_pretrained(
                None,
                config=model.config,
                state_dict=dict(stored.meta),
                device_map="meta",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (RuntimeError, ValueError):
        raise refusal("Some tensors that transformers joins, such as the experts', are missing or misshapen.") from None

    if outcome["mismatched_keys"]:
        name, shape, wanted = min(outcome["mismatched_keys"])
        raise refusal(f"{name} has the shape {tuple(shape)}, and config.json makes it {tuple(wanted)}.")
    if outcome["missing_keys"]:
        raise refusal(f"These tensors are missing: {listed(sorted(outcome['missing_keys']), 3)}.")
    return True


def has_own_code(folder: Path) -> bool:
    """Whether only the folder's code can build the model. Many still hold code from before transformers had it."""
    config = read_json(folder / "config.json")
    architectures = config.get("architectures") or [""]
    return "auto_map" in config and not hasattr(transformers, architectures[0])


@contextmanager
def _quiet() -> Iterator[None]:
    """Without transformers' progress bar and its table of the tensors that do not fit."""
    verbosity = transformers.logging.get_verbosity()
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()
