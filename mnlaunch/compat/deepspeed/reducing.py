"""Makes ZeRO-2 and ZeRO-3 reduce their gradients once a step, as ZeRO-1 does."""

from typing import Any

from deepspeed import DeepSpeedEngine
from torch import nn

from mnlaunch.compat.targets import Target

_STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
Target(f"{_STAGE_2}.process_gradients", "param i", uses="reduce_ready_partitions_and_remove_grads")
Target(f"{_STAGE_3}.create_reduce_and_remove_grad_hooks", "", uses="reduce_ready_partitions_and_remove_grads")
Target(f"{_STAGE_2}.overlapping_partition_gradients_reduce_epilogue", "")
Target(f"{_STAGE_3}.overlapping_partition_gradients_reduce_epilogue", "")


def reduce_once_a_step(engine: DeepSpeedEngine) -> None:
    """Lets autograd add up a step's full gradients. The last backward pass reduces them, while it runs.

    DeepSpeed's own `coalesce_grad_reduction` reduces only afterwards, so none of its traffic overlaps with computing.
    The sums are in the model's dtype, like those of ZeRO's shards. A config that asks for wider ones is left alone.
    """
    model_dtype, sum_dtype = engine.get_data_types()
    if sum_dtype != model_dtype or engine.communication_data_type.itemsize > model_dtype.itemsize:
        return
    optimizer = engine.optimizer
    reduce = optimizer.reduce_ready_partitions_and_remove_grads
    finish = optimizer.overlapping_partition_gradients_reduce_epilogue
    unreduced: dict[nn.Parameter, tuple[Any, ...]] = {}  # with the further arguments of `reduce`

    def reduce_if_last(parameter: nn.Parameter, *args: Any) -> None:
        if engine.is_gradient_accumulation_boundary():
            unreduced.pop(parameter, None)
            reduce(parameter, *args)
        else:
            unreduced[parameter] = args

    def finish_if_last() -> None:
        if not engine.is_gradient_accumulation_boundary():
            return
        for parameter, args in unreduced.items():  # those that only earlier micro-batches have used
            if parameter.grad is not None:
                reduce(parameter, *args)
        unreduced.clear()
        finish()

    optimizer.reduce_ready_partitions_and_remove_grads = reduce_if_last
    optimizer.overlapping_partition_gradients_reduce_epilogue = finish_if_last
