"""Matches a plan to a model: each region's cut for a TP size, or the reason to refuse. Needs no weights."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import divisors, shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.tensor_parallel.plans import Plan, Region, Unsplittable, plan_for


@dataclass(frozen=True)
class Cut:
    """One module of a region. Rank r gets counts[r] of its heads or features."""

    region: Region
    module: Any
    counts: tuple[int, ...]
    kv_heads: int = 0
    kv_head_of_rank: tuple[int, ...] = ()  # set where ranks outnumber KV heads, and so share one

    def children(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self.module, name) for name in names if hasattr(self.module, name)}


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def cores(module: Any) -> list[Any]:
    """The plain layers at one place in the model: PEFT wraps a layer, or keeps a trained copy beside it."""
    if isinstance(module, ModulesToSaveWrapper):
        return [module.original_module, *module.modules_to_save.values()]
    return [module.base_layer if isinstance(module, LoraLinear) else module]


def output_dim(layer: Any) -> int:
    """Conv1D stores its weight transposed."""
    return int(isinstance(layer, Conv1D))


def features(module: Any) -> tuple[int, int]:
    """A projection's input and output sizes."""
    layer = cores(module)[0]
    return layer.weight.shape[1 - output_dim(layer)], layer.weight.shape[output_dim(layer)]


def survey(model: Any, mesh: Mesh, sequence_parallel: bool) -> tuple[Plan, list[Cut]]:
    base = unwrapped(model)
    name = getattr(getattr(base, "config", None), "model_type", type(base).__name__)
    try:
        plan, cuts = _survey(model, mesh.tp)
    except Unsplittable as reason:
        best = max(tp for tp in divisors(mesh.world_size) if tp == 1 or (tp < mesh.tp and _fits(model, tp)))
        raise refusal(f"This {name} model cannot be split {mesh.tp} ways: {reason}.", best) from None
    if sequence_parallel and plan.layers is None:
        message = f"Sequence parallelism is not known to be right for {name} models."
        raise Failure(Finding("tp-unsupported", message, "set parallel.sequence_parallel to false."))
    return plan, cuts


def refusal(message: str, tp: int = 1) -> Failure:
    return Failure(
        Finding("tp-unsupported", message, f"set parallel.tp to {tp}, and parallel.zero_stage to 3 for memory.")
    )


def _fits(model: Any, tp: int) -> bool:
    try:
        _survey(model, tp)
    except Unsplittable:
        return False
    return True


def _survey(model: Any, tp: int) -> tuple[Plan, list[Cut]]:
    base = unwrapped(model)
    if not hasattr(base, "_tp_plan"):
        raise Unsplittable("it is not a transformers model")
    plan = plan_for(base)
    _check_adapters(model)
    for module, kind in ((base.get_input_embeddings(), nn.Embedding), (base.get_output_embeddings(), nn.Linear)):
        if module is not None and not all(isinstance(layer, kind) for layer in cores(module)):
            raise Unsplittable(f"its embedding or head is a {type(module).__name__}")
    if isinstance(base.get_output_embeddings(), BaseTunerLayer):
        raise Unsplittable("it has an adapter on the output head")
    cuts = [
        _cut(region, module, path, getattr(module, "config", base.config), tp)
        for path, module in base.named_modules()
        for region in plan.regions
        if fnmatchcase(path, region.module)
    ]
    if not cuts:
        raise Unsplittable("its TP plan matches none of its modules")
    return plan, cuts


def _check_adapters(model: Any) -> None:
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA" or config.target_parameters:
            raise Unsplittable("only LoRA and DoRA on linear layers can be split")
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and not (
            type(layer) is LoraLinear and all(type(kind) is DoraLinearVariant for kind in layer.lora_variant.values())
        ):
            raise Unsplittable("only LoRA and DoRA on linear layers can be split")


def _cut(region: Region, module: Any, path: str, config: Any, tp: int) -> Cut:
    planned = (*region.columns, region.row, *region.head_tables, *region.whole)
    for name, _ in module.named_parameters():
        if not region.gathered and name.split(".")[0] not in planned:
            raise Unsplittable(f"its plan does not cover {path}.{name}")
    row = getattr(module, region.row, None)
    columns = [getattr(module, name) for name in region.columns if hasattr(module, name)]
    if not all(type(layer) in (nn.Linear, Conv1D) for child in (row, *columns) for layer in cores(child)):
        raise Unsplittable(f"{path} is not made of plain linear layers")
    if getattr(row, "lora_variant", None) and cores(row)[0].bias is not None:
        raise Unsplittable(f"DoRA cannot be split on {path}.{region.row}, which has a bias")

    if not region.by_head:
        width = features(row)[0]
        if not region.gathered and any(features(column)[1] != width for column in columns):
            raise Unsplittable(f"{path} has fused projections")
        return Cut(region, module, shares(width, tp))
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if any(features(column)[1] % kv_heads for column in columns):
        raise Unsplittable(f"the projections of {path} are not made of whole heads")
    group = heads // kv_heads
    if kv_heads >= tp:
        return Cut(region, module, tuple(count * group for count in shares(kv_heads, tp)), kv_heads)
    if heads < tp or not region.kv:
        raise Unsplittable(f"it has only {heads if region.kv else kv_heads} attention heads")
    ranks_per_head = shares(tp, kv_heads)
    counts = tuple(count for ranks in ranks_per_head for count in shares(group, ranks))
    owners = tuple(head for head, ranks in enumerate(ranks_per_head) for _ in range(ranks))
    return Cut(region, module, counts, kv_heads, owners)
