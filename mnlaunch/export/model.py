"""Writes the exported folder, which appears complete or not at all."""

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
from mnlaunch.export.skeleton import check_sizes
from mnlaunch.export.weights import StoredWeights, write_shards
from mnlaunch.findings import Failure, Finding
from mnlaunch.hub import HubModel, is_hub_name
from mnlaunch.job.option_types import as_list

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
    """What was written: its dtype, whether an adapter was merged, the weights' bytes, the files, and warnings."""

    dtype: str = ""
    merged: bool = False
    bytes: int = 0
    files: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def write_model(request: Request, say: Say) -> ExportReport:
    """Exports into a hidden folder beside `request.out`, and renames that at the end. `say` takes progress lines."""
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
    is_adapter = bool(weight_files(request.source, ADAPTER_WEIGHTS)) and not weight_files(request.source)
    if is_adapter and not request.merge:
        return _write_adapter(request, folder, say)
    return _write_full_model(request, folder, say, merges=is_adapter)


def _write_adapter(request: Request, folder: Path, say: Say) -> ExportReport:
    stored = StoredWeights(request.source, ADAPTER_WEIGHTS)
    check_sizes(stored, request.source)
    dtype = _dtype_name(request, stored)
    size = write_shards(_cast(stored.tensors(), stored, dtype), folder, "adapter_model", math.inf, say)
    _copy(request.source, ("adapter_config.json", *_TOKENIZER), folder)
    return ExportReport(dtype=dtype, bytes=size)


def _write_full_model(request: Request, folder: Path, say: Say, merges: bool) -> ExportReport:
    """Writes the source's model, or with `merges` the source's adapter merged into its base."""
    source = request.source
    base = _base_of(request, say) if merges else source
    config = _read_json(base / "config.json")
    stored = StoredWeights(base)
    is_quantized = bool(config.get("quantization_config"))
    if is_quantized and (merges or request.dtype):
        message = f"{base} is quantized, so nothing can be merged into it, and it has no other dtype."
        raise Failure(Finding("export-failed", message, "give its unquantized original with --base, or drop --dtype."))

    if not is_quantized:  # whose tensors are packed, and some of them empty
        check_sizes(stored, base)

    report = ExportReport(merged=merges)
    tensors = stored.tensors()
    config_changes: dict[str, object] = {}
    if merges:
        from mnlaunch.export.merge import Merger  # PEFT takes seconds to import

        report.findings += _check_base(request, base)
        check_sizes(StoredWeights(source, ADAPTER_WEIGHTS), source)
        merger = Merger(source, _read_json(source / "adapter_config.json"), base, stored)
        tensors = merger.tensors()
        config_changes = merger.config_changes  # it fills as the tensors are written
    if is_quantized:
        report.dtype = "quantized weights"
    else:
        report.dtype = _dtype_name(request, stored)
        tensors = _cast(tensors, stored, report.dtype)
        _set_dtype(config, report.dtype)
    report.bytes = write_shards(tensors, folder, "model", request.shard_bytes, say)

    has_tokenizer = (source / "tokenizer_config.json").is_file()
    _copy(base, _MODEL, folder)
    _copy(source if has_tokenizer else base, _TOKENIZER, folder)
    # A multimodal model has its vocabulary's size in its text config alone, and the other keys in both.
    text_config = config.get("text_config", config)
    for key, value in config_changes.items():
        text_config[key] = value
        if key != "vocab_size":
            config[key] = value
    if merges and has_tokenizer:
        _stop_at_trained_eos(folder, text_config)
    _write_json(folder / "config.json", config)
    return report


def _dtype_name(request: Request, stored: StoredWeights) -> str:
    return request.dtype or str(stored.dtype).removeprefix("torch.")


def _cast(
    tensors: Iterable[tuple[str, Tensor]], stored: StoredWeights, dtype_name: str
) -> Iterator[tuple[str, Tensor]]:
    """The tensors in the exported dtype. `stored` shows which of them must keep their own."""
    dtype = getattr(torch, dtype_name)
    is_fp32_model = stored.dtype == torch.float32
    for key, tensor in tensors:
        # A 16-bit model that stores a few tensors in fp32, such as a router's bias, needs them so.
        needs_fp32 = not is_fp32_model and key in stored.meta and stored.meta[key].dtype == torch.float32
        if needs_fp32 or not tensor.is_floating_point() or tensor.dtype == dtype:
            yield key, tensor
            continue
        cast = tensor.to(dtype)
        if dtype == torch.float16 and cast.isinf().sum() > tensor.isinf().sum():
            raise Failure(Finding("export-failed", f"{key} is too large for float16.", "use --dtype bfloat16."))
        yield key, cast


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Writes the dtype into a config, and into each of its sub-configs that names one."""
    sub_configs = [value for value in config.values() if isinstance(value, dict)]
    for section in (config, *sub_configs):
        for key in ("dtype", "torch_dtype"):
            if key in section:
                section[key] = dtype
    config["dtype"] = dtype


def _base_of(request: Request, say: Say) -> Path:
    """The folder of an adapter's base model, fetched from the hub if it is there."""
    settings = _read_json(request.source / "adapter_config.json")
    base = request.base or settings.get("base_model_name_or_path")
    if is_hub_name(base):
        revision = None if request.base else settings.get("revision")
        base = HubModel(str(base), revision or "main")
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
    """Adds the tokenizer's end token to `config` and to the folder's generation config.

    A chat template may have brought its own, which the base's configs do not know.
    """
    from transformers import AutoTokenizer

    try:
        eos = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).eos_token_id
    except (OSError, ValueError):  # a tokenizer with code of its own, which is not run
        return
    if eos is None:
        return
    if eos not in _eos_ids(config):
        config["eos_token_id"] = eos
    path = folder / "generation_config.json"
    generation = _read_json(path) if path.exists() else {}
    if generation and eos not in _eos_ids(generation):
        generation["eos_token_id"] = [eos, *_eos_ids(generation)]
        _write_json(path, generation)


def _eos_ids(settings: dict[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    return [] if given is None else as_list(given)


def _copy(source: Path, patterns: Iterable[str], folder: Path) -> None:
    """Copies the matching files and folders, without their modes: a hub cache's may be private, or read-only."""
    matches: set[Path] = set()
    for pattern in patterns:
        matches.update(source.glob(pattern))
    for match in matches:
        files = match.glob("*") if match.is_dir() else [match]
        for file in files:
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as problem:
        reason = problem.strerror if isinstance(problem, OSError) else problem
        raise Failure(Finding("export-failed", f"Cannot read it: {reason}.", "restore it.", file=str(path))) from None


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
