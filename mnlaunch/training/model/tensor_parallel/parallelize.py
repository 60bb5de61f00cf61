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

from mnlaunch.compat.torch.autograd import keep_gradient_hooks
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.quantized.linear import quantize_shards
from mnlaunch.training.model.tensor_parallel import collectives, experts, heads, hooks
from mnlaunch.training.model.tensor_parallel.overlap import Overlap
from mnlaunch.training.model.tensor_parallel.plan import (
    ExpertsPlan,
    ModulePlan,
    base_layers,
    features,
    output_dim,
    plan_split,
    unwrapped,
)
from mnlaunch.training.model.tensor_parallel.rng import RNGTracker
from mnlaunch.training.model.tensor_parallel.splits import Split, split_of

Forward = Callable[..., Any]

_INPUTS = ("hidden_states", "key_value_states")


def parallelize(model: nn.Module, mesh: Mesh, sequence_parallel: bool) -> None:
    family, plans = plan_split(model, mesh.layout, sequence_parallel)
    base = unwrapped(model)
    parallelizer = _Parallelizer(mesh, sequence_parallel)
    parallelizer.vocabulary(base)
    for plan in plans:
        if isinstance(plan, ExpertsPlan):
            parallelizer.expert_block(plan)
        elif plan.region.gathered:
            parallelizer.gathered_region(plan)
        else:
            parallelizer.region(plan)
    if sequence_parallel:
        parallelizer.layers(getattr(base.get_decoder(), family.sequence_parallel_layers or ""))
    hooks.pin_forwards(model, parallelizer.pinned)
    quantize_shards(model, mesh)
    keep_gradient_hooks()
    for parameter in parallelizer.partial_gradients:
        if parameter.requires_grad and split_of(parameter) is None:
            parameter.register_hook(partial(collectives.all_reduce, group=mesh.tp.group))
    model.ds_autotp_parsed = True  # DeepSpeed then builds the groups for its config's autotp_size, and splits nothing


class _Parallelizer:
    def __init__(self, mesh: Mesh, sequence_parallel: bool) -> None:
        self.mesh, self.group, self.rank = mesh, mesh.tp.group, mesh.tp.rank
        self.sequence_parallel = sequence_parallel
        self.rng = RNGTracker(mesh)
        self.sequence: Split | None = None  # how the running layer's activations are split
        # A replicated parameter that meets sharded activations gets only a part of its gradient on each rank.
        self.partial_gradients: set[nn.Parameter] = set()
        self.pinned: list[nn.Module] = []  # no other `forward` would be right for their shards

    def shard(self, parameter: nn.Parameter | None, split: Split) -> None:
        if parameter is not None and split_of(parameter) is None:  # tied weights come twice
            parameter.data = split.take(parameter.data, self.rank)
            parameter.tp_split, parameter.tp_mesh = split, self.mesh
            parameter.tensor_model_parallel = True  # DeepSpeed's gradient norm then counts every rank's shard

    def _pin(self, module: nn.Module, forward: Forward) -> None:
        module.forward = forward
        self.pinned.append(module)

    def _mark_sharded(self, module: nn.Module, but: nn.Module | None = None) -> None:
        """Inside this module the activations differ between ranks."""
        self.partial_gradients.update(module.parameters())
        module.tp_split_outputs = tuple(inner for inner in module.modules() if inner not in (module, but))

    def vocabulary(self, model: nn.Module) -> None:
        tables = {id(layer.weight) for layer in base_layers(model.get_input_embeddings())}
        embeddings = [each for each in model.modules() if isinstance(each, nn.Embedding) and id(each.weight) in tables]
        head = model.get_output_embeddings()
        for layer in embeddings:
            self.shard(layer.weight, Split(0, shares(layer.num_embeddings, self.mesh.tp.size)))
            split = layer.weight.tp_split
            start, size = split.start(self.rank), split.sizes[self.rank]
            if layer.padding_idx is not None:
                layer.padding_idx = layer.padding_idx - start if 0 <= layer.padding_idx - start < size else None
            self._look_up_own(layer, start, size)
        if head is not None:
            self._gathered_column(head, shares(base_layers(head)[0].out_features, self.mesh.tp.size))

    def _look_up_own(self, table: nn.Embedding, start: int, size: int) -> None:
        masks: list[Tensor] = []

        def own_ids(ids: Tensor) -> Tensor:
            # An id outside the whole vocabulary is no rank's: it is looked up as it is, and fails as in one process.
            elsewhere = ((ids < start) | (ids >= start + size)) & (ids >= 0) & (ids < table.num_embeddings)
            masks.append(elsewhere.unsqueeze(-1))
            return (ids - start).masked_fill(elsewhere, 0)

        hooks.before(table, own_ids)
        hooks.after(table, lambda rows: collectives.leave(torch.where(masks.pop(), 0, rows), self.group))

    def region(self, plan: ModulePlan) -> None:
        region, module = plan.region, plan.module
        for name, column in plan.children(region.columns).items():
            norm = plan.norm_of(name)
            if own := plan.shared_outputs(name, self.rank):
                hooks.after(norm or column, partial(heads.select, slices=own))
            else:
                split = plan.split(name)
                self._shard_column(column, split)
                if norm:
                    self.shard(norm.weight, split)
                    self._pin(norm, partial(heads.norm_across_heads, norm, sum(split.sizes), self.group))
            for dropout in getattr(column, "lora_dropout", {}).values():
                hooks.on_entry(dropout, self.rng.use_shared)
                hooks.on_exit(dropout, self.rng.use_local)
        for table in plan.children(region.head_tables).values():
            self.shard(table.weight, Split(1, plan.counts))
        for name in region.head_vectors:
            vector = getattr(module, name)
            self.shard(vector, Split(0, plan.sizes(len(vector))))
        for name, convolution in plan.children(region.convolutions).items():
            self.shard(convolution.weight, plan.split(name))
        row = getattr(module, region.row)
        self._shard_row(row, plan.sizes(features(row)[0]))
        overlap = Overlap(list(plan.children(region.columns).values()), self.group)
        hooks.before_call(module, partial(self._enter_region, module, overlap))
        hooks.after(row, self._leave_region)
        hooks.on_exit(module, overlap.end)
        hooks.on_exit(module, self.rng.use_shared)
        _require_call(module, region.row)
        module.tp_parallelizer = self  # a tiled MLP sets `sequence` for each of its tiles
        self._mark_sharded(module, but=row)
        if region.by_head:
            heads.resize(plan, self.rank)
            module.tp_heads = plan.counts[self.rank]

    def expert_block(self, plan: ExpertsPlan) -> None:
        block = plan.module
        for parameter, split in experts.expert_splits(block.experts, plan.counts):
            self.shard(parameter, split)
        self.pinned += experts.run_own(block.experts, sum(plan.counts[: self.rank]), plan.counts[self.rank])
        # A kernel for the whole block, or for the router, would read the weights as if they were whole.
        for router in plan.routers:
            self._pin(router, partial(experts.route_own_share, self.mesh, MethodType(type(router).forward, router)))
        self._pin(block, MethodType(type(block).forward, block))
        hooks.before(block, partial(self._enter_expert_block, bool(getattr(block, "jitter_noise", 0))))
        hooks.after(block, lambda outputs: collectives.leave(outputs, self.group, self.sequence))
        self._mark_sharded(block)

    def _enter_expert_block(self, jitters: bool, hidden: Tensor) -> Tensor:
        whole = collectives.enter(hidden, self.group, self.sequence)
        return whole.clone() if jitters else whole  # Mixtral's jitter is in place, from the shared RNG

    def gathered_region(self, plan: ModulePlan) -> None:
        for column in plan.children(plan.region.columns).values():
            self._gathered_column(column, shares(features(column)[1], self.mesh.tp.size))
        row, split = getattr(plan.module, plan.region.row), Split(-1, plan.counts)
        self._shard_row(row, plan.counts)
        self._mark_sharded(row)
        hooks.before(row, partial(collectives.scatter, split=split, group=self.group))
        hooks.on_entry(row, self.rng.use_local)
        hooks.after(row, self._leave_region)
        hooks.on_exit(row, self.rng.use_shared)

    def _gathered_column(self, column: nn.Module, sizes: tuple[int, ...]) -> None:
        self._shard_column(column, Split(0, sizes))
        self._mark_sharded(column)

        def unless_scoring(collective: Forward, tensor: Tensor) -> Tensor:
            return tensor if getattr(column, "scores_own_shard", False) else collective(tensor, group=self.group)

        hooks.before(column, partial(unless_scoring, collectives.enter))
        hooks.after(column, partial(unless_scoring, partial(collectives.gather, split=Split(-1, sizes))))

    def _shard_column(self, column: nn.Module, split: Split) -> None:
        layers = base_layers(column)
        if isinstance(column, LoraLinear):
            layers += [*column.lora_B.values(), *column.lora_magnitude_vector.values()]
        for layer in layers:
            self.shard(layer.weight, replace(split, dim=output_dim(layer)))
            self.shard(getattr(layer, "bias", None), split)
            if hasattr(layer, "nf"):  # Conv1D shapes its output by it
                layer.nf = split.sizes[self.rank] * split.sections

    def _shard_row(self, row: nn.Module, sizes: tuple[int, ...]) -> None:
        adapted = isinstance(row, LoraLinear)
        for layer in [*base_layers(row), *(row.lora_A.values() if adapted else ())]:
            self.shard(layer.weight, Split(1 - output_dim(layer), sizes))
        for layer in [*base_layers(row), *(row.lora_B.values() if adapted else ())]:
            if layer.bias is not None:
                self._pin(layer, partial(_bias_once, layer, self.rank == 0))
        for dora in row.lora_magnitude_vector.values() if adapted else ():
            dora.get_weight_norm = partial(self._full_norm, dora.get_weight_norm)

    def _full_norm(self, shard_norm: Forward, *args: Any, **kwargs: Any) -> Tensor:
        norm = shard_norm(*args, **kwargs).detach()
        return collectives.all_reduce(norm.float().square(), self.group).sqrt().to(norm.dtype)

    def _enter_region(
        self, module: nn.Module, overlap: Overlap, args: tuple, kwargs: hooks.Keywords
    ) -> tuple[tuple, hooks.Keywords]:
        enter = partial(collectives.enter, group=self.group, sequence=self.sequence)
        outside = args[0] if args else kwargs.get("hidden_states")
        args = (enter(args[0]), *args[1:]) if args else args
        kwargs = kwargs | {name: enter(kwargs[name]) for name in _INPUTS if kwargs.get(name) is not None}
        if outside is not None:
            overlap.begin(module, outside, args[0] if args else kwargs["hidden_states"], self.sequence)
        self.rng.use_local()
        return args, kwargs

    def _leave_region(self, outputs: Tensor) -> Tensor:
        if not self.sequence_parallel:  # where the activations between regions are replicated
            self.rng.use_shared()
        return collectives.leave(outputs, self.group, self.sequence)

    def layers(self, layers: nn.ModuleList) -> None:
        """Sequence parallelism: the first layer takes this rank's tokens, and the last gathers them."""
        hooks.before(layers[0], self._own_tokens)
        hooks.after(layers[-1], self._all_tokens)
        for layer in layers:
            # Checkpointing recomputes a layer without its hooks, so the RNG is switched at each dropout.
            for dropout in (child for child in layer.children() if isinstance(child, nn.Dropout)):
                hooks.on_entry(dropout, self.rng.use_local)
                hooks.on_exit(dropout, self.rng.use_shared)
            self._mark_sharded(layer)
            layer.tp_split_outputs += () if layer is layers[-1] else (layer,)

    def _all_tokens(self, shard: Tensor) -> Tensor:
        assert self.sequence
        return collectives.gather(shard, self.sequence, self.group)

    def _own_tokens(self, hidden: Tensor) -> Tensor:
        rows, length, _ = hidden.shape
        self.sequence = collectives.TokenSplit(1, shares(rows * length, self.mesh.tp.size), rows=rows)
        return collectives.scatter(hidden, self.sequence, self.group)


def _require_call(module: nn.Module, row: str) -> None:
    """A kernel that multiplies by the row's weight itself would skip the sum over the ranks."""
    calls: set[str] = set()

    def check(outputs: Tensor) -> Tensor:
        if not calls:
            message = f"The forward of {type(module).__name__} was replaced by one that does not call {row}."
            raise Failure(
                Finding("tp-unsupported", message, "leave that module's kernel out, or set parallel.tp to 1.")
            )
        return outputs

    hooks.on_entry(module, calls.clear)
    hooks.on_entry(getattr(module, row), partial(calls.add, row))
    hooks.after(module, check)


def _bias_once(layer: nn.Module, adds_bias: bool, inputs: Tensor) -> Tensor:
    """The ranks' results are summed, so one rank adds the bias. The others add zero, to join in its gradient's sum."""
    if hasattr(layer, "quantized"):
        product = layer.product(inputs)
    else:
        product = inputs @ layer.weight if output_dim(layer) else torch.nn.functional.linear(inputs, layer.weight)
    return product + layer.bias * adds_bias
