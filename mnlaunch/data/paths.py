"""Which local files a data set consists of."""

import glob
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.mixture import ALL_BUILDERS, DATA_FILE, DataSource, is_data_file, sources_of

EVALUATION_SPLITS = ("test", "validation", "eval", "valid", "val", "dev")

_SPLIT_NAMES = ("train", *EVALUATION_SPLITS)
# The stem of a split's file, or of one of its numbered shards: train, train_2, train-00000-of-00004.
_SHARD = re.compile(rf"({'|'.join(_SPLIT_NAMES)})([-_. ]?\d+(-of-\d+(-\w+)?)?)?")
_SAME_FORMAT = {"jsonl": "json", "ndjson": "json", "tsv": "csv"}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "config.json")


@dataclass(frozen=True)
class DataFiles:
    """The files of a local data set.

    Attributes:
        splits: The files of each split, in the order in which they are read.
        left_out: The data files in its folder that belong to no split.
    """

    splits: dict[str, list[Path]]
    left_out: list[Path] = field(default_factory=list)


def local_files(train: Mapping[str, object]) -> list[Path]:
    """Every local file that these options may read rows or a chat template from. A hub data set has none."""
    files: list[Path] = []
    for source in sources_of(train):
        if not source.is_local:
            continue
        found = data_files(source)
        if found:
            files += _of_all_splits(found.splits)
        elif os.path.isdir(source.path):
            files += filter(_is_input, _all_files(Path(source.path)))
        else:
            files += _of_all_splits(_named_files(source))
    template = Path(str(train.get("chat_template_path") or ""))
    if template.is_file():
        files.append(template)
    return list(dict.fromkeys(files))


def _of_all_splits(splits: dict[str, list[Path]]) -> list[Path]:
    return list(chain.from_iterable(splits.values()))


def _is_input(file: Path) -> bool:
    """False for the results of `map`, which `datasets` writes beside a saved data set."""
    return not re.fullmatch(r"cache-.*\.arrow|tmp\w+", file.name)


def is_here(source: DataSource) -> bool:
    """Whether the data set is in files that this machine has. It opens none, and imports nothing."""
    if not source.is_local:
        return False
    try:
        return bool(_named_files(source) or os.path.isdir(source.path) or _matches(source.path))
    except Failure:
        return False


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def data_files(source: DataSource) -> DataFiles | None:
    """The files of each split, if they are of the kinds that we read. None leaves the source to `datasets`."""
    if not source.is_local:
        return None
    if source.data_files:
        splits = _named_files(source)
        if all(DATA_FILE.fullmatch(file.name) for file in _of_all_splits(splits)):
            return DataFiles(splits)
        return None
    path = Path(source.path, source.data_dir or "")
    if path.is_dir():
        return None if is_saved(path) else _folder(path)
    files = _matches(str(path))
    for file in files:
        if not is_data_file(file.name):
            raise _missing(str(file))
    return DataFiles({"train": files})


def _named_files(source: DataSource) -> dict[str, list[Path]]:
    """The files that the source's `data_files` names for each split."""
    folder = "" if source.path in ALL_BUILDERS else source.path
    base = os.path.join(folder, source.data_dir or "")
    splits: dict[str, list[Path]] = {}
    for split, patterns in (source.data_files or {}).items():
        splits[split] = []
        for pattern in patterns:
            splits[split] += _matches(os.path.join(base, os.path.expanduser(pattern)))
    return splits


def _matches(pattern: str) -> list[Path]:
    """The file of that name, or else those that match it. Raises Failure if there is none."""
    names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    files = [Path(name) for name in names if os.path.isfile(name)]
    if not files:
        raise _missing(pattern)
    return files


def _missing(name: str) -> Failure:
    message = (
        f"Cannot load the data set {name}: it is no folder, and no .jsonl, .json, .csv, .tsv, .txt or .parquet file."
    )
    fix = (
        "give a hub name, a folder, a file or a pattern; a relative path starts from the folder that mnlaunch runs in."
    )
    return Failure(Finding("path-missing", message, fix))


def _has_card(folder: Path) -> bool:
    """Whether its README says which files make which split, as on the hub."""
    card = folder / "README.md"
    return card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE) is not None


def _all_files(folder: Path) -> list[Path]:
    """The files in a folder and below it, without hidden ones."""
    names = glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)
    return [Path(name) for name in sorted(names) if os.path.isfile(name)]


def _stem(file: Path) -> str:
    """The name without its format and compression: `train`, for `Train.jsonl.gz`."""
    match = DATA_FILE.fullmatch(file.name)
    if match is None:
        return file.stem.lower()
    return file.name[: match.start(1) - 1].lower()


def _format(file: Path) -> str | None:
    """One of json, csv and parquet, or None for a file of another kind."""
    match = DATA_FILE.fullmatch(file.name)
    if match is None:
        return None
    suffix = match[1].lower()
    return _SAME_FORMAT.get(suffix, suffix)


def _folder(folder: Path) -> DataFiles | None:
    """The splits of a folder. None leaves it to `datasets`."""
    top = [file for file in sorted(folder.iterdir()) if _format(file) and not file.name.startswith(".")]
    stems = Counter(map(_stem, top))
    copies = [file.name for file in top if stems[_stem(file)] > 1 and _stem(file) in _SPLIT_NAMES]
    if copies:
        message = f"{folder} has one split in several forms: {', '.join(copies)}."
        raise Failure(Finding("data-invalid", message, "move all but one away, or name the file."))
    has_one_file_a_split = "train" in stems and set(stems) <= set(_SPLIT_NAMES)
    if has_one_file_a_split:
        return DataFiles({_stem(file): [file] for file in top})
    if _has_card(folder):
        return None
    return _narrowed(folder, _guessed_splits(folder))


def _narrowed(folder: Path, guessed: dict[str, list[Path]]) -> DataFiles | None:
    """The guessed splits without backups and stray files. None if most of their files are not ours to read."""
    formats = Counter(_format(file) for file in _of_all_splits(guessed))
    commonest = max(formats, key=lambda kind: (formats[kind], kind is not None), default=None)
    if commonest is None:
        return None
    splits = {}
    for split, files in guessed.items():
        # Beside train.jsonl or its numbered shards, train_old.jsonl is a backup.
        chosen = [file for file in files if _format(file) and _SHARD.fullmatch(_stem(file))]
        if not chosen:
            chosen = [file for file in files if _format(file) == commonest]
        if chosen:
            splits[split] = chosen
    used = set(_of_all_splits(splits))
    candidates = [file for file in _all_files(folder) if _format(file) and file.name not in _NOT_DATA]
    return DataFiles(splits, left_out=[file for file in candidates if file not in used])


def _guessed_splits(folder: Path) -> dict[str, list[Path]]:
    """What `datasets.load_dataset` would take for each split, in its order."""
    from datasets.data_files import DataFilesDict, EmptyDatasetError, get_data_patterns

    base = str(folder.resolve())
    try:
        found = DataFilesDict.from_patterns(get_data_patterns(base), base)
    except (EmptyDatasetError, FileNotFoundError):
        return {}
    splits = {}
    for split, names in found.items():
        splits[str(split)] = [folder / os.path.relpath(name, base) for name in names]
    return splits
