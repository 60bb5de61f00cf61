"""Matches a family's TP blocks to a model: each module's shard sizes, or the reason to refuse. Needs no weights.

transformers' and PEFT's modules have attributes that no class declares, so they are typed `Any` here.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mnlaunch.families.blocks import TPBlock, Unsplittable, split_heads
from mnlaunch.families.catalog import Family, check_weights, family_of
from mnlaunch.families.config import EXPERT_COUNTS
from mnlaunch.families.experts import PROJECTIONS, Experts, SharedExpert, check_expert_count, check_shared_width
from mnlaunch.families.quantization import ONLY_UNDER_LORA
from mnlaunch.findings import Failure
from mnlaunch.job.layout import Layout, shares
from mnlaunch.training.model.quantized.linear import check_frozen
from mnlaunch.training.model.tensor_parallel.experts import unwrap
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.training.model.towers import tower_parameters
from mnlaunch.validation.model import sequence_parallel_refusal, tp_refusal


@dataclass(frozen=True)
class BlockPlan:
    """How one attention or MLP is split.

    Attributes:
        block: The family's description of it.
        module: The module itself.
        counts: Each rank's number of heads, or of features.
        kv_heads: The module's KV heads, if it is split by head.
        kv_head_of_rank: Where ranks outnumber the KV heads, the one that each rank uses.
    """

    block: TPBlock
    module: Any
    counts: tuple[int, ...]
    kv_heads: int = 0
    kv_head_of_rank: tuple[int, ...] = ()

    @property
    def row(self) -> Any:
        """The row-parallel projection."""
        return getattr(self.module, self.block.row)

    def children(self, names: tuple[str, ...]) -> dict[str, Any]:
        """Those of the named children that this module has."""
        return _children(self.module, names)

    def sizes(self, width: int) -> tuple[int, ...]:
        """Each rank's share of `width` features."""
        return tuple(count * width // sum(self.counts) for count in self.counts)

    def split(self, name: str) -> Split:
        """The split of a column's outputs, or of a convolution's channels."""
        return Split.of_widths(0, [self.sizes(width) for width in self._fused_widths(name)])

    def norm_of(self, column: str) -> Any | None:
        """The norm that spans all of this column's heads, if there is one."""
        name = dict(self.block.norms_across_heads).get(column)
        return getattr(self.module, name) if name else None

    def shared_outputs(self, name: str, rank: int) -> list[slice]:
        """The outputs that a rank uses of a column that stays unsplit, because ranks share its KV heads.

        Empty for a column that is split.
        """
        if not self.kv_head_of_rank or name not in self.block.kv:
            return []
        widths = self._fused_widths(name)
        kv_width = widths[-1]
        head_dim = kv_width // self.kv_heads
        start = self.kv_head_of_rank[rank] * head_dim
        if len(widths) == 1:
            return [slice(start, start + head_dim)]
        query_width = widths[0]
        own_queries = Split(0, self.sizes(query_width)).slices(rank)
        key = query_width + start
        value = key + kv_width
        return [*own_queries, slice(key, key + head_dim), slice(value, value + head_dim)]

    def _fused_widths(self, name: str) -> list[int]:
        """The width of each projection that a column or a convolution fuses."""
        block = self.block
        child = getattr(self.module, name)
        outputs = len(child.weight) if name in block.convolutions else features(child).outputs
        if name not in block.qkv:
            return [outputs // block.sections] * block.sections
        wide = features(self.row).inputs
        narrow = (outputs - wide) // 2
        if block.groups_values:
            return [narrow, narrow, wide]
        return [wide, narrow, narrow]


@dataclass(frozen=True)
class ExpertsPlan:
    """How one mixture of experts is split.

    Attributes:
        module: The module that holds the router and the experts.
        routers: The router, and any trained copy of it that PEFT keeps.
        counts: Each rank's number of experts.
        shared: How the shared expert is split, if there is one.
    """

    module: Any
    routers: list[nn.Module]
    counts: tuple[int, ...]
    shared: BlockPlan | None = None


class ModelPlan(NamedTuple):
    """How a model is split: its family, and a plan for each module but the embedding and the head."""

    family: Family
    modules: list[BlockPlan | ExpertsPlan]


class Features(NamedTuple):
    """The sizes of a projection."""

    inputs: int
    outputs: int


def plan_split(model: nn.Module, layout: Layout, sequence_parallel: bool) -> ModelPlan:
    """Plans the split of a model, with or without weights. This is the final check of whether TP can split it.

    Raises:
        Failure: With the reason, and the largest tp that would work.
    """
    base = unwrapped(model)
    name = getattr(getattr(base, "config", None), "model_type", type(base).__name__)
    if refusal := tp_refusal(name, layout.tp, layout.world_size, lambda tp: plan_modules(model, tp)):
        raise Failure(refusal)
    plan = plan_modules(model, layout.tp)
    refusal = sequence_parallel_refusal(name, plan.family)
    if sequence_parallel and refusal:
        raise Failure(refusal)
    return plan


def plan_modules(model: nn.Module, tp: int) -> ModelPlan:
    """Plans the split of a model over `tp` ranks. Raises Unsplittable."""
    base = unwrapped(model)
    if not isinstance(base, PreTrainedModel):
        raise Unsplittable("it is not a transformers model")
    text_config = base.config.get_text_config()
    experts = max(getattr(text_config, key, None) or 0 for key in EXPERT_COUNTS)
    check_weights(base.config.model_type, experts)
    if getattr(base.config, "quantization_config", None):  # transformers has loaded all of it
        raise Unsplittable(f"{ONLY_UNDER_LORA}, in a trainer that is given the model's name")
    family = family_of(base.config.model_type, text_config.model_type, base.tp_plan or {})

    mixtures = _plan_experts(family.experts, base, tp) if family.experts else {}
    _check_adapters(model, list(mixtures.values()))
    check_frozen(model)
    _check_vocabulary_layers(base)

    # A tested family's blocks describe the language model, and their names may occur in the other towers too.
    towers = set(tower_parameters(base)) if family.tested else set()
    blocks = []
    for path, module in base.named_modules():
        for block in family.tp_blocks:
            if fnmatchcase(path, block.module) and path not in mixtures and towers.isdisjoint(module.parameters()):
                blocks.append(_plan_block(block, module, path, getattr(module, "config", text_config), tp))
    if not blocks:
        raise Unsplittable("its TP plan matches none of its modules")
    return ModelPlan(family, [*blocks, *mixtures.values()])


def unwrapped(model: Any) -> PreTrainedModel:
    """The model under PEFT's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def base_layers(module: Any) -> list[Any]:
    """The plain layers at one place in the model: PEFT wraps a layer, or keeps a trained copy beside it."""
    if isinstance(module, ModulesToSaveWrapper):
        return [module.original_module, *module.modules_to_save.values()]
    if isinstance(module, LoraLinear):
        return [module.base_layer]
    return [module]


def output_dim(layer: nn.Module) -> int:
    """The dimension of a layer's weight that runs over its outputs. GPT-2's Conv1D stores its weight transposed."""
    return 1 if isinstance(layer, Conv1D) else 0


def input_dim(layer: nn.Module) -> int:
    """The dimension of a layer's weight that runs over its inputs."""
    return 1 - output_dim(layer)


def features(module: nn.Module) -> Features:
    """A projection's present sizes, under any of PEFT's wrappers."""
    layer = base_layers(module)[0]
    return Features(layer.weight.shape[input_dim(layer)], layer.weight.shape[output_dim(layer)])


def _children(module: nn.Module, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names if getattr(module, name, None) is not None}


def _plan_experts(description: Experts, model: PreTrainedModel, tp: int) -> dict[str, ExpertsPlan]:
    """The plan of each mixture of experts, by its module's name."""
    plans = {}
    for path, mixture in model.named_modules():
        if not fnmatchcase(path, description.module) or not hasattr(mixture, "experts"):
            continue
        if {name for name, _ in mixture.named_children()} != description.children:
            raise Unsplittable(f"{path} is not made of {', '.join(sorted(description.children))}")
        experts, wrappers = unwrap(mixture.experts)
        if isinstance(experts, ModulesToSaveWrapper):
            raise Unsplittable(f"modules_to_save has {path}.experts")
        if any(wrapper.parameter_name not in PROJECTIONS for wrapper in wrappers):
            raise Unsplittable(f"it has an adapter on a bias of {path}.experts")
        count = len(experts.down_proj)
        check_expert_count(count, tp)
        router = unwrap(getattr(mixture, description.router)).module
        shared = _plan_shared_expert(description.shared, mixture, path, tp) if description.shared else None
        plans[path] = ExpertsPlan(mixture, base_layers(router), shares(count, tp), shared)
    return plans


def _plan_shared_expert(description: SharedExpert, mixture: nn.Module, path: str, tp: int) -> BlockPlan | None:
    """None for one without features, which is how a config turns it off."""
    module = getattr(mixture, description.name)
    path = f"{path}.{description.name}"
    if isinstance(module, ModulesToSaveWrapper):
        raise Unsplittable(f"modules_to_save has {path}")
    block = description.block
    _check_layers(block, module, path)
    width = features(getattr(module, block.row)).inputs
    check_shared_width(width, tp)
    return BlockPlan(block, module, shares(width, tp)) if width else None


def _check_adapters(model: nn.Module, mixtures: list[ExpertsPlan]) -> None:
    on_experts: set[nn.Module] = set()
    for mixture in mixtures:
        on_experts.update(layer for layer in mixture.module.modules() if type(layer) is ParamWrapper)
    others = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer) and layer not in on_experts]
    is_lora = all(config.peft_type == "LORA" for config in getattr(model, "peft_config", {}).values())
    if not is_lora or not all(_is_lora_or_dora(layer) for layer in others):
        raise Unsplittable("only LoRA and DoRA on linear layers, and LoRA on experts and routers, can be split")


def _is_lora_or_dora(layer: nn.Module) -> bool:
    variants = getattr(layer, "lora_variant", {}).values()
    return type(layer) is LoraLinear and all(type(variant) is DoraLinearVariant for variant in variants)


def _check_vocabulary_layers(model: PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    for module, kind in ((model.get_input_embeddings(), nn.Embedding), (head, nn.Linear)):
        if module is not None and not all(isinstance(layer, kind) for layer in base_layers(module)):
            raise Unsplittable(f"its embedding or head is a {type(module).__name__}")
    if isinstance(head, BaseTunerLayer):
        raise Unsplittable("it has an adapter on the output head")


def _plan_block(block: TPBlock, module: nn.Module, path: str, config: PreTrainedConfig, tp: int) -> BlockPlan:
    _check_layers(block, module, path)
    column_widths = [features(column).outputs for column in _children(module, block.columns).values()]
    if not block.by_head:
        width = features(getattr(module, block.row)).inputs
        if not block.gathered and any(outputs != width * block.sections for outputs in column_widths):
            raise Unsplittable(f"{path} has fused projections")
        return BlockPlan(block, module, shares(width, tp))

    heads = getattr(config, block.heads_key)
    kv_heads = getattr(config, block.kv_heads_key, None) or heads
    if any(outputs % kv_heads for outputs in column_widths):
        raise Unsplittable(f"the projections of {path} are not made of whole heads")
    block.check_heads(heads, kv_heads, tp)
    split = split_heads(heads, kv_heads, tp)
    return BlockPlan(block, module, split.counts, kv_heads, split.kv_head_of_rank)


def _check_layers(block: TPBlock, module: nn.Module, path: str) -> None:
    """The module must have only the weights that its description names, and plain linear layers as projections."""
    if not block.gathered:
        for name, _ in module.named_parameters():
            if name.split(".")[0] not in block.members:
                raise Unsplittable(f"its plan does not cover {path}.{name}")
    row = getattr(module, block.row, None)
    for projection in (row, *_children(module, block.columns).values()):
        if any(type(layer) not in (nn.Linear, Conv1D) for layer in base_layers(projection)):
            raise Unsplittable(f"{path} is not made of plain linear layers")
    if getattr(row, "lora_variant", None) and base_layers(row)[0].bias is not None:
        raise Unsplittable(f"DoRA cannot be split on {path}.{block.row}, which has a bias")
