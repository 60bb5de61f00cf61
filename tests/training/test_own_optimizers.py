"""What is tried on a script's own optimizer, and done to it, before an engine gets it."""

import peft
import pytest
import torch
import transformers
from peft.optimizers import create_lorafa_optimizer
from torch import nn
from torch.optim import lr_scheduler

from mnlaunch.training.engines.deepspeed.parameter_groups import drop_idle_groups
from mnlaunch.training.script_model.elementwise import is_elementwise
from mnlaunch.verify import tiny

CPU = torch.device("cpu")


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, direction):
        super().__init__(parameters, {"lr": 0.1, "direction": direction})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
                average.lerp_(parameter.grad, 0.1)
                parameter -= group["lr"] * group["direction"](average)


@pytest.mark.parametrize(
    ("direction", "expected"),
    [
        (torch.sign, True),
        (lambda average: average / average.norm(), False),
        (lambda average: torch.linalg.qr(average.mT).Q.mT, False),
        (lambda average: average - average.mean(1, keepdim=True) if average.ndim > 1 else average, False),
    ],
    ids=["lion", "normalized", "orthogonal", "centered"],
)
def test_an_optimizer_that_looks_past_one_element_is_told_apart(direction, expected):
    weight = nn.Parameter(torch.ones(3, 3))
    optimizer = Momentum([weight], direction)
    transformers.get_linear_schedule_with_warmup(optimizer, 2, 4)

    assert is_elementwise(optimizer, CPU) == expected
    assert not optimizer.state and weight.equal(torch.ones(3, 3)) and optimizer.param_groups[0]["lr"] == 0


def test_lora_fa_is_not_elementwise():
    model = peft.get_peft_model(transformers.LlamaForCausalLM(tiny.llama()), peft.LoraConfig(r=4))
    assert not is_elementwise(create_lorafa_optimizer(model, lr=1e-3), CPU)


def test_a_schedule_keeps_its_rates_without_the_idle_groups_and_after_a_resume():
    def rates(drops):
        frozen, first, second = (nn.Parameter(torch.ones(1), requires_grad=bool(index)) for index in range(3))
        members = ([], [first], [frozen], [second])
        optimizer = torch.optim.SGD([{"params": each, "lr": index + 1.0} for index, each in enumerate(members)])
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.5)]
        schedule = lr_scheduler.SequentialLR(optimizer, parts, [2])
        if drops:
            drop_idle_groups(optimizer, schedule)
            assert [group["params"] for group in optimizer.param_groups] == [[first], [second]]
        for _ in range(4):
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
            schedule.step()
            trained = [group for group in optimizer.param_groups if any(p.requires_grad for p in group["params"])]
            yield schedule.get_last_lr(), [group["lr"] for group in trained]

    assert list(rates(drops=True)) == list(rates(drops=False))
