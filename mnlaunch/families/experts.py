"""How TP splits a mixture of experts: each rank gets some of the experts in full, and a copy of the router."""

from dataclasses import dataclass

from mnlaunch.families.blocks import Unsplittable

# transformers' tensors, which have the expert as their first dimension.
GATE_UP = "gate_up_proj"
DOWN = "down_proj"
PROJECTIONS = (GATE_UP, DOWN)


@dataclass(frozen=True)
class Experts:
    """A block in the MLP's place, with a router, a child named `experts`, and no other weights.

    Attributes:
        router: The name of the router.
        bias: Whether the router and each expert's projections have biases.
        module: A glob over module names. A match that has no experts is a dense MLP.
        converted_targets: The LoRA target modules that PEFT turns into `target_parameters` of this block. In order,
            they stand for the router and the gate, up and down projections.
    """

    router: str = "gate"
    bias: bool = False
    module: str = "*.mlp"
    converted_targets: tuple[str, ...] = ()

    def converted(self, targets: tuple[str, ...]) -> tuple[str, ...]:
        """The matrices that PEFT adapts for these target modules. One that fuses two of them comes twice."""
        names = {target.rpartition(".")[2] for target in targets}
        matrices = (f"{self.router}.weight", GATE_UP, GATE_UP, DOWN)
        adapted = []
        for target, matrix in zip(self.converted_targets, matrices, strict=False):
            if target in names or "all-linear" in names:
                adapted.append(matrix)
        return tuple(adapted)

    def can_adapt(self, parameter: str) -> bool:
        """Whether a name in PEFT's `target_parameters` is one of the block's matrices."""
        parts = parameter.split(".")
        return parts[-1] in PROJECTIONS or parts[-2:] == [self.router, "weight"]


def check_expert_count(experts: int, tp: int) -> None:
    """Raises Unsplittable if a rank would get no expert."""
    if 0 < experts < tp:
        noun = "expert" if experts == 1 else "experts"
        raise Unsplittable(f"it has only {experts} {noun}")
