"""Models on the Hugging Face hub: found in its cache without the network, or fetched once for each storage.

huggingface_hub is imported only where it is used, since loading a job file need not wait for it.
"""

import json
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mnlaunch.artifacts.fingerprints import weight_files
from mnlaunch.findings import Failure, Finding

HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
ANSWER_SECONDS = 15
PROBE_SECONDS = 2
LOCK_SECONDS = 6 * 3600  # for another process's download

_WEIGHTS = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")  # best first
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.spm", "*.codes", "*.bpe")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "*.spm")
_PARALLEL_DOWNLOADS = 8
# Where the cache is under each of these. The first that is set counts.
_CACHE_VARIABLES = {"HF_HUB_CACHE": "", "HF_HOME": "hub", "XDG_CACHE_HOME": "huggingface/hub"}

Answer = TypeVar("Answer")


class _Diagnosis(NamedTuple):
    reason: str
    fix: str  # with {name} for the model's


_FETCH_FIRST = "fetch it where there is internet: `mnlaunch submit --fetch`, or `hf download {name}`."
# By the name of huggingface_hub's exception.
_DIAGNOSES = {
    "GatedRepoError": _Diagnosis("it is gated", "accept its licence on the hub, and export HF_TOKEN."),
    "RepositoryNotFoundError": _Diagnosis(
        "the hub does not have it", "correct the name; for a private model, export HF_TOKEN."
    ),
    "RevisionNotFoundError": _Diagnosis("the hub does not have that revision", "correct train.model_revision."),
    "RemoteEntryNotFoundError": _Diagnosis("its repository lacks that file", "name a model in transformers' format."),
    "OfflineModeIsEnabled": _Diagnosis("HF_HUB_OFFLINE is set", f"unset it, or {_FETCH_FIRST}"),
}


def is_hub_name(name: object) -> bool:
    """Whether this names a repository on the hub. A folder of the same name comes first, as in transformers."""
    return isinstance(name, str) and bool(HUB_NAME.fullmatch(name)) and not os.path.exists(name)


@dataclass(frozen=True)
class HubModel:
    """One revision of a model's repository, and the cache that it is kept in.

    A method that asks the hub raises a Failure, with the code `hub-unavailable`, if it gets no good answer.

    Attributes:
        cache_dir: None leaves it to this process's variables.
        endpoint: The hub's address. None leaves it to them too.
    """

    name: str
    revision: str = "main"
    subfolder: str = ""
    cache_dir: str | None = None
    endpoint: str | None = None

    @classmethod
    def of(cls, train: Mapping[str, Any], env: Mapping[str, str] | None = None) -> "HubModel | None":
        """The hub model that these `train` options name, if any. `env` is the job's, which may move the cache."""
        name = train.get("model_name_or_path")
        if not is_hub_name(name):
            return None
        env = env or {}
        loading = loading_options(train)
        revision = loading.get("revision") or train.get("model_revision") or "main"
        cache_dir = loading.get("cache_dir") or _moved_cache(env)
        return cls(
            name=str(name),
            revision=str(revision),
            subfolder=loading.get("subfolder") or "",
            cache_dir=os.path.expanduser(cache_dir) if cache_dir else None,
            endpoint=env.get("HF_ENDPOINT"),
        )

    def cached_file(self, file: str) -> Path | None:
        """One of its files, if the cache has it."""
        from huggingface_hub import try_to_load_from_cache

        try:
            path = try_to_load_from_cache(self.name, self._path(file), self.cache_dir, self.revision)
        except (OSError, ValueError):
            return None
        return Path(path) if isinstance(path, str) else None

    def cached(self, *, weights: bool = True) -> Path | None:
        """Its folder in the cache, if that holds the config, a tokenizer and, with `weights`, every shard."""
        config = self.cached_file("config.json") or self.cached_file("adapter_config.json")
        if config is None or not _has_tokenizer(config.parent):
            return None
        if weights and not any(_has_all_shards(config.parent, name) for name in _WEIGHTS):
            return None
        return config.parent

    def remote_files(self) -> dict[str, int]:
        """The files that training needs, with their sizes in bytes. It also checks that we may download them."""
        from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

        api = HfApi(self.endpoint)
        info = self._ask(lambda: api.model_info(self.name, revision=self.revision, files_metadata=True))
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        patterns = [*_SMALL_FILES, "additional_chat_templates/*"]
        small = [path for path in sizes if self._matches(path, patterns)]
        shards = self._remote_weights(sizes)
        if shards:  # anyone may list a gated model's files
            url = hf_hub_url(self.name, shards[0], revision=self.revision, endpoint=self.endpoint)
            self._ask(lambda: get_hf_file_metadata(url))
        return {path: sizes.get(path, 0) for path in small + shards}

    def _remote_weights(self, present: Container[str]) -> list[str]:
        """The paths of the weights that transformers would load. Shards may have any name, which their index gives."""
        for name in _WEIGHTS:
            if self._path(name) in present:
                return [self._path(name)]
            if self._path(f"{name}.index.json") in present:
                index = self.fetch_file(f"{name}.index.json")
                _index, *shards = weight_files(index.parent, [index.name])
                return [self._path(os.path.relpath(shard, index.parent)) for shard in shards]
        return []

    def fetch_file(self, file: str) -> Path:
        """A small file, from the cache if it is there."""
        return self.cached_file(file) or self._ask(lambda: self._download(self._path(file)))

    def fetch(self, say: Callable[[str], None], *, weights: bool = True) -> Path:
        """Returns its folder in the cache. Of the processes that share a cache, one downloads and the others wait.

        Args:
            say: Is told before a download starts.
            weights: Whether to fetch the weights too, and with an adapter's those of its base model.
        """
        folder = self.cached(weights=weights) or self._fetch_once(say, weights)
        if weights:
            base = self.base_of(folder)
            if base:
                base.fetch(say)
        return folder

    def base_of(self, folder: Path) -> "HubModel | None":
        """The hub model that the adapter in this folder was trained on, if there is one."""
        try:
            name = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        except (OSError, ValueError, KeyError):
            return None
        if not is_hub_name(name) or name == self.name:
            return None
        return HubModel(name, cache_dir=self.cache_dir, endpoint=self.endpoint)

    def _fetch_once(self, say: Callable[[str], None], weights: bool) -> Path:
        try:
            with download_lock(self.name, self.cache_dir):
                return self.cached(weights=weights) or self._download_all(say, weights)
        except Failure:
            raise
        except Exception as problem:
            raise self._failure(problem) from None

    def _download_all(self, say: Callable[[str], None], weights: bool) -> Path:
        from concurrent.futures import ThreadPoolExecutor

        sizes = self.remote_files()
        shards = [path for path in sizes if path.endswith((".safetensors", ".bin"))]
        small = [path for path in sizes if path not in shards]
        if not small or (weights and not shards):
            message = f"{self.name} is on the hub, but has no config and weights in transformers' format."
            raise Failure(Finding("hub-unavailable", message, "name a model that `from_pretrained` loads."))
        if not weights:
            shards = []

        total_bytes = sum(sizes[path] for path in small + shards)
        say(f"Fetching {self.name} from the hub: {total_bytes / 1e9:.2f} GB.")
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            # The weights come last, so that a cache that has them has everything.
            files = list(pool.map(self._download, small))
            files += pool.map(self._download, shards)
        return min(file.parent for file in files)  # the outermost folder

    def _download(self, path: str) -> Path:
        from huggingface_hub import hf_hub_download

        file = hf_hub_download(
            self.name, path, revision=self.revision, cache_dir=self.cache_dir, endpoint=self.endpoint
        )
        return Path(file)

    def _path(self, file: str) -> str:
        return os.path.join(self.subfolder, file)

    def _matches(self, path: str, patterns: list[str]) -> bool:
        """A star does not reach into other folders, which hold the same model in other formats."""
        for pattern in map(self._path, patterns):
            if fnmatch(path, pattern) and path.count("/") == pattern.count("/"):
                return True
        return False

    def _ask(self, request: Callable[[], Answer]) -> Answer:
        try:
            return _within(ANSWER_SECONDS, request)
        except Exception as problem:  # the client raises its HTTP library's errors as well as its own
            raise self._failure(problem) from None

    def _failure(self, problem: Exception) -> Failure:
        reason, fix = _diagnose(problem)
        message = f"{self.name} is neither a folder here nor in the hub's cache, and cannot be fetched: {reason}."
        return Failure(Finding("hub-unavailable", message, fix.format(name=self.name)))


def loading_options(train: Mapping[str, Any]) -> Mapping[str, Any]:
    """The arguments that these `train` options give to `from_pretrained` in `model_init_kwargs`."""
    given = train.get("model_init_kwargs")
    return given if isinstance(given, Mapping) else {}


def _moved_cache(env: Mapping[str, str]) -> str | None:
    """The hub's cache for ranks that get these variables on top of this process's. None if they do not move it."""
    if not any(map(env.get, _CACHE_VARIABLES)):
        return None
    environ = {**os.environ, **env}
    variable = next(filter(environ.get, _CACHE_VARIABLES))
    return str(Path(environ[variable], _CACHE_VARIABLES[variable]))


@contextmanager
def download_lock(name: str, cache_dir: str | None = None) -> Iterator[None]:
    """Lets one process at a time, of all that share the cache, download the thing of this name."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock

    folder = Path(cache_dir or constants.HF_HUB_CACHE, ".locks")
    folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(folder / f"mnlaunch-{name.replace('/', '--')}.lock", timeout=LOCK_SECONDS):
        yield


def dataset_commit(name: str, revision: str | None) -> str | None:
    """The commit that a data set's branch or tag has now. None if the hub does not tell."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        return _within(ANSWER_SECONDS, lambda: HfApi().dataset_info(name, revision=revision)).sha
    except RevisionNotFoundError:
        message = f"The data set {name} has no revision {revision}."
        raise Failure(Finding("hub-unavailable", message, "correct `revision` in its entry of datasets.")) from None
    except Exception:  # the client raises its HTTP library's errors as well as its own
        return None


def answers() -> bool:
    """Whether the hub can be reached from here. Compute nodes often cannot, and the client then retries for minutes."""
    from huggingface_hub import constants, get_session

    try:
        _within(PROBE_SECONDS, lambda: get_session().head(constants.ENDPOINT, follow_redirects=False))
    except Exception:
        return False
    return True


def _diagnose(problem: Exception) -> _Diagnosis:
    """Why a request failed, in our words: the client's messages hold signed addresses."""
    errors = (problem, problem.__cause__)  # a refused download is raised as a file that is missing from the cache
    status = 0
    for error in errors:
        for kind in type(error).__mro__:
            if kind.__name__ in _DIAGNOSES:
                return _DIAGNOSES[kind.__name__]
        response = getattr(error, "response", None)
        status = max(status, getattr(response, "status_code", 0))

    if status in (401, 403):
        return _Diagnosis(f"the hub refused access (status {status})", "export an HF_TOKEN that may read it.")
    if status:
        return _Diagnosis(f"the hub answered with status {status}", f"try again later, or {_FETCH_FIRST}")
    if isinstance(problem, OSError) and problem.strerror:
        return _Diagnosis(f"writing the cache failed ({problem.strerror})", "set HF_HOME to a large, writable folder.")
    return _Diagnosis("the hub does not answer", _FETCH_FIRST)


def _has_tokenizer(folder: Path) -> bool:
    files: list[Path] = []
    for pattern in _TOKENIZER_FILES:
        files += folder.glob(pattern)
    return any(file.exists() for file in files)  # each is a link, which may lead nowhere


def _has_all_shards(folder: Path, weights: str) -> bool:
    files = weight_files(folder, (weights, f"{weights}.index.json"))
    has_shards = any(file.suffix != ".json" for file in files)
    return has_shards and all(file.exists() for file in files)


def _within(seconds: float, request: Callable[[], Answer]) -> Answer:
    """Bounds a request, since the client's own time-outs cover neither name lookups nor its retries."""
    from mnlaunch.runtime.blocking import in_thread  # it imports asyncio, which is slow

    return in_thread(request).result(seconds)
