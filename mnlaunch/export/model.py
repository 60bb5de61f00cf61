"""Writes the exported folder: whole or not at all."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from mnlaunch.artifacts import results
from mnlaunch.artifacts.fingerprints import ADAPTER_WEIGHTS, Fingerprint, weight_files
from mnlaunch.artifacts.manifest import checkpoints_in, manifest_of
from mnlaunch.export.request import Request
from mnlaunch.export.weights import StoredWeights, write_shards
from mnlaunch.findings import Failure, Finding
from mnlaunch.hub import HubModel, is_hub_name

Say = Callable[[str], None]

_TOKENIZER = (
    "tokenizer*",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "*.spm",
    "*chat_template*",
)
_MODEL = ("config.json", "generation_config.json", "*processor_config.json", "*.py", "LICENSE*")


@dataclass
class ExportReport:
    dtype: str = ""
    merged: bool = False
    bytes: int = 0
    files: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def write_model(request: Request, say: Say) -> ExportReport:
    out = request.out.resolve()
    partial = out.with_name(f".{out.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        partial.mkdir(parents=True)
        report = _write(request, partial, say)
        results.follow_umask(partial)
        results.sync(*partial.iterdir())
        partial.rename(out)
    except (OSError, SafetensorError) as problem:
        message = f"Cannot write {request.out}: {problem}"
        raise Failure(Finding("export-failed", message, "choose a writable place with room for it.")) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    report.files = sorted(os.listdir(out))
    return report


def _write(request: Request, folder: Path, say: Say) -> ExportReport:
    source = request.source
    is_adapter = bool(weight_files(source, ADAPTER_WEIGHTS)) and not weight_files(source)
    report = ExportReport(merged=is_adapter and request.merge)
    if is_adapter and not request.merge:
        stored = StoredWeights(source, ADAPTER_WEIGHTS)
        report.dtype, tensors = _cast(((key, stored.read(key)) for key in stored.meta), stored, request.dtype)
        report.bytes = write_shards(tensors, folder, "adapter_model", math.inf, say)
        _copy(source, ("adapter_config.json", *_TOKENIZER), folder)
        return report

    base = _base_of(request, say) if is_adapter else source
    config, stored = _read_json(base / "config.json"), StoredWeights(base)
    if config.get("quantization_config") and (is_adapter or request.dtype):
        message = f"{base} is quantized, so nothing can be merged into it, and it has no other dtype."
        raise Failure(Finding("export-failed", message, "give its unquantized original with --base, or drop --dtype."))
    tensors, changes = ((key, stored.read(key)) for key in stored.meta), {}
    if is_adapter:
        from mnlaunch.export.merge import Merger  # PEFT takes seconds to import

        report.findings += _check_base(request, base)
        merger = Merger(source, _read_json(source / "adapter_config.json"), base, stored)
        tensors, changes = merger.tensors(), merger.config_changes
    if config.get("quantization_config"):
        report.dtype = "quantized weights"
    else:
        report.dtype, tensors = _cast(tensors, stored, request.dtype)
        _set_dtype(config, report.dtype)
    report.bytes = write_shards(tensors, folder, "model", request.shard_bytes, say)

    has_tokenizer = (source / "tokenizer_config.json").is_file()
    _copy(base, _MODEL, folder)
    _copy(source if has_tokenizer else base, _TOKENIZER, folder)
    text_config = config.get("text_config", config)
    text_config |= changes
    config |= {key: value for key, value in changes.items() if key != "vocab_size"}
    if is_adapter and has_tokenizer:
        _stop_at_trained_eos(folder, text_config)
    _write_json(folder / "config.json", config)
    return report


def _cast(
    tensors: Iterable[tuple[str, Tensor]], stored: StoredWeights, name: str | None
) -> tuple[str, Iterator[tuple[str, Tensor]]]:
    usual = stored.dtype
    dtype = getattr(torch, name) if name else usual

    def cast(key: str, tensor: Tensor) -> Tensor:
        # A 16-bit model that stores a few tensors in fp32, such as a router's bias, needs them so.
        kept_wide = key in stored.meta and stored.meta[key].dtype == torch.float32 != usual
        if kept_wide or not tensor.is_floating_point() or tensor.dtype == dtype:
            return tensor
        result = tensor.to(dtype)
        if dtype == torch.float16 and result.isinf().sum() > tensor.isinf().sum():
            raise Failure(Finding("export-failed", f"{key} is too large for float16.", "use --dtype bfloat16."))
        return result

    return str(dtype).removeprefix("torch."), ((key, cast(key, tensor)) for key, tensor in tensors)


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for section in [config, *(value for value in config.values() if isinstance(value, dict))]:
        section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype)
    config["dtype"] = dtype


def _base_of(request: Request, say: Say) -> Path:
    settings = _read_json(request.source / "adapter_config.json")
    base = request.base or settings.get("base_model_name_or_path")
    if is_hub_name(base):
        base = HubModel(str(base), (not request.base and settings.get("revision")) or "main")
    if isinstance(base, HubModel):
        try:
            return base.fetch(say)
        except Failure as failure:
            message = f"The adapter's base model is needed. {failure.findings[0].message}"
    elif base and Path(base).expanduser().is_dir():
        return Path(base).expanduser()
    else:
        message = f"The adapter's base model, {base}, is not a folder here."
    raise Failure(Finding("path-missing", message, "give it with --base, or run this where the job was started."))


def _check_base(request: Request, base: Path) -> list[Finding]:
    """A checkpoint knows the weights that it was trained on. A final adapter has its run's checkpoints beside it."""
    manifests = map(manifest_of, [request.source, *checkpoints_in(request.source).values()])
    inputs: dict[str, Any] = next((manifest.inputs or {} for manifest in manifests if manifest), {})
    for file in weight_files(base):
        recorded = inputs.get(f"model/{file.name}")
        if recorded and not Fingerprint(**recorded).matches(Fingerprint.of_file(file, whole=False)):
            message = f"{file} is not the file that this adapter was trained on."
            if request.base_is_chosen:
                return [Finding("input-mismatch", message, "", "warning")]
            raise Failure(Finding("input-mismatch", message, "restore it, or name the base that you want with --base."))
    return []


def _stop_at_trained_eos(folder: Path, config: dict[str, Any]) -> None:
    """A chat template may have brought its own end token, which the base's configs do not know."""
    from transformers import AutoTokenizer

    try:
        eos = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).eos_token_id
    except (OSError, ValueError):  # a tokenizer with code of its own, which is not run
        return
    path = folder / "generation_config.json"
    generation = _read_json(path) if path.exists() else None
    for settings in filter(None, (config, generation)):
        known = settings.get("eos_token_id")
        known = known if isinstance(known, list) else [known] * (known is not None)
        if eos is not None and eos not in known:
            settings["eos_token_id"] = [eos, *known] if settings is generation else eos
    if generation:
        _write_json(path, generation)


def _copy(source: Path, patterns: Iterable[str], folder: Path) -> None:
    """Without the modes: a hub cache's files may be private, or read-only."""
    for match in {path for pattern in patterns for path in source.glob(pattern)}:
        for file in match.glob("*") if match.is_dir() else [match]:
            (folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / file.relative_to(source))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as problem:
        reason = problem.strerror if isinstance(problem, OSError) else problem
        raise Failure(Finding("export-failed", f"Cannot read it: {reason}.", "restore it.", file=str(path))) from None


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
