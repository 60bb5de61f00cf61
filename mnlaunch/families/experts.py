"""How TP splits a mixture of experts.

Each rank gets some of the routed experts in full, a copy of the router, and a slice of any shared expert.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mnlaunch.families.blocks import TPBlock, Unsplittable
from mnlaunch.families.config import ModelConfig

# transformers' tensors, which have the expert as their first dimension.
GATE_UP = "gate_up_proj"
DOWN = "down_proj"
PROJECTIONS = (GATE_UP, DOWN)
# A sigmoid router's buffer, which shifts the scores that it chooses by. Rounded to 16 bits, it chooses other experts.
ROUTER_BIAS = "e_score_correction_bias"


def every_layer(_config: ModelConfig, layers: int) -> int:
    """The layers with experts, in a family that has no dense ones."""
    return layers


def after_the_first_layers(config: ModelConfig, layers: int) -> int:
    """The layers with experts, in a family whose first layers are dense."""
    return max(0, layers - config.count("first_k_dense_replace"))


def unless_listed(config: ModelConfig, layers: int) -> int:
    """The layers with experts, in a family that has them at a fixed step and can list further dense layers."""
    listed_dense = config.value("mlp_only_layers")
    if not isinstance(listed_dense, list):
        listed_dense = []
    step = config.size("decoder_sparse_step", 1)
    every_step = range(step - 1, layers, step)
    return len([index for index in every_step if index not in listed_dense])


@dataclass(frozen=True)
class SharedExpert:
    """An MLP beside the routed experts, which every token goes through.

    TP splits it by feature, as a dense MLP. Its partial result joins the experts' sum, so it adds no collective.

    Attributes:
        name: Its name in the mixture.
        width_keys: The config's keys whose product is its inner width.
        gate: The name of a linear layer that scales its result for each token, if there is one. It is replicated.
    """

    name: str
    width_keys: tuple[str, ...]
    gate: str = ""

    @property
    def block(self) -> TPBlock:
        """Its projections."""
        return TPBlock(f"*.{self.name}", ("gate_proj", "up_proj"), "down_proj")

    def width(self, config: ModelConfig) -> int:
        """Its inner width in the model that `config` describes."""
        return math.prod(config.count(key) for key in self.width_keys)


@dataclass(frozen=True)
class Experts:
    """A block in the MLP's place, made of a router, a child named `experts`, and perhaps a shared expert.

    The router's own code chooses a token's experts, so its rule (softmax or sigmoid, by group, with a bias) needs no
    description.

    Attributes:
        router: The name of the router.
        module: A glob over module names. A match that has no experts is a dense MLP.
        shared: The shared expert, if there is one.
        sparse_layers: Counts the layers that have experts, given the config and the number of all layers.
        converted_targets: The LoRA target modules that PEFT turns into `target_parameters` of this block. In order,
            they stand for the router and the gate, up and down projections.
    """

    router: str = "gate"
    module: str = "*.mlp"
    shared: SharedExpert | None = None
    sparse_layers: Callable[[ModelConfig, int], int] = every_layer
    converted_targets: tuple[str, ...] = ()

    @property
    def children(self) -> set[str]:
        """The names of the block's modules."""
        names = {self.router, "experts"}
        if self.shared:
            names.add(self.shared.name)
        if self.shared and self.shared.gate:
            names.add(self.shared.gate)
        return names

    def converted(self, targets: tuple[str, ...]) -> tuple[str, ...]:
        """The matrices that PEFT adapts for these target modules. One that fuses two of them comes twice.

        A target that names another parent, such as `shared_experts.up_proj`, stays an ordinary one.
        """
        matrices = (f"{self.router}.weight", GATE_UP, GATE_UP, DOWN)
        parents = ("mlp", "experts", "experts", "experts")
        adapted = []
        for name, parent, matrix in zip(self.converted_targets, parents, matrices, strict=False):
            is_named_with_parent = any(target.split(".")[-2:] == [parent, name] for target in targets)
            if is_named_with_parent or name in targets or "all-linear" in targets:
                adapted.append(matrix)
        return tuple(adapted)

    def can_adapt(self, parameter: str) -> bool:
        """Whether a name in PEFT's `target_parameters` is one of the block's matrices."""
        parts = parameter.split(".")
        return parts[-1] in PROJECTIONS or parts[-2:] == [self.router, "weight"]

    def check_config(self, config: ModelConfig, tp: int) -> None:
        """Raises Unsplittable if the config shows that a rank would get no expert, or none of the shared one."""
        check_expert_count(config.experts, tp)
        if self.shared:
            check_shared_width(self.shared.width(config), tp)


def check_expert_count(experts: int, tp: int) -> None:
    """Raises Unsplittable if a rank would get no expert."""
    if 0 < experts < tp:
        noun = "expert" if experts == 1 else "experts"
        raise Unsplittable(f"it has only {experts} {noun}")


def check_shared_width(width: int, tp: int) -> None:
    """Raises Unsplittable if a rank would get none of a shared expert's features. An empty one is not split."""
    if 0 < width < tp:
        raise Unsplittable(f"its shared expert has a width of only {width}")
