"""The job file's keys, types and defaults."""

from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from mnlaunch.findings import Finding, Severity
from mnlaunch.job.document import Document, KeyPath
from mnlaunch.job.procs import total
from mnlaunch.job.script import file_of
from mnlaunch.methods import DEFAULT_METHOD, METHODS

LOWEST_STAGE = {"none": 0, "optimizer": 1, "all": 3}  # the ZeRO stage that each offload needs

_SYNONYMS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "gpu": "cuda", "fsdp": "fsdp2"}


def _word(value: Any) -> Any:
    """One of a key's choices, in any letter case or by a synonym."""
    if isinstance(value, str):
        value = value.strip().lower()
        return _SYNONYMS.get(value, value)
    return value


def _not_bool(value: Any) -> Any:
    """Refuses `true`, which pydantic would take for 1."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _auto(value: str) -> Any:
    return "auto" if _word(value) == "auto" else value


def _offload(value: Any) -> Any:
    return "none" if str(value).lower() in ("false", "no", "off") else _word(value)


# The name of a built-in method. A type checker cannot follow a Literal that is made at run time.
if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[tuple(METHODS)]


def switch(value: Any) -> Any:
    """Reads a key whose choices include `on` and `off`, which YAML tools write as true and false."""
    word = _word(str(value))
    if word in ("true", "yes"):
        return "on"
    if word in ("false", "no"):
        return "off"
    return _word(value)


Word = BeforeValidator(_word)
Number = BeforeValidator(_not_bool)
Count = Annotated[int, Field(ge=1, le=1 << 24), Number]
_RanksOnNode = Annotated[int, Field(ge=1, le=256), Number]
_RanksByNode = Annotated[tuple[_RanksOnNode, ...], Field(min_length=1, max_length=65536)]


class Section(BaseModel):
    """A part of the job with a fixed set of keys. It cannot be changed once it is read."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True, allow_inf_nan=False)


def folded(key: str) -> str:
    """A key as the schema spells it: `Zero-Stage` is `zero_stage`."""
    return key.strip().lower().replace("-", "_")


@cache
def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    """The keys of a section as the file spells them, each with its type."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def section_of(model: type[BaseModel], key: str) -> type[BaseModel] | None:
    """The schema of a key that is itself a section. None for any other key."""
    annotation = keys_of(model).get(key)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return None


class Cluster(Section):
    """The `cluster` section: the nodes, and how they reach each other. What is None is found at launch."""

    nodes: Annotated[int, Field(ge=1, le=65536), Number] | None = None
    procs_per_node: _RanksOnNode | _RanksByNode | None = None
    master_addr: str | None = None
    master_port: Annotated[int, Field(ge=1, le=65535), Number] | None = None
    interface: Annotated[str, BeforeValidator(_auto)] = "auto"
    device: Annotated[Literal["auto", "cuda", "cpu"], Word] = "auto"
    hosts: list[str] | str = []

    @property
    def world_size(self) -> int | None:
        """The ranks on all nodes together, or None if the job leaves that to the cluster."""
        if self.nodes and self.procs_per_node:
            return total(self.nodes, self.procs_per_node)
        return None

    @property
    def has_unequal_nodes(self) -> bool:
        """Whether the job gives its nodes different numbers of ranks."""
        return isinstance(self.procs_per_node, tuple)


class Parallel(Section):
    """The `parallel` section: how the model and its optimizer state are split over the ranks."""

    engine: Annotated[Literal["deepspeed", "fsdp2"], Word] = "deepspeed"
    tp: Count = 1
    cp: Count = 1
    zero_stage: Annotated[int, Field(ge=0, le=3), Number] = 3
    sequence_parallel: bool = False
    mlp_tiles: Annotated[int, Field(ge=1, le=256), Number] = 1
    offload: Annotated[Literal["none", "optimizer", "all"], BeforeValidator(_offload)] = "none"
    shard_nodes: Count | None = None


class Batch(Section):
    """The `batch` section: the rows of an optimizer step, and how they are dealt to micro-batches."""

    global_: Count | None = Field(default=None, alias="global")
    given_micro: Count | None = Field(default=None, alias="micro")
    balance: Annotated[Literal["auto", "off"], BeforeValidator(switch)] = "auto"

    @property
    def micro(self) -> int:
        """The rows of a micro-batch as the loader makes it, before any balancing."""
        return self.given_micro or 1


class Supervise(Section):
    """The `supervise` section: when a run counts as stalled, and how it recovers."""

    stall_timeout: Annotated[float, Field(gt=0), Number] = 600
    max_restarts: Annotated[int, Field(ge=0), Number] = 0
    spare_nodes: Annotated[int, Field(ge=0, le=1024), Number] = 0
    min_nodes: Annotated[int, Field(ge=1), Number] | None = None

    @property
    def survives_a_node(self) -> bool:
        """Whether the run goes on when it loses a node, on a spare or on fewer nodes."""
        return bool(self.spare_nodes or self.min_nodes)


class Kubernetes(Section):
    """The `kubernetes` section, which docs/kubernetes.md describes."""

    kind: Annotated[Literal["job", "jobset", "trainjob"], Word] = "job"
    image: str | None = None
    context: str | None = None
    namespace: str | None = None
    queue: str | None = None
    runtime: str | None = None
    volumes: dict[str, Any] = {}
    workdir: str | None = None
    secrets: dict[str, Any] | list[str] | str = {}
    cpu: str | None = None
    memory: str | None = None
    shm: str | None = None
    gpu_resource: str = "nvidia.com/gpu"
    rdma: dict[str, Any] | str = {}
    node_selector: dict[str, str] = {}
    service_account: str | None = None
    pull_secret: str | None = None
    retries: Annotated[int, Field(ge=0, le=1000), Number] = 3
    grace_seconds: Annotated[int, Field(ge=1, le=10**6), Number] | None = None
    wait_seconds: Annotated[int, Field(ge=1, le=10**6), Number] = 1800
    patch: dict[str, Any] = {}


class Job(Section):
    """A job file, as docs/job-file.md describes it.

    Make one with `job.load.load_job`, which also checks the open sections, such as `train`, and the keys against each
    other. It then remembers where each key was set, so that a finding can point there.
    """

    name: str = "job"
    method: Annotated[Method, Word] = DEFAULT_METHOD.name
    cluster: Cluster = Cluster()
    parallel: Parallel = Parallel()
    precision: Annotated[Literal["bf16", "fp16", "fp32"], Word] = "bf16"
    kernels: Annotated[Literal["auto", "on", "off"], BeforeValidator(switch)] = "auto"
    batch: Batch = Batch()
    train: dict[str, Any] = {}
    script: str | None = None
    script_args: list[str] = []
    trainer_flags: bool = True
    supervise: Supervise = Supervise()
    deepspeed: dict[str, Any] = {}
    env: dict[str, str] = {}
    slurm: dict[str, Any] = {}
    kubernetes: Kubernetes = Kubernetes()

    _source: Document = PrivateAttr(default_factory=lambda: Document(""))
    _overridden: set[KeyPath] = PrivateAttr(default_factory=set)

    @property
    def file(self) -> str:
        """The path that the job was read from; empty for a job made of flags alone."""
        return self._source.file

    @property
    def output_dir(self) -> str:
        """The folder of the run's checkpoints, logs and final model."""
        return str(self.train.get("output_dir") or f"runs/{self.name}")

    @property
    def script_file(self) -> str | None:
        """The file that `script` stands for. For a module that this machine lacks, no file has that path."""
        return self.script and file_of(self.script, self.env.get("PYTHONPATH", ""))

    @property
    def for_kubernetes(self) -> bool:
        """Whether the job has a `kubernetes` section."""
        return self.kubernetes != Kubernetes()

    @property
    def nodes_with_spares(self) -> int | None:
        """The nodes to allocate, or None if the job does not say."""
        if self.cluster.nodes is None:
            return None
        return self.cluster.nodes + self.supervise.spare_nodes

    @property
    def nodes_text(self) -> str:
        """What the job says about its number of nodes, for a message."""
        text = f"cluster.nodes is {self.cluster.nodes}"
        if self.supervise.spare_nodes:
            text += f", with {self.supervise.spare_nodes} more in supervise.spare_nodes"
        return text

    def without_schedulers(self) -> "Job":
        """The job as its nodes need it, once they have been started."""
        return self.model_copy(update={"slurm": {}, "kubernetes": Kubernetes()})

    def with_cluster(self, **values: object) -> "Job":
        """A copy with these keys of `cluster` replaced. They are not validated."""
        return self.model_copy(update={"cluster": self.cluster.model_copy(update=values)})

    def finding(self, code: str, key: str | KeyPath, message: str, fix: str, severity: Severity = "error") -> Finding:
        """A finding that points at the place where `key`, a dotted name or a path, was set."""
        path = tuple(key.split(".")) if isinstance(key, str) else key
        if self._is_from_command_line(path):
            return Finding(code, message, fix, severity, file="command line")
        return Finding(code, message, fix, severity, file=self.file or None, line=self._source.line(path))

    def _is_from_command_line(self, path: KeyPath) -> bool:
        """Whether `--set` gave this key or a section around it, or made this section for a key inside it."""
        is_in_file = path in self._source.lines
        for overridden in self._overridden:
            if path[: len(overridden)] == overridden:
                return True
            if not is_in_file and overridden[: len(path)] == path:
                return True
        return False
