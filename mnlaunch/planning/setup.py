"""One way to run a job, with all that its estimates depend on, and the one that a plan starts from."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mnlaunch.configs.deepspeed import deepspeed_config, zero_sizes
from mnlaunch.families.catalog import experts_of
from mnlaunch.families.quantization import bytes_per_weight
from mnlaunch.families.shape import Linear, Shape, shards
from mnlaunch.findings import UsageError, ok
from mnlaunch.job.document import as_number, scalar
from mnlaunch.job.layout import ARITHMETIC_CODES, Layout, arithmetic_findings
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.job.schema import Job
from mnlaunch.job.train import as_bool, options
from mnlaunch.methods import METHODS, MethodSpec
from mnlaunch.validation import long_sequences
from mnlaunch.validation.options import (
    VOCABULARY_LAYERS,
    adapts,
    lora_parameters,
    lora_targets,
    module_names,
    quantization,
)

_MOMENT_BYTES = {"sgd": 0, "adafactor": 0, "adagrad": 4, "rmsprop": 4, "lion_32bit": 4, "lion_8bit": 1, "8bit": 2}
_DEEPSPEED_SIZES = {
    "reduce_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
}


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...]
    dropout: bool
    saved: tuple[str, ...] = ()  # modules that are copied and trained whole
    parameters: tuple[str, ...] = ()  # the experts' matrices that it adapts

    def adapts(self, linear: Linear) -> bool:
        if linear.experts:
            return adapts(self.parameters, f"mlp.{linear.name}")
        return adapts(self.targets, linear.name)

    def rank_of(self, linear: Linear) -> int:
        """PEFT adds up the ranks of the target modules that one matrix of experts fuses."""
        return self.rank * max(1, self.parameters.count(linear.name.rpartition(".")[2]))


@dataclass(frozen=True)
class TrainingSetup:
    job: Job
    layout: Layout
    model: Shape
    cuda: bool

    @property
    def stage(self) -> int:
        return self.job.parallel.zero_stage

    @property
    def fsdp2(self) -> bool:
        return self.job.parallel.engine == "fsdp2"

    @property
    def offload(self) -> str:
        return self.job.parallel.offload

    @property
    def sequence_parallel(self) -> bool:
        return self.job.parallel.sequence_parallel

    @property
    def quantized(self) -> bool:
        return bool(quantization(self.job, self.model.config))

    @cached_property
    def quantized_element(self) -> float | None:
        """The bytes of a weight of the layers' frozen linears, where that is known."""
        known = self.quantized and self.lora and self.model.experts <= 1
        return bytes_per_weight(quantization(self.job, self.model.config)) if known else None

    @property
    def element(self) -> int:
        """The bytes of a weight, a gradient or an activation."""
        return 4 if self.job.precision == "fp32" else 2

    @property
    def moment_bytes(self) -> int:
        name = str(self.job.train.get("optim") or "")
        return next((size for part, size in _MOMENT_BYTES.items() if part in name), 8)

    @property
    def checkpointing(self) -> bool:
        """TRL's default is on."""
        return as_bool(self.job.train.get(checkpointing_key(self.job))) is not False

    @cached_property
    def checkpoint_interval(self) -> int:
        """Every n-th layer is checkpointed, from the first."""
        return (self.checkpointing and long_sequences.checkpoint_interval(self.job)) or 1

    @property
    def recomputed(self) -> float:
        """The share of the layers that are checkpointed."""
        blocks = self.model.blocks
        return -(-blocks // self.checkpoint_interval) / blocks if self.checkpointing else 0

    @property
    def mlp_tiles(self) -> int:
        return self.job.parallel.mlp_tiles

    @property
    def mlp_reruns(self) -> float:
        """The MLP's forward passes that tiling adds. Recomputing a layer stops before its last tile."""
        tiles = self.mlp_tiles
        return 1 - self.recomputed / tiles if tiles > 1 else 0

    @cached_property
    def length(self) -> int:
        """Every sequence is taken to be as long as it may be."""
        given = self.job.train.get("max_length", self.job.train.get("max_seq_length", 1024))
        return _count(given, self.model.max_length or 512)

    @property
    def method(self) -> MethodSpec:
        return METHODS[self.job.method]

    @cached_property
    def _method_options(self) -> dict[str, Any]:
        """`train` with real switches, as a method's spec reads it. A job with a script keeps them as typed."""
        kinds = options(self.job.method)
        train = dict(self.job.train)
        for name, value in self.job.train.items():
            if kinds.get(name) == "bool":
                train[name] = as_bool(value)
        return train

    @property
    def tokens(self) -> int:
        """The tokens of one micro-batch."""
        return self.layout.micro_batch * self.length * self.method.sequences_per_row

    @cached_property
    def runs_reference(self) -> bool:
        """Whether each micro-batch has a second forward pass, through a reference model."""
        return self.method.runs_reference(self._method_options)

    @property
    def holds_reference(self) -> bool:
        """Under LoRA, the reference is the policy without its adapter."""
        return self.runs_reference and not self.lora

    @property
    def saves_reference(self) -> bool:
        """One that follows the policy is a part of each checkpoint."""
        return self.holds_reference and bool(as_bool(self.job.train.get("sync_ref_model")))

    @property
    def fused(self) -> bool:
        """Whether the norms and the gated activation are compiled, and so save less for the backward pass."""
        return self.job.kernels == "on" or (self.job.kernels == "auto" and self.cuda)

    @cached_property
    def shard(self) -> Shape:
        """The largest shard in a TP group."""
        return shards(self.model, self.layout.tp)[0][0]

    @cached_property
    def lora(self) -> Lora | None:
        train = self.job.train
        if not as_bool(train.get("use_peft")):
            return None
        targets, experts = lora_targets(self.job, self.model.config), experts_of(self.model.config.model_type)
        parameters = lora_parameters(self.job) + (experts.converted(targets) if experts else ())
        lora = Lora(
            _count(train.get("lora_r"), 16),
            targets or (() if parameters else ("q_proj", "v_proj")),
            scalar(str(train.get("lora_dropout", 0.05))) != 0
            and not self.method.disables_dropout(self._method_options),
            module_names(train.get("lora_modules_to_save")),
            parameters,
        )
        if any(lora.adapts(linear) for linear in self.model.linears):
            return lora
        return Lora(lora.rank, ("all-linear",), lora.dropout, lora.saved)  # names unknown here: assume the most

    def trained(self, shard: Shape) -> list[tuple[int, int]]:
        """The tensors of `shard` that have gradients, as (elements, copies)."""
        if not self.lora:
            return shard.text_tensors
        adapted = [linear for linear in shard.linears if self.lora.adapts(linear)]
        tensors = [one.tensor(self.lora.rank_of(one) * width) for one in adapted for width in (one.inputs, one.outputs)]
        if any(name.endswith(".weight") for name in self.lora.parameters):  # the router
            tensors += [(self.lora.rank * width, shard.layers) for width in (shard.hidden, shard.experts)]
        tables = sum(name in VOCABULARY_LAYERS for name in self.lora.saved)
        return [*tensors, (shard.vocab * shard.hidden, tables)]

    def held(self, shard: Shape) -> list[tuple[int, int]]:
        """The tensors in the job's precision, which ZeRO-3 shards."""
        plain = Counter(shard.tensors) - Counter(self.quantized_tensors(shard))
        return [*plain.elements(), *(self.trained(shard) if self.lora else [])]

    def quantized_tensors(self, shard: Shape) -> list[tuple[int, int]]:
        return [(one.inputs * one.outputs, one.copies) for one in shard.linears if self.quantized_element]

    def zero(self, key: str) -> float:
        """A size in the job's DeepSpeed config, in elements, as the trainer fills it in."""
        return self._sizes.get(key, _DEEPSPEED_SIZES[key])

    @cached_property
    def _sizes(self) -> dict[str, float]:
        given: dict[str, Any] = deepspeed_config(self.job, self.layout)["zero_optimization"]
        derived = zero_sizes(elements(self.held(self.shard)), self.stage, self.layout.tp, self.offload == "all")
        return derived | {key: size for key, size in given.items() if type(size) in (int, float) and 0 <= size < 1e30}

    def kept(self, shard: Shape) -> tuple[float, float]:
        """Under ZeRO-3, the elements that stay gathered: for the whole step, and from forward to backward."""
        tensors = list((Counter(self.held(shard)) - Counter(shard.towers)).elements())  # text uses no tower
        threshold = self.zero("stage3_param_persistence_threshold")
        always = elements([(size, copies) for size, copies in tensors if size <= threshold])
        # A weight is used again after twice the weights that follow it, and is kept if that is near enough.
        return always, min(elements(tensors) - always, self.zero("stage3_max_reuse_distance") / 2)


def load_to_plan(path: Path, overrides: list[str]) -> Job:
    """Its layout may not divide the cluster, as when the number of nodes has just changed."""
    try:
        return load_job(path, overrides, trains=False)
    except UsageError as invalid:
        if {one.code for one in invalid.findings if one.severity == "error"} - set(ARITHMETIC_CODES):
            raise
    # The arithmetic is checked only where both sizes are known, so each is read without the other.
    nodes = load_job(path, [*overrides, "cluster.procs_per_node=null"], trains=False).cluster.nodes
    job = load_job(path, [*overrides, "cluster.nodes=null"], trains=False)
    return job.with_cluster(nodes=nodes)


def starting_layout(job: Job, nodes: int, procs_per_node: int) -> Layout:
    """The job's own, or else a stand-in with its cluster and its global batch, which is all that the search keeps."""
    if ok(arithmetic_findings(job, nodes, procs_per_node)):
        return layout_of(job, nodes, procs_per_node)
    world = nodes * procs_per_node
    return Layout(nodes, procs_per_node, tp=world, accumulation=job.batch.global_ or job.batch.micro * world)


def elements(tensors: list[tuple[int, int]]) -> int:
    return sum(size * copies for size, copies in tensors)


def checkpointing_key(job: Job) -> str:
    """The old name counts only where the new one is not set."""
    old = job.train.get("activation_checkpointing") is None and job.train.get("gradient_checkpointing") is not None
    return "gradient_checkpointing" if old else "activation_checkpointing"


def _count(value: Any, default: int) -> int:
    number = as_number(str(value))
    return int(number) if number and 1 <= number < 1 << 31 else default
