"""Loads an adapter onto a model that holds no weights, which shows whether it is complete and fits that model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from mnlaunch.artifacts.fingerprints import ADAPTER_WEIGHTS
from mnlaunch.export.files import read_json
from mnlaunch.export.skeleton import skeleton
from mnlaunch.export.weights import StoredWeights
from mnlaunch.findings import Failure, Finding

_PREFIX = "base_model.model."
_WRAPPERS = ("base_layer", "original_module", "modules_to_save", "token_adapter")  # what PEFT puts into a name
_CLASSIFIER_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


class AttachedAdapter:
    """A base model of placeholders, which PEFT has wrapped with an adapter's real tensors.

    Args:
        folder: The adapter's.
        base: The base model's folder, of which only the config is read.
        config: The adapter's.

    Attributes:
        model: The base model, with PEFT's layers in it.
        shapes: The shape of each of its own parameters, by the name that it has without PEFT.
        tied_groups: The names that share each parameter. Most groups have one name.
        config_changes: The keys of the base's config that the adapter changes.
        is_classifier: Whether the adapter brings a classifier's head, as that of a reward model does.
    """

    def __init__(self, folder: Path, base: Path, config: peft.PeftConfig) -> None:
        self._config = config
        self._saved = StoredWeights(folder, ADAPTER_WEIGHTS)
        self.config_changes: dict[str, object] = {}
        labels = self._classifier_labels()
        self.is_classifier = labels is not None
        self.model = skeleton(base, labels)
        if self.is_classifier:
            self.config_changes["architectures"] = [type(self.model).__name__]
            self.config_changes["id2label"] = self.model.config.id2label
            self.config_changes["label2id"] = self.model.config.label2id
        self._fit_vocabulary()

        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.shapes = {name: parameter.shape for name, parameter in parameters.items()}
        by_parameter: dict[int, list[str]] = {}
        for name, parameter in parameters.items():
            by_parameter.setdefault(id(parameter), []).append(name)
        self.tied_groups = list(by_parameter.values())

    def _classifier_labels(self) -> int | None:
        if self._config.task_type != "SEQ_CLS":
            return None
        for head in _CLASSIFIER_HEADS:
            if _PREFIX + head in self._saved.meta:
                return len(self._saved.meta[_PREFIX + head])
        return None

    def _fit_vocabulary(self) -> None:
        """Resizes the embeddings to the adapter's. Training resizes them when a chat template brings new tokens."""
        embedding = self.model.get_input_embeddings()
        head = self.model.get_output_embeddings()
        rows = 0
        for path, module in self.model.named_modules():
            if module is embedding or module is head:
                for key in (f"{_PREFIX}{path}.weight", f"{_PREFIX}{path}.base_layer.weight"):
                    if key in self._saved.meta:
                        rows = max(rows, len(self._saved.meta[key]))
        if rows and rows != len(embedding.weight):
            with torch.device("meta"):
                self.model.resize_token_embeddings(rows, mean_resizing=False)
            self.config_changes["vocab_size"] = rows

    def attach(self) -> dict[str, Tensor]:
        """Has PEFT wrap the model's layers, and loads the adapter's tensors into them.

        Returns:
            The base weights that the adapter holds itself, such as trained biases, by name.
        """
        # PEFT moves an adapter to its base layer's device, so each weight's placeholder is one zero on the CPU.
        owners = {name: self.model.get_submodule(name.rpartition(".")[0]) for name in self.shapes}
        for group in self.tied_groups:
            placeholder = nn.Parameter(torch.zeros(()).expand(self.shapes[group[0]]), requires_grad=False)
            for name in group:
                setattr(owners[name], name.rpartition(".")[2], placeholder)
        try:
            wrapped = peft.get_peft_model(self.model, self._config, low_cpu_mem_usage=True)
            outcome = peft.set_peft_model_state_dict(wrapped, dict(self._saved.tensors()), low_cpu_mem_usage=True)
        except (ValueError, RuntimeError, KeyError) as problem:
            reason = " ".join(str(problem).split())
            raise _misfit(f"The adapter does not fit the base model: {reason:.300}") from None

        # PEFT saves some of the base's own weights twice.
        unmatched = [key for key in outcome.unexpected_keys if _plain_name(key) not in self.shapes]
        unmatched += [name for name, parameter in wrapped.named_parameters() if parameter.is_meta]
        if unmatched:
            raise _misfit(f"Only one of the adapter and the base model has {unmatched[0].removeprefix(_PREFIX)}.")

        replaced: dict[str, Tensor] = {}
        for group in self.tied_groups:
            for name in group:
                parameter = getattr(owners[name], name.rpartition(".")[2])
                is_placeholder = not any(parameter.stride())
                if not is_placeholder:
                    replaced |= dict.fromkeys(group, parameter.data)
        return replaced


def config_of(folder: Path) -> peft.PeftConfig:
    """PEFT's config for an adapter's folder."""
    settings: Mapping[str, Any] = read_json(folder / "adapter_config.json")
    try:
        config = peft.PeftConfig.from_peft_type(**settings)
    except (KeyError, TypeError, ValueError) as problem:
        message = f"PEFT cannot use adapter_config.json: {problem!r:.200}"
        raise Failure(Finding("export-failed", message, "restore the file.")) from None
    config.base_model_name_or_path = None
    return config


def check_pairs(stored: StoredWeights, folder: Path) -> None:
    """What can be checked without the base: that each of LoRA's two matrices has the other, of the same rank."""
    for name in stored.meta:
        layer, found, _ = name.replace(".lora_B.weight", ".lora_A.weight").partition(".lora_A.weight")
        if not found:
            continue
        down = stored.meta.get(f"{layer}.lora_A.weight")
        up = stored.meta.get(f"{layer}.lora_B.weight")
        if down is None or up is None or down.shape[:1] != up.shape[1:2]:
            message = f"One of the two matrices of {layer.removeprefix(_PREFIX)} is missing or misshapen."
            raise Failure(Finding("export-failed", message, "export another checkpoint.", file=str(folder)))


def _plain_name(key: str) -> str:
    return ".".join(part for part in key.removeprefix(_PREFIX).split(".") if part not in _WRAPPERS)


def _misfit(message: str) -> Failure:
    fix = "give the model that the adapter was trained on, with --base. If that is it, the adapter is incomplete."
    return Failure(Finding("export-failed", message, fix))
