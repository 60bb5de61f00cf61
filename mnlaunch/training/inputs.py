"""What a run trains on, by content: the same on every node, and on resume the same as the checkpoint's."""

import contextlib
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import pyarrow as pa
import pyarrow.compute
import xxhash
from torch.utils.data import IterableDataset
from transformers import PretrainedConfig, Trainer, TrainingArguments

import mnlaunch
from mnlaunch.artifacts.fingerprints import Fingerprint, affordable, model_files, tokenizer_files
from mnlaunch.artifacts.options import START_AFRESH
from mnlaunch.cluster.names import host_label
from mnlaunch.compat.transformers import models
from mnlaunch.data.paths import local_files
from mnlaunch.data.table import PAIR_COLUMNS
from mnlaunch.findings import Failure, Finding
from mnlaunch.hub import HubModel
from mnlaunch.training.mesh import Mesh

if TYPE_CHECKING:  # a script need not import TRL
    from trl import ModelConfig, ScriptArguments

SCRIPT = "script"
ROWS = "rows/"
# Which rows are read. Checkpoints hold the result, so these cannot change.
_RUNS, _RUN_LENGTH, _BATCH = 32, 64, 1024
_WHOLE_ROWS, _WHOLE_BYTES = 100_000, 256 << 20
_THREADS = 8
_SHOWN = 5
_TOKEN_COLUMNS = re.compile(r".*_ids|labels?")
_TEXT_COLUMNS = re.compile(r"text|prompt|completion|messages|labels?")

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Input:
    label: str  # a file's path, or words
    fingerprint: Fingerprint


Inputs = dict[str, Input]  # by a name that does not depend on where the files are, such as model/config.json


def check_options(data: "ScriptArguments", args: TrainingArguments, model: "ModelConfig", mesh: Mesh) -> None:
    """For the built-in trainer, before anything is loaded. A hub model may not have been fetched yet."""
    named = {**vars(data), **vars(model), "chat_template_path": getattr(args, "chat_template_path", None)}
    options = args.input_options = {**named, "model_init_kwargs": args.model_init_kwargs}
    name = os.path.expanduser(options.get("model_name_or_path") or "")
    folder = _folder(name, options) if os.path.isdir(name) else None
    if mesh.layout.nodes > 1:
        _same_files({**_model(folder), **_data(options)}, mesh)


def of_trainer(trainer: Trainer, config: PretrainedConfig | None, settings: Options, mesh: Mesh) -> Inputs:
    """Stops every rank if the nodes disagree on the inputs, or on `settings`."""
    options, tokenizer = getattr(trainer.args, "input_options", {}), trainer.processing_class
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    revision = {"model_revision": commit} if (commit := models.commit_of(config)) else {}
    model = _folder(getattr(config, "name_or_path", ""), {**options, **revision})
    source = getattr(tokenizer, "name_or_path", "")
    vocabulary = model if source == getattr(config, "name_or_path", None) else _folder(source, {})
    paths = {**_model(model), **_named("tokenizer", tokenizer_files(vocabulary) if vocabulary else ())}
    data = _data(options)
    files = _same_files({**paths, **data, **_script()}, mesh)

    loaded = of_rows(trainer.train_dataset, peek=bool(options), thorough=not data)
    if template := getattr(tokenizer, "chat_template", None):
        loaded["chat template"] = _value("The chat template", template)
    _same_in_every_rank(loaded, settings, mesh)
    return files | loaded


def _folder(name: str, options: Options) -> Path | None:
    if hub := HubModel.of({**options, "model_name_or_path": name}):
        found = [hub.cached_file(file) for file in ("config.json", "adapter_config.json", "tokenizer_config.json")]
        return next((file.parent for file in found if file), None)
    subfolder = (options.get("model_init_kwargs") or {}).get("subfolder") or ""
    return Path(name, subfolder) if name and os.path.isdir(name) else None


def _model(folder: Path | None) -> dict[str, Path]:
    files = model_files(folder) if folder else []
    if folder and not (folder / "config.json").exists():  # an adapter, which names its base
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            base = _folder(json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"], {})
            files += model_files(base) if base else []
    return _named("model", files)


def _data(options: Options) -> dict[str, Path]:
    try:
        return _named("data", local_files(options) if options else ())
    except Failure:  # other nodes may have it; if none has, loading it says so
        return {}


def _script() -> dict[str, Path]:
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or mnlaunch.__file__)
    return {} if path.is_relative_to(Path(mnlaunch.__file__).parent) else {SCRIPT: path}


def _named(kind: str, paths: Iterable[Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for index, path in enumerate(paths):
        name = f"{kind}/{path.name}"
        files[f"{name} ({index})" if name in files else name] = path
    return files


def _same_files(files: dict[str, Path], mesh: Mesh) -> Inputs:
    """A node's ranks each read a share of its files."""
    sizes = {name: path.stat().st_size for name, path in files.items() if os.path.isfile(path)}
    kinds = {name.partition("/")[0] for name in sizes}
    whole = {name for kind in kinds for name in affordable({n: sizes[n] for n in sizes if n.startswith(kind)})}
    per_node = mesh.layout.procs_per_node
    share = sorted(sizes, key=lambda name: (sizes[name], name))[mesh.rank % per_node :: per_node]
    with ThreadPoolExecutor(_THREADS) as pool:
        read = dict(zip(share, pool.map(lambda name: _read(files[name], name in whole), share), strict=True))
    hosts, by_rank = _gathered({name: found for name, found in read.items() if found}, mesh)
    by_node: list[Inputs] = [{} for _ in range(mesh.layout.nodes)]
    for rank, found in enumerate(by_rank):
        by_node[rank // per_node] |= found
    fix = "copy the right file to every node, or put it on storage that they share."
    _compare(by_node, hosts[::per_node], "node", lambda _: fix)
    return by_node[mesh.node]


def _read(path: Path, whole: bool) -> Input | None:
    try:
        status = path.stat()
        return Input(str(path), _cached_fingerprint(path, whole, status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return None


@lru_cache(maxsize=1 << 16)
def _cached_fingerprint(path: Path, whole: bool, *_version: int) -> Fingerprint:
    return Fingerprint.of_file(path, whole)


def _same_in_every_rank(loaded: Inputs, settings: Options, mesh: Mesh) -> None:
    options = {f"option/{name}": _value(f"The option {name}", value) for name, value in settings.items()}
    hosts, by_rank = _gathered({**options, **loaded}, mesh)

    def fix(name: str) -> str:
        if name.startswith(ROWS):
            return "give every node the same data and tokenizer, and a seed to each shuffle or split in a script."
        return "start every node with the same options and files."

    _compare(by_rank, hosts, "rank", fix)


def _value(label: str, value: object) -> Input:
    return Input(label, Fingerprint.of_bytes(json.dumps(value, sort_keys=True).encode()))


def _gathered(mine: Inputs, mesh: Mesh) -> tuple[list[str], list[Inputs]]:
    """Each rank's host and inputs."""
    host = host_label(os.environ)
    rows = mesh.gather([host, {name: [it.label, vars(it.fingerprint)] for name, it in mine.items()}])
    by_rank = [{name: Input(label, Fingerprint(**found)) for name, (label, found) in row.items()} for _, row in rows]
    return [host for host, _ in rows], by_rank


def _compare(views: list[Inputs], hosts: list[str], unit: str, fix: Callable[[str], str]) -> None:
    findings = []
    for name in dict.fromkeys(name for view in views for name in view):
        first = next(view[name] for view in views if name in view)
        if all(name in view and view[name].fingerprint.matches(first.fingerprint) for view in views):
            continue
        holders: dict[str, list[int]] = {}
        for index, view in enumerate(views):
            holders.setdefault(_summary(name, view), []).append(index)
        lines = [f"{_places(indices, hosts, unit)}: {what}" for what, indices in holders.items()]
        message = "\n  ".join([f"{first.label} is not the same on every {unit}:", *lines[:_SHOWN]])
        nodes = tuple(dict.fromkeys(hosts[index] for indices in holders.values() for index in indices[:_SHOWN]))
        file = first.label if unit == "node" else None
        findings.append(Finding("input-mismatch", message, fix(name), nodes=nodes[: 2 * _SHOWN], file=file))
    if findings:
        raise Failure(*findings[:_SHOWN])


def _summary(name: str, view: Inputs) -> str:
    if name not in view:
        return "missing or unreadable"
    found, unit = view[name].fingerprint, "rows" if name.startswith(ROWS) else "bytes"
    return f"{found.size:,} {unit}, checksum {found.whole or found.sample}"


def _places(indices: list[int], hosts: list[str], unit: str) -> str:
    shown = ", ".join(f"{unit} {index} ({hosts[index]})" for index in indices[:_SHOWN])
    return shown + f" and {len(indices) - _SHOWN} more" * (len(indices) > _SHOWN)


def of_rows(dataset: object, *, peek: bool = False, thorough: bool = False) -> Inputs:
    """The rows as they are trained on. `thorough` reads all of a small set, for data whose files are not known."""
    whole: dict[str, str] = {}
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":  # a transform may be random
        view, count = dataset.with_format("arrow"), len(dataset)
        stride = max(-(-count // _RUNS), _RUN_LENGTH)
        sample = _checksums(view[start : start + _RUN_LENGTH] for start in range(0, count, stride))
        if thorough and count <= _WHOLE_ROWS and dataset.data.nbytes <= _WHOLE_BYTES:
            whole = _checksums(view[start : start + _BATCH] for start in range(0, count, _BATCH))
    elif peek and isinstance(dataset, IterableDataset):  # a script's stream may not start twice
        first = list(islice(dataset, _RUN_LENGTH))
        names = PAIR_COLUMNS if first and PAIR_COLUMNS[0] in first[0] else ("input_ids",)
        rows = [{name: list(map(int, row.get(name, ()))) for name in names} for row in first]
        sample, count = _checksums([pa.Table.from_pylist(rows)]), len(rows)
    else:
        return {}
    return {
        ROWS + name: Input(f"The training rows' column {name}", Fingerprint(count, checksum, whole.get(name)))
        for name, checksum in sample.items()
    }


def _checksums(tables: Iterable[pa.Table]) -> dict[str, str]:
    """By column. Other columns may hold what differs between nodes for good reasons, such as paths."""
    digests: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    for table in tables:
        wanted = _TOKEN_COLUMNS if any(name.endswith("_ids") for name in table.column_names) else _TEXT_COLUMNS
        for name in filter(wanted.fullmatch, table.column_names):
            digests[name].update(_content(table[name]))
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _content(column: pa.ChunkedArray) -> bytes:
    """The same for any integer width, and however the table is cut into chunks."""
    kind = column.type
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_integer(kind.value_type):
        parts = (pa.compute.list_value_length(column), pa.compute.list_flatten(column))
        return b"".join(part.cast(pa.int64()).to_numpy().tobytes() for part in parts)
    return repr(column.to_pylist()).encode()


def changed_since(recorded: Mapping[str, Any], inputs: Inputs) -> dict[str, str]:
    """A sentence for each input that is not the checkpoint's. A file that was only renamed is."""
    was = {name: Fingerprint(**fields) for name, fields in recorded.items()}
    gone = [name for name in was if name not in inputs and not name.startswith(ROWS)]
    changes = {}
    for name, now in inputs.items():
        if name in was:
            if not now.fingerprint.matches(was[name]):
                changes[name] = f"{now.label} has changed."
        elif renamed := next((old for old in gone if was[old].matches(now.fingerprint)), None):
            gone.remove(renamed)
        elif not name.startswith(ROWS):
            changes[name] = f"{now.label} is new."
    return changes | {name: f"{name} is gone." for name in gone}


def mismatch(checkpoint: Path, changes: Mapping[str, str]) -> Finding:
    more = [f"{len(changes) - _SHOWN} more differ."] * (len(changes) > _SHOWN)
    message = "\n  ".join([f"{checkpoint} was trained on other inputs:", *list(changes.values())[:_SHOWN], *more])
    return Finding("input-mismatch", message, f"restore them, or {START_AFRESH}")
