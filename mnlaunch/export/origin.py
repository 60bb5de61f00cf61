"""Where a trained model came from: its job, its manifest and its base model, which is checked against that manifest."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mnlaunch.artifacts.fingerprints import THREADS, Fingerprint, model_files, tokenizer_files
from mnlaunch.artifacts.inputs import Inputs, RunInput, changed_since
from mnlaunch.artifacts.manifest import Manifest, QuantizedBase, checkpoints_in, manifest_of, record_of
from mnlaunch.export.files import read_json
from mnlaunch.export.request import Request
from mnlaunch.findings import Failure, Finding, first_lines
from mnlaunch.hub import HubModel, is_hub_name
from mnlaunch.job.load import load_job
from mnlaunch.job.schema import Job


@dataclass(frozen=True)
class Origin:
    """What is known of the training that made an export's source. Any part may be unknown.

    Attributes:
        job: The job as it ran.
        manifest: The source's own.
        inputs: The fingerprints of what it was trained on, by name.
        base: The model that it started from: a folder's path, or a model on the hub.
    """

    job: Job | None
    manifest: Manifest | None
    inputs: dict[str, dict[str, Any]]
    base: str | HubModel | None

    @classmethod
    def of(cls, request: Request) -> "Origin":
        source = request.source
        job = _job_beside(source) or request.job
        manifest = record_of(source)
        # A final model of release 0.1.0 has no manifest, but may have its run's checkpoints beside it.
        manifests = [manifest, *map(manifest_of, checkpoints_in(source).values())]
        inputs = next((found.inputs for found in manifests if found and found.inputs), {})
        return cls(job, manifest, inputs, _base_of(request, request.job or job))

    @property
    def quantized_base(self) -> QuantizedBase | None:
        return self.manifest.quantized_base if self.manifest else None

    def base_at_hand(self) -> Path | None:
        """The base model's folder, if it is here without a download. It may lack the weights."""
        if isinstance(self.base, HubModel):
            return self.base.cached(weights=False)
        if self.base and Path(self.base).expanduser().is_dir():
            return Path(self.base).expanduser()
        return None

    def base_folder(self, need: str, say: Callable[[str], None], weights: bool = True) -> Path:
        """The base model's folder, fetched if need be. `need` is a sentence for the error, on why it is wanted."""
        problem = f"{self.base} is not a folder here." if self.base else "It is not known which model that is."
        if isinstance(self.base, HubModel):
            try:
                return self.base.fetch(say, weights=weights)
            except Failure as failure:
                problem = failure.findings[0].message
        elif folder := self.base_at_hand():
            return folder
        fix = "give the base model with --base, or run this where the job was started."
        raise Failure(Finding("path-missing", f"{need} {problem}", fix))

    def model_changes(self, base: Path) -> list[str]:
        """A sentence for each of the base's files that is not, in every byte, as it was in training."""
        return self._changes("model/", model_files(base))

    def tokenizer_changes(self, base: Path) -> list[str]:
        return self._changes("tokenizer/", tokenizer_files(base))

    def _changes(self, kind: str, paths: Iterable[Path]) -> list[str]:
        # A run that went on from an adapter has recorded that one's files too.
        recorded = {
            name: fields
            for name, fields in self.inputs.items()
            if name.startswith(kind) and not name.startswith("model/adapter_")
        }
        if not recorded:
            return []
        sampled: Inputs = {}
        for path in paths:
            if path.is_file():
                sampled[kind + path.name] = RunInput(str(path), Fingerprint.of_file(path, whole=False))
        changes = changed_since(recorded, sampled)
        if recorded.keys().isdisjoint(changes):
            changes = changed_since(recorded, _in_full(sampled))
        return first_lines([text for name, text in changes.items() if name in recorded])


def _in_full(sampled: Inputs) -> Inputs:
    from mnlaunch.data.cache import Cache  # which imports `datasets`

    with ThreadPoolExecutor(THREADS) as pool:
        hashes = list(pool.map(Cache.default().hashes.hash, [Path(found.label) for found in sampled.values()]))
    complete = {}
    for (name, found), whole in zip(sampled.items(), hashes, strict=True):
        complete[name] = RunInput(found.label, replace(found.fingerprint, whole=whole))
    return complete


def _job_beside(source: Path) -> Job | None:
    """The job of the output_dir that is the source, or that has it as a checkpoint."""
    output_dir = source.resolve().parent if source.resolve().name.startswith("checkpoint-") else source
    try:
        return load_job(output_dir / "mnlaunch/job.yaml")
    except Failure:
        return None


def _base_of(request: Request, job: Job | None) -> str | HubModel | None:
    if request.base:
        return HubModel(request.base) if is_hub_name(request.base) else request.base

    of_job = None
    if job:
        of_job = HubModel.of(job.train, job.env) or job.train.get("model_name_or_path")
    adapter_config = request.source / "adapter_config.json"
    if not adapter_config.exists():
        return None if job and job.script else of_job  # a script may have loaded any model

    settings = read_json(adapter_config)
    named = settings.get("base_model_name_or_path")
    if isinstance(of_job, HubModel) and of_job.name == named:  # the job knows the revision and the cache
        return of_job
    if request.job and isinstance(of_job, str) and Path(of_job, "config.json").expanduser().exists():
        is_jobs_own = not request.job.script or not named
        if is_jobs_own:  # it may have been moved, and the job told so
            return of_job
    if is_hub_name(named):
        return HubModel(str(named), settings.get("revision") or "main")
    return str(named) if named else None
