"""Matches a family's regions to a model: each module's shard sizes, or the reason to refuse. Needs no weights."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mnlaunch.families.catalog import Family, check_weights, family_of
from mnlaunch.families.config import EXPERT_COUNTS
from mnlaunch.families.experts import PROJECTIONS, Experts, check_expert_count
from mnlaunch.families.quantization import ONLY_UNDER_LORA
from mnlaunch.families.regions import Region, Unsplittable, split_heads
from mnlaunch.findings import Failure
from mnlaunch.job.layout import Layout, shares
from mnlaunch.training.model.quantized.linear import check_frozen
from mnlaunch.training.model.tensor_parallel.experts import unwrap
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.training.model.towers import tower_parameters
from mnlaunch.validation.model import sequence_parallel_refusal, tp_refusal


@dataclass(frozen=True)
class ModulePlan:
    """One module of a region. Rank r gets counts[r] of its heads or features."""

    region: Region
    module: nn.Module
    counts: tuple[int, ...]
    kv_heads: int = 0
    kv_head_of_rank: tuple[int, ...] = ()  # set where ranks outnumber KV heads, and so share one

    def children(self, names: tuple[str, ...]) -> dict[str, nn.Module]:
        return {name: getattr(self.module, name) for name in names if hasattr(self.module, name)}

    def sizes(self, width: int) -> tuple[int, ...]:
        """Each rank's share of `width` features."""
        return tuple(count * width // sum(self.counts) for count in self.counts)

    def split(self, name: str) -> Split:
        """Of a column's outputs, or a convolution's channels."""
        return Split.of_widths(0, [self.sizes(width) for width in self._section_widths(name)])

    def norm_of(self, column: str) -> nn.Module | None:
        """The norm that spans all of this column's heads."""
        name = dict(self.region.norms_across_heads).get(column)
        return getattr(self.module, name) if name else None

    def shared_outputs(self, name: str, rank: int) -> list[slice]:
        """A column stays whole if ranks share its KV heads. Then these are the outputs that this rank uses."""
        if not self.kv_head_of_rank or name not in self.region.kv:
            return []
        *others, width = self._section_widths(name)
        size = width // self.kv_heads
        start = self.kv_head_of_rank[rank] * size
        if not others:
            return [slice(start, start + size)]
        queries = others[0]
        own_queries = Split(0, self.sizes(queries)).slices(rank)
        return [*own_queries, *(slice(first, first + size) for first in (queries + start, queries + width + start))]

    def _section_widths(self, name: str) -> list[int]:
        region, child = self.region, getattr(self.module, name)
        outputs = len(child.weight) if name in region.convolutions else features(child)[1]
        if name not in region.qkv:
            return [outputs // region.sections] * region.sections
        wide = features(getattr(self.module, region.row))[0]
        narrow = (outputs - wide) // 2
        return [narrow, narrow, wide] if region.groups_values else [wide, narrow, narrow]


@dataclass(frozen=True)
class ExpertsPlan:
    """One block of experts. Rank r gets counts[r] of them."""

    module: nn.Module
    routers: list[nn.Module]  # PEFT may keep a trained copy
    counts: tuple[int, ...]


Plan = ModulePlan | ExpertsPlan


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """The model under PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def base_layers(module: nn.Module) -> list[nn.Module]:
    """The plain layers at one place in the model: PEFT wraps a layer, or keeps a trained copy beside it."""
    if isinstance(module, ModulesToSaveWrapper):
        return [module.original_module, *module.modules_to_save.values()]
    return [module.base_layer if isinstance(module, LoraLinear) else module]


def output_dim(layer: nn.Module) -> int:
    """Conv1D stores its weight transposed."""
    return int(isinstance(layer, Conv1D))


def features(module: nn.Module) -> tuple[int, int]:
    """A projection's input and output sizes."""
    layer = base_layers(module)[0]
    return layer.weight.shape[1 - output_dim(layer)], layer.weight.shape[output_dim(layer)]


def plan_split(model: nn.Module, layout: Layout, sequence_parallel: bool) -> tuple[Family, list[Plan]]:
    """The ranks' last word on whether a model can be split. Raises Failure."""
    base = unwrapped(model)
    name = getattr(getattr(base, "config", None), "model_type", type(base).__name__)
    if refusal := tp_refusal(name, layout.tp, layout.world_size, lambda tp: plan_modules(model, tp)):
        raise Failure(refusal)
    family, modules = plan_modules(model, layout.tp)
    if sequence_parallel and (refusal := sequence_parallel_refusal(name, family)):
        raise Failure(refusal)
    return family, modules


def plan_modules(model: nn.Module, tp: int) -> tuple[Family, list[Plan]]:
    base = unwrapped(model)
    if not isinstance(base, PreTrainedModel):
        raise Unsplittable("it is not a transformers model")
    text = base.config.get_text_config()
    experts = max(getattr(text, key, None) or 0 for key in EXPERT_COUNTS)
    check_weights(base.config.model_type, experts)
    if getattr(base.config, "quantization_config", None):  # transformers has loaded it whole
        raise Unsplittable(f"{ONLY_UNDER_LORA}, in a trainer that is given the model's name")
    family = family_of(base.config.model_type, text.model_type, base.tp_plan or {})
    blocks = _plan_experts(family.experts, base, tp) if family.experts else {}
    _check_adapters(model, [plan.module for plan in blocks.values()])
    check_frozen(model)
    for module, kind in ((base.get_input_embeddings(), nn.Embedding), (base.get_output_embeddings(), nn.Linear)):
        if module is not None and not all(isinstance(layer, kind) for layer in base_layers(module)):
            raise Unsplittable(f"its embedding or head is a {type(module).__name__}")
    if isinstance(base.get_output_embeddings(), BaseTunerLayer):
        raise Unsplittable("it has an adapter on the output head")
    # A description is of the language model, and its names may occur in the other towers too.
    towers = set(tower_parameters(base)) if family.tested else set()
    modules = [
        _plan_module(region, module, path, getattr(module, "config", text), tp)
        for path, module in base.named_modules()
        for region in family.regions
        if fnmatchcase(path, region.module) and path not in blocks and towers.isdisjoint(module.parameters())
    ]
    if not modules:
        raise Unsplittable("its TP plan matches none of its modules")
    return family, [*modules, *blocks.values()]


def _plan_experts(description: Experts, model: nn.Module, tp: int) -> dict[str, ExpertsPlan]:
    plans = {}
    for path, block in model.named_modules():
        if not fnmatchcase(path, description.module) or not hasattr(block, "experts"):
            continue
        if {name for name, _ in block.named_children()} != {description.router, "experts"}:
            raise Unsplittable(f"{path} is not made of a router and experts")
        experts, wrappers = unwrap(block.experts)
        if isinstance(experts, ModulesToSaveWrapper):
            raise Unsplittable(f"modules_to_save has {path}.experts")
        if any(wrapper.parameter_name not in PROJECTIONS for wrapper in wrappers):
            raise Unsplittable(f"it has an adapter on a bias of {path}.experts")
        count = len(experts.down_proj)
        check_expert_count(count, tp)
        router, _ = unwrap(getattr(block, description.router))
        plans[path] = ExpertsPlan(block, base_layers(router), shares(count, tp))
    return plans


def _check_adapters(model: nn.Module, expert_blocks: list[nn.Module]) -> None:
    configs = getattr(model, "peft_config", {}).values()
    planned = {layer for block in expert_blocks for layer in block.modules() if type(layer) is ParamWrapper}
    adapted = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer) and layer not in planned]
    variants = [variant for layer in adapted for variant in getattr(layer, "lora_variant", {}).values()]
    if (
        any(config.peft_type != "LORA" for config in configs)
        or any(type(layer) is not LoraLinear for layer in adapted)
        or any(type(variant) is not DoraLinearVariant for variant in variants)
    ):
        raise Unsplittable("only LoRA and DoRA on linear layers, and LoRA on experts and routers, can be split")


def _plan_module(region: Region, module: nn.Module, path: str, config: PreTrainedConfig, tp: int) -> ModulePlan:
    planned = (*region.columns, region.row, *region.head_tables, *region.head_vectors, *region.replicated)
    planned += (*region.convolutions, *(norm for _, norm in region.norms_across_heads))
    for name, _ in module.named_parameters():
        if not region.gathered and name.split(".")[0] not in planned:
            raise Unsplittable(f"its plan does not cover {path}.{name}")
    row = getattr(module, region.row, None)
    columns = [getattr(module, name) for name in region.columns if hasattr(module, name)]
    if not all(type(layer) in (nn.Linear, Conv1D) for child in (row, *columns) for layer in base_layers(child)):
        raise Unsplittable(f"{path} is not made of plain linear layers")
    if getattr(row, "lora_variant", None) and base_layers(row)[0].bias is not None:
        raise Unsplittable(f"DoRA cannot be split on {path}.{region.row}, which has a bias")

    if not region.by_head:
        width = features(row)[0]
        if not region.gathered and any(features(column)[1] != width * region.sections for column in columns):
            raise Unsplittable(f"{path} has fused projections")
        return ModulePlan(region, module, shares(width, tp))
    heads = getattr(config, region.heads_key)
    kv_heads = getattr(config, region.kv_heads_key, None) or heads
    if any(features(column)[1] % kv_heads for column in columns):
        raise Unsplittable(f"the projections of {path} are not made of whole heads")
    region.check_heads(heads, kv_heads, tp)
    counts, kv_head_of_rank = split_heads(heads, kv_heads, tp)
    return ModulePlan(region, module, counts, kv_heads, kv_head_of_rank)
