"""The steps of an export: check everything, write the weights, and then the files around them."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from torch import Tensor

from mnlaunch.artifacts import portable
from mnlaunch.artifacts.fingerprints import ADAPTER_WEIGHTS, weight_files
from mnlaunch.export import files, precision
from mnlaunch.export.card import write_card
from mnlaunch.export.destination import staged
from mnlaunch.export.origin import Origin
from mnlaunch.export.precision import ENOUGH, Survival
from mnlaunch.export.request import Request
from mnlaunch.export.skeleton import check_not_empty, check_tensors, has_own_code
from mnlaunch.export.t5 import with_head_for_older_releases
from mnlaunch.export.tokenizer import SavedTokenizer
from mnlaunch.export.weights import StoredWeights, write_shards
from mnlaunch.findings import Failure, Finding

if TYPE_CHECKING:  # PEFT takes seconds to import
    from mnlaunch.export.merge import Merger

Say = Callable[[str], None]
Config = dict[str, Any]

# A multimodal model has the first in its text config alone, and the second in both.
_TEXT_KEYS = ("vocab_size", "tie_word_embeddings")
_LICENSES = ("LICENSE*", "NOTICE*", "USE_POLICY*")


@dataclass
class ExportReport:
    """What was written.

    Attributes:
        merged: Whether an adapter was merged.
        update_kept: The share of that adapter's update that the written dtype keeps.
        bytes: Of the weights.
    """

    dtype: str = ""
    merged: bool = False
    update_kept: float | None = None
    bytes: int = 0
    files: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def write_model(request: Request, say: Say) -> ExportReport:
    """Exports into `request.out`, which gets a whole model or none. `say` takes progress lines."""
    out = request.out.resolve()
    is_adapter = bool(weight_files(request.source, ADAPTER_WEIGHTS))  # a full model beside it may be its base
    try:
        with staged(out) as folder:
            export = _Export(request, folder, say)
            if not is_adapter:
                export.write_full_model()
            elif request.merge:
                export.write_merged_model()
            else:
                export.write_adapter()
    except (OSError, SafetensorError) as problem:
        message = f"Cannot write {request.out}: {problem}"
        raise Failure(Finding("export-failed", message, "choose a writable place with room for it.")) from None
    export.report.files = sorted(set(os.listdir(out)) - {"lost+found"})
    return export.report


class _TooMuchIsLost(Exception):
    """Ends a merge whose dtype has turned out too coarse."""


class _Export:
    """One export into `folder`. Each public method writes one kind of source, and fills in `report`."""

    def __init__(self, request: Request, folder: Path, say: Say) -> None:
        self.report = ExportReport()
        self._request = request
        self._source = request.source
        self._origin = Origin.of(request)
        self._folder = folder
        self._say = say

    def write_full_model(self) -> None:
        config = files.read_json(self._source / "config.json")
        stored = StoredWeights(self._source)
        is_quantized = bool(config.get("quantization_config"))
        if is_quantized and self._request.dtype:
            raise Failure(
                Finding("export-failed", f"{self._source} is quantized, and has no other dtype.", "drop --dtype.")
            )
        if is_quantized or not check_tensors(stored, self._source):
            self._say("The model is quantized or has code of its own, so its tensors are not compared with its config.")
        tokenizer = self._own_tokenizer()
        base = self._base_of_full_model(config)

        tensors = stored.tensors()
        if is_quantized:
            self.report.dtype = "quantized weights"
        else:
            self.report.dtype = self._request.dtype or stored.dtype_name
            precision.set_dtype(config, self.report.dtype)
            tensors = precision.cast(tensors, stored, self.report.dtype)
        self._write_weights(tensors, config)
        self._write_companions(config, tokenizer, base)
        write_card(self._folder, self._origin, "A full model.", self.report.dtype)

    def _own_tokenizer(self) -> SavedTokenizer:
        """A full model may lack its tokenizer because its save was cut short, so the base's is not taken unasked."""
        tokenizer = SavedTokenizer.of_source(self._source, self._origin)
        if tokenizer:
            return tokenizer
        if not self._request.base:
            fix = "export a checkpoint of that run, or give a model that has its tokenizer with --base."
            raise Failure(Finding("export-failed", "It has no tokenizer.", fix, file=str(self._source)))
        base = self._origin.base_folder("The tokenizer is needed.", self._say, weights=False)
        return SavedTokenizer.of_base(base, self._origin)

    def _base_of_full_model(self, config: Config) -> Path | None:
        """The base's folder, if it is at hand. A multimodal model that lacks its processor's files must have it."""
        is_multimodal = "vision_config" in config or "audio_config" in config
        if not is_multimodal or any(self._source.glob(portable.PROCESSOR_FILES)):
            return self._origin.base_at_hand()
        need = "This multimodal model was saved without its processor's files, which its base model has."
        return self._origin.base_folder(need, self._say, weights=False)

    def write_merged_model(self) -> None:
        from mnlaunch.export.merge import Merger

        base = self._origin.base_folder("The adapter's base model is needed.", self._say)
        config = files.read_json(base / "config.json")
        if config.get("quantization_config"):
            message = f"{base} is quantized, so nothing can be merged into it."
            fix = "pass --no-merge, or give its unquantized original with --base and --allow-other-base."
            raise Failure(Finding("export-failed", message, fix))
        self._check_base(base)
        stored = StoredWeights(base)
        check_tensors(stored, base)
        check_not_empty(StoredWeights(self._source, ADAPTER_WEIGHTS), self._source)
        quantized = None if self._request.allows_other_base else self._origin.quantized_base
        if quantized:
            self._say(f"The adapter was trained on the base in {quantized.kind}, so it is merged into those values.")
        merger = Merger(self._source, base, stored, quantized)
        tokenizer = SavedTokenizer.of_source(self._source, self._origin) or SavedTokenizer.of_base(base, self._origin)

        self._write_merged_weights(merger, stored, config)
        precision.set_dtype(config, self.report.dtype)
        text_config = config.get("text_config", config)
        for key, value in merger.config_changes.items():
            if key in _TEXT_KEYS:
                text_config[key] = value
            if key != "vocab_size":
                config[key] = value
        if merger.is_classifier and tokenizer.loaded is not None and tokenizer.loaded.pad_token_id is not None:
            text_config["pad_token_id"] = tokenizer.loaded.pad_token_id  # by which it finds a row's last token
        files.copy(base, ["generation_config.json"], self._folder)
        self._write_companions(config, tokenizer, base)
        check_tensors(StoredWeights(self._folder), self._folder)

        form = (
            f"A LoRA adapter, merged into its base model. The weights keep {self.report.update_kept:.1%} of its update."
        )
        if quantized:
            form += f" The base's weights have the values that they had in training, when they were {quantized.kind}."
        elif self._origin.quantized_base:
            form += " The adapter was trained on a quantized base, and this one is not."
        if any(finding.code == "input-mismatch" for finding in self.report.findings):
            form += " The adapter was trained on another model than this base."
        write_card(self._folder, self._origin, form, self.report.dtype)

    def _check_base(self, base: Path) -> None:
        if not any(name.startswith("model/") for name in self._origin.inputs):
            self._say(f"The adapter has no record of its base model's files, so {base} is taken on trust.")
            return
        changes = self._origin.model_changes(base)
        if not changes:
            return
        message = "\n  ".join([f"{base} is not the model that this adapter was trained on:", *changes])
        if not self._request.allows_other_base:
            fix = "restore it, or give the right one with --base. To merge into it anyway, add --allow-other-base."
            raise Failure(Finding("input-mismatch", message, fix))
        self.report.findings.append(Finding("input-mismatch", message, "", "warning"))

    def _write_merged_weights(self, merger: "Merger", stored: StoredWeights, config: Config) -> None:
        """Writes them in the dtype that was asked for, or else in the base's, or in float32 if that loses too much."""
        dtype = self._request.dtype or stored.dtype_name
        survival = Survival(dtype)
        try:
            tensors = merger.tensors(survival)
            if not self._request.dtype:
                tensors = _while_enough_survives(tensors, survival, merger.changed_tensors)
            self._write_weights(precision.cast(tensors, stored, dtype), config)
        except _TooMuchIsLost:
            self._say(f"{dtype} loses too much of the adapter's update. Starting again in float32.")
            for shard in self._folder.iterdir():
                shard.unlink()
            dtype = "float32"
            self._write_weights(precision.cast(merger.tensors(survival), stored, dtype), config)

        self.report.merged = True
        self.report.dtype = dtype
        self.report.update_kept = survival.share if dtype == survival.dtype else 1.0
        if survival.share < ENOUGH:
            self.report.findings.append(survival.finding(dtype))

    def write_adapter(self) -> None:
        stored = StoredWeights(self._source, ADAPTER_WEIGHTS)
        check_not_empty(stored, self._source)
        self._check_adapter(stored)
        tokenizer = SavedTokenizer.of_source(self._source, self._origin)
        if tokenizer is None:
            need = "The adapter has no tokenizer, so its base's is needed."
            base = self._origin.base_folder(need, self._say, weights=False)
            tokenizer = SavedTokenizer.of_base(base, self._origin)

        self.report.dtype = self._request.dtype or stored.dtype_name
        tensors = precision.cast(stored.tensors(), stored, self.report.dtype)
        self.report.bytes = write_shards(tensors, self._folder, "adapter_model", math.inf, self._say)
        files.copy(self._source, ["adapter_config.json", portable.PROCESSOR_FILES], self._folder)
        tokenizer.copy_to(self._folder)
        files.copy_code([tokenizer.folder], self._folder)
        portable.add_older_names(self._folder)

        form = "An adapter, to be loaded beside its base model."
        if ends := tokenizer.ends_of_turn():
            form += f" The server's stop tokens must include those that end its turn: {ends}."
            self._say(f"An adapter has no generation config: add {ends} to the server's stop tokens.")
        write_card(self._folder, self._origin, form, self.report.dtype, is_adapter=True)

    def _check_adapter(self, stored: StoredWeights) -> None:
        """Only the base's config shows which tensors a LoRA adapter must have."""
        from mnlaunch.export.adapter import AttachedAdapter, check_pairs, config_of

        config = config_of(self._source)
        base = self._origin.base_at_hand()
        if base is None or config.peft_type != "LORA" or config.layer_replication or has_own_code(base):
            check_pairs(stored, self._source)
            self._say("This adapter's tensors could not be compared with its base model's config.")
            return
        config.init_lora_weights = True  # other starts would read the base's weights
        AttachedAdapter(self._source, base, config).attach()

    def _write_weights(self, tensors: Iterable[tuple[str, Tensor]], config: Config) -> None:
        tensors = with_head_for_older_releases(tensors, config)
        self.report.bytes = write_shards(tensors, self._folder, "model", self._request.shard_bytes, self._say)

    def _write_companions(self, config: Config, tokenizer: SavedTokenizer, base: Path | None) -> None:
        """Writes all that a full model has beside its weights. The source's own files come before the base's."""
        folders = [self._source, base] if base else [self._source]
        for folder in reversed(folders):
            files.copy(folder, _LICENSES, self._folder)
        for folder in folders:
            portable.copy_processor_files(folder, self._folder)
        files.copy(self._source, ["generation_config.json"], self._folder)
        tokenizer.copy_to(self._folder)
        tokenizer.add_stop_tokens(config.get("text_config", config), self._folder)
        files.write_json(self._folder / "config.json", config)
        files.copy_code(folders, self._folder)
        portable.add_older_names(self._folder)


def _while_enough_survives(
    tensors: Iterable[tuple[str, Tensor]], survival: Survival, changed_tensors: int
) -> Iterator[tuple[str, Tensor]]:
    for item in tensors:
        if survival.is_hopeless(changed_tensors):
            raise _TooMuchIsLost
        yield item
    if survival.share < ENOUGH:
        raise _TooMuchIsLost
