"""Without ZeRO, DeepSpeed reports no gradient norm in fp32. In 16 bits it reports one times the loss scale, and
under TP it counts only the first rank's parts, because it looks on the gradients for the parameters' mark."""

from typing import Any

from deepspeed.runtime.utils import get_weight_norm

from mnlaunch.training.tensor_parallel.splits import split_of


def apply(engine: Any) -> None:
    step = engine._take_model_step

    def step_with_norm(*args: Any) -> None:
        gradients = []
        for parameter in engine.module.parameters():
            if parameter.grad is not None:
                parameter.grad.tensor_model_parallel = split_of(parameter) is not None
                gradients.append(parameter.grad)
        norm = get_weight_norm(gradients, mpu=engine.mpu) / loss_scale(engine)
        step(*args)
        engine._global_grad_norm = norm

    engine._take_model_step = step_with_norm


def loss_scale(engine: Any) -> float:
    return float(engine.optimizer.loss_scale_config.cur_scale) if engine.fp16_enabled() else 1.0
