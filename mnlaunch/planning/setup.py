"""`TrainingSetup`: one way to run a job, with all that its estimates depend on."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mnlaunch.artifacts import row_rules
from mnlaunch.configs.deepspeed import decides_gathering, deepspeed_config, zero_sizes
from mnlaunch.families.catalog import experts_of, has_known_sizes, tested_family
from mnlaunch.families.packing import APART, packed_rows_in
from mnlaunch.families.quantization import bytes_per_weight
from mnlaunch.families.shape import Linear, Shape, shards
from mnlaunch.families.vision import VISION
from mnlaunch.findings import UsageError, ok
from mnlaunch.job.document import as_number, scalar
from mnlaunch.job.layout import ARITHMETIC_CODES, Layout, arithmetic_findings
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.procs import Procs, total
from mnlaunch.job.schema import Job
from mnlaunch.job.train import options, row_rules_of
from mnlaunch.methods import METHODS, MethodSpec
from mnlaunch.planning.lengths import Lengths
from mnlaunch.validation import images, long_sequences
from mnlaunch.validation.options import (
    VOCABULARY_LAYERS,
    adapts,
    lora_parameters,
    lora_targets,
    module_names,
    quantization,
)

FP32 = 4  # bytes
USUAL_LENGTH = 1024  # tokens: TRL's default in a script, and the guess for rows that have not been measured

# A model's tensors, as (elements, copies): the same tensor in each layer is listed once.
Tensors = list[tuple[int, int]]

# The optimizer's state for one parameter, by a part of the optimizer's name. Any other has Adam's two fp32 moments.
_MOMENT_BYTES = {"sgd": 0, "adafactor": 0, "adagrad": 4, "rmsprop": 4, "lion_32bit": 4, "lion_8bit": 1, "8bit": 2}
# DeepSpeed's defaults, in elements.
_DEEPSPEED_SIZES = {
    "reduce_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
}


@dataclass(frozen=True)
class ModelStates:
    """The bytes that one rank holds for the whole step."""

    weights: float
    gradients: float
    optimizer: float


class KeptGathered(NamedTuple):
    """The elements that ZeRO-3 does not release after their forward pass."""

    always: float
    until_backward: float


@dataclass(frozen=True)
class Lora:
    """A job's LoRA adapter.

    Attributes:
        rank: Its `lora_r`.
        targets: The modules that it adapts.
        dropout: Whether it drops some of its inputs.
        saved: The modules that are copied and trained in full.
        parameters: The experts' matrices that it adapts.
    """

    rank: int
    targets: tuple[str, ...]
    dropout: bool
    saved: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()

    def adapts(self, linear: Linear) -> bool:
        if linear.experts:
            return adapts(self.parameters, f"mlp.{linear.name}")
        return adapts(self.targets, linear.name)

    def rank_of(self, linear: Linear) -> int:
        """The rank of a projection's adapter. PEFT adds up those of the targets that one matrix of experts fuses."""
        fused_targets = self.parameters.count(linear.name.rpartition(".")[2])
        return self.rank * max(1, fused_targets)


@dataclass(frozen=True)
class TrainingSetup:
    """A job with one layout. The estimates of memory, traffic and speed read the job only through it.

    Attributes:
        job: The job, whose `parallel` and `batch` sections agree with `layout`.
        layout: The ranks and the batch.
        model: The full model's sizes.
        cuda: Whether it runs on GPUs.
        seen_lengths: Those of the job's data, where they are known.
        trainer_balances: Whether the Trainer regroups its micro-batches. None outside a rank, where the job tells.
        token_budget: Its `Room`'s `tokens`.
        keeps_gathered: As in its `Room`.
        reduces_once: As in its `Room`.
    """

    job: Job
    layout: Layout
    model: Shape
    cuda: bool
    seen_lengths: Lengths | None = None
    trainer_balances: bool | None = None
    token_budget: int = 0
    keeps_gathered: bool = False
    reduces_once: bool = False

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
        """The bytes of one quantized weight of the layers' frozen linears, where that is known."""
        if not self.quantized or not self.lora or self.model.experts > 1:
            return None
        return bytes_per_weight(quantization(self.job, self.model.config))

    @property
    def has_known_memory(self) -> bool:
        """Whether the estimate is good enough to spend memory by. ZeRO-3 shards only some quantized formats."""
        return has_known_sizes(self.model.config) and not (self.quantized and self.quantized_element is None)

    @property
    def element(self) -> int:
        """The bytes of a weight, a gradient or an activation."""
        return 4 if self.job.precision == "fp32" else 2

    @property
    def moment_bytes(self) -> int:
        """The bytes of the optimizer's state for one trained parameter."""
        optimizer = str(self.job.train.get("optim") or "")
        for part, size in _MOMENT_BYTES.items():
            if part in optimizer:
                return size
        return 2 * FP32

    @property
    def checkpointing(self) -> bool:
        """Whether activation checkpointing is on, as it is by default in TRL."""
        return as_bool(self.job.train.get(checkpointing_key(self.job))) is not False

    @cached_property
    def checkpoint_interval(self) -> int:
        """Every n-th layer is checkpointed, from the first."""
        if not self.checkpointing:
            return 1
        return long_sequences.checkpoint_interval(self.job) or 1

    @property
    def recomputed(self) -> float:
        """The share of the layers that are checkpointed."""
        if not self.checkpointing:
            return 0
        return math.ceil(self.model.blocks / self.checkpoint_interval) / self.model.blocks

    @cached_property
    def offloads_activations(self) -> bool:
        """Whether the checkpointed layers' inputs wait in host memory, and so off a GPU."""
        return self.cuda and self.checkpointing and long_sequences.offloads_activations(self.job)

    @property
    def mlp_tiles(self) -> int:
        return self.job.parallel.mlp_tiles

    @property
    def mlp_reruns(self) -> float:
        """The MLP's forward passes that tiling adds. Recomputing a layer stops before its last tile."""
        tiles = self.mlp_tiles
        return 1 - self.recomputed / tiles if tiles > 1 else 0

    @cached_property
    def lengths(self) -> Lengths:
        """The data's. Where those are not known, every sequence is taken to be as long as it may be."""
        if self.seen_lengths:
            return self.seen_lengths
        given = self.job.train.get("max_length", self.job.train.get("max_seq_length", USUAL_LENGTH))
        length = _count(given, self.model.max_length or 512)
        image_tokens = math.ceil(length / 2) if images.asks_for_images(self.job.train) else 0
        return Lengths(mean=length, longest=length, image_tokens=image_tokens, most_image_tokens=image_tokens)

    @property
    def has_images(self) -> bool:
        """Whether the rows are known to have images, and the model to take them."""
        config = self.model.config
        return self.lengths.most_image_tokens > 0 and config.model_type in VISION and "vision_config" in config.towers()

    @cached_property
    def trains_tower(self) -> bool:
        """Whether the vision tower, or an adapter on it, has gradients."""
        return self.has_images and images.trains_tower(self.job, self.model.config)

    @property
    def idle_towers(self) -> Tensors:
        """The tensors that no forward pass uses: on text, the other towers'."""
        return [] if self.has_images else list(self.model.towers)

    @property
    def length(self) -> int:
        """The tokens of the longest sequence."""
        return self.lengths.longest

    @property
    def has_known_length(self) -> bool:
        """Whether no sequence is longer than `length`."""
        return self.seen_lengths is not None or states_length(self.job)

    def with_length(self, length: int) -> "TrainingSetup":
        """The setup for data whose sequences all have this length, and the images that it has."""
        return replace(self, seen_lengths=replace(self.lengths, mean=length, longest=length, rows=0))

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
    def holds_logits(self) -> bool:
        """Whether the loss needs the full logits, as a script's may. TRL's own losses do only for SFT's smoothing."""
        smooths = self.job.method == "sft" and as_number(self.job.train.get("label_smoothing_factor"))
        return bool(self.job.script or smooths)

    @property
    def eager_attention(self) -> bool:
        return self.job.train.get("attn_implementation") == "eager" and self.layout.cp == 1

    @cached_property
    def balances(self) -> bool:
        """Whether the micro-batches are regrouped. Only its trainer can tell that of a script."""
        if self.trainer_balances is not None:
            return self.trainer_balances
        train = self.job.train
        config = self.model.config
        compiles_model = as_bool(train.get("torch_compile")) and self.layout.worker_size == 1 and not self.fsdp2
        needs_padded_batch = self.holds_logits or compiles_model or as_number(train.get("neftune_noise_alpha"))
        needs_padded_batch = needs_padded_batch or self.has_images
        is_stock_decoder = not config.is_encoder_decoder and not config.has_remote_code
        return self.job.batch.balance == "auto" and is_stock_decoder and not needs_padded_batch

    @cached_property
    def moves_rows(self) -> bool:
        """Whether a step's rows are dealt anew. Not where a row's loss depends on the others of its micro-batch."""
        return self.balances and not self.method.has_batch_loss(self._method_options) and not self.has_router_loss

    @property
    def has_router_loss(self) -> bool:
        coefficient = as_number(self.job.train.get("router_aux_loss_coef"))
        if coefficient is None:
            config = self.model.config
            coefficient = config.value("router_aux_loss_coef", 0 if config.is_recorded else 1)  # DeepSeek-V3 has none
        return self.model.experts > 1 and coefficient != 0

    @cached_property
    def joins_rows(self) -> bool:
        """Whether a micro-batch's rows lie end to end. The model and its attention kernel must keep them apart."""
        config = self.model.config
        attention = str(self.job.train.get("attn_implementation") or "sdpa")
        is_tested = tested_family(config.model_type, config.text_type) is not None
        has_our_kernel = attention.endswith("sdpa") and is_tested and self.job.kernels != "off"
        if self.layout.cp > 1:
            return True
        return self.balances and (has_our_kernel or "flash" in attention) and packed_rows_in(config) == APART

    @property
    def fills_memory(self) -> bool:
        """Whether the device's memory bounds a micro-batch, and not `batch.micro`."""
        return self.moves_rows and self.has_known_memory and self.job.batch.given_micro is None

    @property
    def _most_loader_tokens(self) -> int:
        return self.layout.micro_batch * self.length * self.method.sequences_per_row

    @property
    def most_step_tokens(self) -> int:
        """The tokens of a rank's step, if every row is as long as it may be."""
        return self.layout.accumulation * self._most_loader_tokens

    @property
    def tokens(self) -> int:
        """The most tokens of one micro-batch."""
        return max(self._most_loader_tokens, self.token_budget)

    @property
    def own_tokens(self) -> int:
        """Those of them that one rank computes: under context parallelism, its share."""
        return math.ceil(self.tokens / self.layout.cp)

    @cached_property
    def runs_reference(self) -> bool:
        """Whether each micro-batch has a second forward pass, through a reference model."""
        return self.method.runs_reference(self._method_options)

    @property
    def holds_reference(self) -> bool:
        """Whether the reference has weights of its own. Under LoRA, it is the policy without its adapter."""
        return self.runs_reference and not self.lora

    @property
    def saves_reference(self) -> bool:
        """Whether each checkpoint holds the reference too, as it must where that follows the policy."""
        return self.holds_reference and bool(as_bool(self.job.train.get("sync_ref_model")))

    @property
    def fused(self) -> bool:
        """Whether the norms and the gated activation are compiled, and so save less for the backward pass."""
        return self.job.kernels == "on" or (self.job.kernels == "auto" and self.cuda)

    @cached_property
    def shard(self) -> Shape:
        """The largest shard in a TP group."""
        largest, _share = shards(self.model, self.layout.tp)[0]
        return largest

    def mean_over_shards(self, measure: Callable[[Shape], float]) -> float:
        """The mean of a figure over the ranks of a TP group, whose shards may differ."""
        return sum(share * measure(shard) for shard, share in shards(self.model, self.layout.tp))

    @cached_property
    def lora(self) -> Lora | None:
        """The job's adapter, or None if it trains all weights."""
        train = self.job.train
        if not as_bool(train.get("use_peft")):
            return None
        targets = lora_targets(self.job, self.model.config)
        parameters = lora_parameters(self.job)
        experts = experts_of(self.model.config.model_type)
        if experts:
            parameters += experts.converted(targets)
        if not targets and not parameters:
            targets = ("q_proj", "v_proj")
        saved = module_names(train.get("lora_modules_to_save"))
        if train.get("special_tokens"):  # they are taken to be new
            saved = ("lm_head",) if self.model.tied else ("embed_tokens", "lm_head")
        has_dropout = scalar(str(train.get("lora_dropout", 0.05))) != 0
        lora = Lora(
            rank=_count(train.get("lora_r"), 16),
            targets=targets,
            dropout=has_dropout and not self.method.disables_dropout(self._method_options),
            saved=saved,
            parameters=parameters,
        )
        if any(lora.adapts(linear) for linear in self.model.linears):
            return lora
        return replace(lora, targets=("all-linear",), parameters=())  # names unknown here: assume the most

    def trained(self, shard: Shape) -> Tensors:
        """The tensors of `shard` that have gradients."""
        lora = self.lora
        if not lora:
            return shard.tensors if self.trains_tower else shard.text_tensors
        tensors = []
        for linear in shard.linears:
            if lora.adapts(linear):
                rank = lora.rank_of(linear)
                tensors.append(linear.tensor(rank * linear.inputs))
                tensors.append(linear.tensor(rank * linear.outputs))
        adapts_router = any(name.endswith(".weight") for name in lora.parameters)
        if adapts_router:
            tensors.append((lora.rank * shard.hidden, shard.mixtures))
            tensors.append((lora.rank * shard.experts, shard.mixtures))
        embeddings = [name for name in lora.saved if name in VOCABULARY_LAYERS]
        tensors.append((shard.vocab * shard.hidden, len(embeddings)))
        return tensors

    def held(self, shard: Shape) -> Tensors:
        """The tensors of `shard` that are in the job's precision, which ZeRO-3 shards. The adapter is among them."""
        tensors = _without(shard.tensors, self.quantized_tensors(shard))
        if self.lora:
            tensors += self.trained(shard)
        return tensors

    def quantized_tensors(self, shard: Shape) -> Tensors:
        """The tensors of `shard` that are counted as quantized."""
        if not self.quantized_element:
            return []
        return [(linear.inputs * linear.outputs, linear.copies) for linear in shard.linears]

    def zero(self, key: str) -> float:
        """A size in the job's DeepSpeed config, in elements, as the trainer fills it in."""
        return self._sizes.get(key, _DEEPSPEED_SIZES[key])

    @cached_property
    def _sizes(self) -> dict[str, float]:
        held = elements(self.held(self.shard))
        sizes: dict[str, float] = dict(zero_sizes(held, self.stage))
        given: dict[str, Any] = deepspeed_config(self.job, self.layout)["zero_optimization"]
        for key, size in given.items():
            if type(size) in (int, float) and 0 <= size < 1e30:
                sizes[key] = size
        return sizes

    @property
    def decides_gathering(self) -> bool:
        """Whether the job's own DeepSpeed settings say how much ZeRO-3 keeps gathered, or how it gathers."""
        given = deepspeed_config(self.job, self.layout)["zero_optimization"]
        return decides_gathering(given, elements(self.held(self.shard)))

    def persistent(self, tensors: Iterable[tuple[int, int]]) -> int:
        """The elements of those tensors that are so small that ZeRO-3 keeps them gathered."""
        threshold = self.zero("stage3_param_persistence_threshold")
        return sum(size * copies for size, copies in tensors if size <= threshold)

    def kept(self, shard: Shape) -> KeptGathered:
        """What stays gathered of `shard` under ZeRO-3."""
        tensors = _without(self.held(shard), self.idle_towers)
        always = self.persistent(tensors)
        # A weight is used again after twice the weights that follow it, and is kept if that is near enough.
        until_backward = min(elements(tensors) - always, self.zero("stage3_max_reuse_distance") / 2)
        return KeptGathered(always, until_backward)


def load_to_plan(path: Path, overrides: list[str]) -> Job:
    """Reads a job whose layout need not divide its cluster, as when the number of nodes has just changed."""
    try:
        return load_job(path, overrides, trains=False)
    except UsageError as invalid:
        errors = [finding for finding in invalid.findings if finding.severity == "error"]
        if any(error.code not in ARITHMETIC_CODES for error in errors):
            raise
    return load_job(path, overrides, trains=False, divides=False)


def starting_layout(job: Job, nodes: int, procs_per_node: Procs) -> Layout:
    """The job's own layout, or else a placeholder with its cluster and global batch, which is all the search keeps."""
    if ok(arithmetic_findings(job, nodes, procs_per_node)):
        return layout_of(job, nodes, procs_per_node)
    world = total(nodes, procs_per_node)
    global_batch = job.batch.global_ or job.batch.micro * world
    return Layout(nodes, procs_per_node, tp=world, accumulation=global_batch)


def elements(tensors: Tensors) -> int:
    """The elements of all copies of these tensors."""
    return sum(size * copies for size, copies in tensors)


def tensor_count(tensors: Tensors) -> int:
    """How many tensors these are, each copy counted."""
    return sum(copies for _, copies in tensors)


def _without(tensors: Tensors, others: Iterable[tuple[int, int]]) -> Tensors:
    return list((Counter(tensors) - Counter(others)).elements())


def states_length(job: Job) -> bool:
    """Whether the job's rows are cut: at its max_length, or at TRL's if an earlier release began the run."""
    return job.train.get("max_length") is not None or row_rules_of(job) == row_rules.FIRST


def checkpointing_key(job: Job) -> str:
    """The option under `train` that switches activation checkpointing."""
    return long_sequences.key_in_use(job, new="activation_checkpointing", old="gradient_checkpointing")


def _count(value: Any, default: int) -> int:
    """An option's value as a positive whole number, or else `default`."""
    number = as_number(str(value))
    if number and 1 <= number < 1 << 31:
        return int(number)
    return default
