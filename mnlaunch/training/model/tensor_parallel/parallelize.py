"""Splits a model in place: each parameter is replaced by this rank's shard, and modules gain their collectives.

Names and classes stay as they are, so PEFT, DeepSpeed and `save_pretrained` see the model that they know.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers import PreTrainedModel

from mnlaunch.compat.torch.autograd import keep_gradient_hooks
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.quantized.linear import is_quantized, quantize_shards, quantized_product
from mnlaunch.training.model.tensor_parallel import collectives, experts, heads, hooks, marks
from mnlaunch.training.model.tensor_parallel.overlap import Overlap
from mnlaunch.training.model.tensor_parallel.plan import (
    BlockPlan,
    ExpertsPlan,
    base_layers,
    features,
    input_dim,
    output_dim,
    plan_split,
    unwrapped,
)
from mnlaunch.training.model.tensor_parallel.rng import RNGTracker
from mnlaunch.training.model.tensor_parallel.splits import Split, mark_shard, split_of

Forward = Callable[..., Any]

# The keywords under which a TP block may get its inputs. The second is a cross-attention's.
_INPUTS = ("hidden_states", "key_value_states")


def parallelize(model: nn.Module, mesh: Mesh, sequence_parallel: bool, splits_head: bool = True) -> None:
    """Splits a model over the TP axis of `mesh`. Call it after PEFT has added adapters, and before an engine shards it.

    Args:
        sequence_parallel: Whether to split the activations between TP blocks too, by token.
        splits_head: Whether to split the embeddings and the head. Otherwise every rank has all of both.

    Raises:
        Failure: If the model cannot be split. It is then unchanged.
    """
    family, plans = plan_split(model, mesh.layout, sequence_parallel)
    base = unwrapped(model)
    parallelizer = _Parallelizer(mesh, sequence_parallel)
    if splits_head:
        parallelizer.split_vocabulary(base)
    for plan in plans:
        if isinstance(plan, ExpertsPlan):
            parallelizer.split_experts(plan)
        elif plan.block.gathered:
            parallelizer.split_gathered_block(plan)
        else:
            parallelizer.split_block(plan)
    if sequence_parallel:
        assert family.sequence_parallel_layers  # or `plan_split` would have refused
        parallelizer.split_sequence(getattr(base.get_decoder(), family.sequence_parallel_layers))
    hooks.pin_forwards(model, parallelizer.pinned)
    quantize_shards(model, mesh)
    parallelizer.sum_partial_gradients()
    keep_from_autotp(model)


def keep_from_autotp(model: nn.Module) -> None:
    """DeepSpeed then builds the groups for its config's autotp_size, and splits nothing itself."""
    vars(model)["ds_autotp_parsed"] = True


class _Parallelizer:
    """Splits the parts of one model, and then serves their hooks while the model runs.

    Attributes:
        sequence: Under sequence parallelism, how the running micro-batch's activations are split.
        partial_gradients: The parameters that meet sharded activations. Those among them that are replicated get only
            a part of their gradient on each rank.
        pinned: The modules for whose shards no other `forward` would be right.
    """

    def __init__(self, mesh: Mesh, sequence_parallel: bool) -> None:
        self.mesh = mesh
        self.group = mesh.tp.group
        self.rank = mesh.tp.rank
        self.sequence_parallel = sequence_parallel
        self.rng = RNGTracker(mesh)
        self.sequence: Split | None = None
        self.partial_gradients: set[nn.Parameter] = set()
        self.pinned: list[nn.Module] = []

    def split_vocabulary(self, model: PreTrainedModel) -> None:
        """Splits the embeddings and the output head by token id."""
        weights = {id(layer.weight) for layer in base_layers(model.get_input_embeddings())}
        for module in model.modules():  # an encoder and a decoder have a module each, with one weight
            if isinstance(module, nn.Embedding) and id(module.weight) in weights:
                self._split_embedding(module)
        head = model.get_output_embeddings()
        if head is not None:
            self._split_gathered_column(head, base_layers(head)[0].out_features)

    def split_block(self, plan: BlockPlan) -> None:
        """Splits an attention or an MLP, with one collective at its input and one at its output."""
        block, module = plan.block, plan.module
        self._split_layers(plan)

        projections = plan.children((*block.compressors, *block.columns))
        overlap = Overlap(list(projections.values()), self.group)
        hooks.before_call(module, partial(self._enter_block, module, overlap))
        hooks.after(plan.row, self._leave_block)
        hooks.on_exit(module, overlap.end)
        hooks.on_exit(module, self.rng.use_shared)
        _require_call(module, block.row)

        self._mark_sharded(module, but=plan.row)
        own_heads = None
        if block.by_head:
            heads.resize(plan, self.rank)
            own_heads = plan.counts[self.rank]
        marks.mark_block(module, self, own_heads)

    def split_gathered_block(self, plan: BlockPlan) -> None:
        """Splits the projections of a module that needs full activations between them."""
        for column in plan.children(plan.block.columns).values():
            self._split_gathered_column(column, features(column).outputs)
        row = plan.row
        self._shard_row(row, plan.counts)
        self._mark_sharded(row)
        hooks.before(row, partial(collectives.scatter, split=Split(-1, plan.counts), group=self.group))
        hooks.on_entry(row, self.rng.use_local)
        hooks.after(row, self._leave_block)
        hooks.on_exit(row, self.rng.use_shared)

    def split_experts(self, plan: ExpertsPlan) -> None:
        """Gives this rank its experts of one mixture, its share of the routing, and its slice of a shared expert."""
        mixture = plan.module
        for parameter, split in experts.expert_splits(mixture.experts, plan.counts):
            self._shard(parameter, split)
        first = sum(plan.counts[: self.rank])
        self.pinned += experts.run_own(mixture.experts, first, plan.counts[self.rank])
        # A kernel for the entire mixture, or for the router, would read the weights as if they were not split.
        for router in plan.routers:
            self._pin(router, partial(experts.route_own_share, self.mesh, _class_forward(router)))
        self._pin(mixture, _class_forward(mixture))
        if plan.shared:
            self._split_shared_expert(plan.shared)
        jitters = bool(getattr(mixture, "jitter_noise", 0))
        hooks.before(mixture, partial(self._enter_experts, jitters))
        hooks.after(mixture, lambda outputs: collectives.leave(outputs, self.group, self.sequence))
        self._mark_sharded(mixture)

    def split_sequence(self, layers: nn.ModuleList) -> None:
        """Adds sequence parallelism: the first layer takes this rank's tokens, and the last gathers all of them."""
        hooks.before(layers[0], self._take_own_tokens)
        hooks.after(layers[-1], self._gather_tokens)
        for layer in layers:
            # Checkpointing recomputes a layer without its hooks, so the RNG is switched at each dropout.
            for child in layer.children():
                if isinstance(child, nn.Dropout):
                    hooks.on_entry(child, self.rng.use_local)
                    hooks.on_exit(child, self.rng.use_shared)
            self._mark_sharded(layer)
            if layer is not layers[-1]:
                marks.mark_sharded_outputs(layer, [*marks.sharded_outputs(layer), layer])

    def sum_partial_gradients(self) -> None:
        """Has the ranks sum the gradient of each replicated parameter of which each computes only a part."""
        keep_gradient_hooks()
        for parameter in self.partial_gradients:
            if parameter.requires_grad and split_of(parameter) is None:
                parameter.register_hook(partial(collectives.all_reduce, group=self.group))

    # Splitting one layer.

    def _split_embedding(self, table: nn.Embedding) -> None:
        """Each rank looks up the ids that it holds, and gives zeros for the others. The results are summed."""
        split = Split(0, shares(table.num_embeddings, self.mesh.tp.size))
        self._shard(table.weight, split)
        start = split.start(self.rank)
        end = start + split.sizes[self.rank]
        if table.padding_idx is not None:
            table.padding_idx = table.padding_idx - start if start <= table.padding_idx < end else None
        masks: list[Tensor] = []  # from the hook before a call to the one after it

        def own_ids(ids: Tensor) -> Tensor:
            # An id outside the vocabulary is no rank's: it is looked up as it is, and fails as in one process.
            elsewhere = ((ids < start) | (ids >= end)) & (ids >= 0) & (ids < table.num_embeddings)
            masks.append(elsewhere.unsqueeze(-1))
            return (ids - start).masked_fill(elsewhere, 0)

        def summed(rows: Tensor) -> Tensor:
            return collectives.leave(torch.where(masks.pop(), 0, rows), self.group)

        hooks.before(table, own_ids)
        hooks.after(table, summed)

    def _split_layers(self, plan: BlockPlan) -> None:
        """Shards the weights of a TP block. Its inputs must then be full, and its outputs are partial sums."""
        block = plan.block
        for name, column in plan.children(block.columns).items():
            self._split_column(plan, name, column)
        for table in plan.children(block.head_tables).values():
            self._shard(table.weight, Split(1, plan.counts))
        for name in block.head_vectors:
            vector = getattr(plan.module, name)
            self._shard(vector, Split(0, plan.sizes(len(vector))))
        for name, convolution in plan.children(block.convolutions).items():
            self._shard(convolution.weight, plan.split(name))
        self._shard_row(plan.row, plan.sizes(features(plan.row).inputs))

        # LoRA's dropout is on a projection's input, which for all but the row is the same on every rank.
        for projection in plan.children((*block.compressors, *block.columns)).values():
            for dropout in getattr(projection, "lora_dropout", {}).values():
                hooks.on_entry(dropout, self.rng.use_shared)
                hooks.on_exit(dropout, self.rng.use_local)

    def _split_shared_expert(self, plan: BlockPlan) -> None:
        """It is a TP block without collectives of its own, since those of its mixture enclose it."""
        self._split_layers(plan)
        hooks.on_entry(plan.module, self.rng.use_local)
        hooks.on_exit(plan.module, self.rng.use_shared)
        marks.mark_block(plan.module, self, heads=None)

    def _split_column(self, plan: BlockPlan, name: str, column: nn.Module) -> None:
        """Splits one column of a TP block, and any norm over its outputs."""
        norm = plan.norm_of(name)
        if own_outputs := plan.shared_outputs(name, self.rank):
            hooks.after(norm or column, partial(heads.select, slices=own_outputs))
        else:
            split = plan.split(name)
            self._shard_column(column, split)
            if norm:
                self._shard(norm.weight, split)
                self._pin(norm, partial(heads.norm_across_heads, norm, sum(split.sizes), self.group))

    def _split_gathered_column(self, column: nn.Module, outputs: int) -> None:
        """Splits a projection with this many `outputs`, and gathers them after each call."""
        sizes = shares(outputs, self.mesh.tp.size)
        self._shard_column(column, Split(0, sizes))
        self._mark_sharded(column)

        def unless_scoring(collective: Forward, tensor: Tensor) -> Tensor:
            if marks.scores_own_shard(column):
                return tensor
            return collective(tensor, group=self.group)

        hooks.before(column, partial(unless_scoring, collectives.enter))
        hooks.after(column, partial(unless_scoring, partial(collectives.gather, split=Split(-1, sizes))))

    def _shard_column(self, column: nn.Module, split: Split) -> None:
        """Shards a projection by its outputs, with LoRA's B and DoRA's magnitudes."""
        layers = base_layers(column)
        if isinstance(column, LoraLinear):
            layers += [*column.lora_B.values(), *column.lora_magnitude_vector.values()]
        for layer in layers:
            self._shard(layer.weight, replace(split, dim=output_dim(layer)))
            self._shard(getattr(layer, "bias", None), split)
            if hasattr(layer, "nf"):  # Conv1D shapes its output by it
                layer.nf = split.sizes[self.rank] * split.sections

    def _shard_row(self, row: nn.Module, sizes: tuple[int, ...]) -> None:
        """Shards a projection by its inputs, with LoRA's A. Its outputs become partial sums."""
        reading_inputs = base_layers(row)
        writing_outputs = base_layers(row)
        if isinstance(row, LoraLinear):
            reading_inputs += row.lora_A.values()
            writing_outputs += row.lora_B.values()
            for dora in row.lora_magnitude_vector.values():
                dora.get_weight_norm = partial(self._full_norm, dora.get_weight_norm)
        for layer in reading_inputs:
            self._shard(layer.weight, Split(input_dim(layer), sizes))
        for layer in writing_outputs:
            if layer.bias is not None:
                self._pin(layer, partial(_bias_once, layer, self.rank == 0))

    def _shard(self, parameter: Tensor | None, split: Split) -> None:
        if parameter is not None and split_of(parameter) is None:  # tied weights come twice
            parameter.data = split.take(parameter.data, self.rank)
            mark_shard(parameter, split, self.mesh)

    def _pin(self, module: nn.Module, forward: Forward) -> None:
        module.forward = forward
        self.pinned.append(module)

    def _mark_sharded(self, module: nn.Module, but: nn.Module | None = None) -> None:
        """Notes that the activations inside `module` differ between ranks, except for the outputs of `but`."""
        self.partial_gradients.update(module.parameters())
        marks.mark_sharded_outputs(module, [inner for inner in module.modules() if inner not in (module, but)])

    # Hooks, which run in every forward pass.

    def _enter_block(
        self, module: nn.Module, overlap: Overlap, args: tuple, kwargs: hooks.Keywords
    ) -> tuple[tuple, hooks.Keywords]:
        enter = partial(collectives.enter, group=self.group, sequence=self.sequence)
        outside = _hidden_states(args, kwargs)
        if args:
            args = (enter(args[0]), *args[1:])
        kwargs = kwargs | {name: enter(kwargs[name]) for name in _INPUTS if kwargs.get(name) is not None}
        if outside is not None:
            overlap.begin(module, outside, _hidden_states(args, kwargs), self.sequence)
        self.rng.use_local()
        return args, kwargs

    def _leave_block(self, outputs: Tensor) -> Tensor:
        if not self.sequence_parallel:  # the activations between blocks are then replicated
            self.rng.use_shared()
        return collectives.leave(outputs, self.group, self.sequence)

    def _enter_experts(self, jitters: bool, hidden: Tensor) -> Tensor:
        full = collectives.enter(hidden, self.group, self.sequence)
        return full.clone() if jitters else full  # Mixtral's jitter is in place, from the shared RNG

    def _take_own_tokens(self, hidden: Tensor) -> Tensor:
        rows, length, _ = hidden.shape
        self.sequence = collectives.TokenSplit(1, shares(rows * length, self.mesh.tp.size), rows=rows)
        return collectives.scatter(hidden, self.sequence, self.group)

    def _gather_tokens(self, shard: Tensor) -> Tensor:
        assert self.sequence
        return collectives.gather(shard, self.sequence, self.group)

    def _full_norm(self, shard_norm: Forward, *args: Any, **kwargs: Any) -> Tensor:
        """DoRA's norm of a row-parallel weight over all of its inputs, from the norm over this rank's."""
        norm = shard_norm(*args, **kwargs).detach()
        return collectives.all_reduce(norm.float().square(), self.group).sqrt().to(norm.dtype)


def _hidden_states(args: tuple, kwargs: hooks.Keywords) -> Any:
    """The main input in a call of a TP block, or None if it has another keyword."""
    return args[0] if args else kwargs.get("hidden_states")


def _class_forward(module: nn.Module) -> Forward:
    """The `forward` of the module's class, whatever has been set on the module."""
    return MethodType(type(module).forward, module)


def _require_call(module: nn.Module, row: str) -> None:
    """Fails any call of `module` that does not call its child `row`.

    A kernel that multiplies by the row's weight itself would skip the sum over the ranks.
    """
    calls: set[str] = set()

    def check(outputs: Tensor) -> Tensor:
        if not calls:
            message = f"The forward of {type(module).__name__} was replaced by one that does not call {row}."
            fix = "leave that module's kernel out, or set parallel.tp to 1."
            raise Failure(Finding("tp-unsupported", message, fix))
        return outputs

    hooks.on_entry(module, calls.clear)
    hooks.on_entry(getattr(module, row), partial(calls.add, row))
    hooks.after(module, check)


def _bias_once(layer: Any, adds_bias: bool, inputs: Tensor) -> Tensor:
    """The forward of a row-parallel layer with a bias. The ranks' results are summed, so only one rank adds it."""
    if is_quantized(layer):
        product = quantized_product(layer, inputs)
    elif output_dim(layer) == 1:
        product = inputs @ layer.weight
    else:
        product = torch.nn.functional.linear(inputs, layer.weight)
    share = 1 if adds_bias else 0  # the others add zero times the bias, so that they join in the sum of its gradient
    return product + layer.bias * share
