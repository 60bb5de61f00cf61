"""Grouped products take operands at any address, as ZeRO's flat buffers give them, and copy only those that need it."""

import copy

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import moe

from mnlaunch.compat.transformers import experts
from tests.support.experts import CONFIGS

SIZES = [3, 0, 7]
ENDS = torch.tensor(SIZES).cumsum(0, dtype=torch.int32)

if not moe._can_use_grouped_mm(torch.ones(10, 8), torch.ones(3, 8, 8), ENDS):
    pytest.skip("this release of torch has no grouped kernel for CPUs", allow_module_level=True)


class AsOnGpu(TorchDispatchMode):
    """The check of torch's GroupedMMUtils.h, which it makes on every device but the CPU."""

    def __init__(self):
        super().__init__()
        self.products = self.copies = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator.overloadpacket is torch.ops.aten._grouped_mm:
            self.products += 1
            if any(operand.data_ptr() % 16 for operand in args[:2]):
                raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
        if operator.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.clone):
            self.copies += 1
        return operator(*args, **(kwargs or {}))


def in_flat_buffer(tensor):
    """The same values, one element into a buffer."""
    return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view(tensor.shape)


def looped(rows, matrices, _ends):
    return torch.cat([part @ matrix for part, matrix in zip(rows.split(SIZES), matrices, strict=True)])


def results(multiply, transposed, misaligned=None, inputs=8, outputs=12):
    torch.manual_seed(0)
    tensors = {
        "rows": torch.randn(10, inputs),
        "weight": torch.randn(3, outputs, inputs) if transposed else torch.randn(3, inputs, outputs),
        "gradient": torch.randn(10, outputs),
    }
    if misaligned in tensors:
        tensors[misaligned] = in_flat_buffer(tensors[misaligned])
    rows, weight = tensors["rows"].requires_grad_(), tensors["weight"].requires_grad_()
    product = multiply(rows, weight.mT if transposed else weight, ENDS)
    if misaligned == "gathered-again":  # by ZeRO-3, for the backward pass
        weight.data = in_flat_buffer(weight)
    return product, *torch.autograd.grad(product, (rows, weight), tensors["gradient"])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("misaligned", "copies"), [(None, 0), ("rows", 2), ("weight", 2), ("gradient", 1)])
def test_only_a_misaligned_operand_is_copied(transposed, misaligned, copies):
    with AsOnGpu() as device:
        ours = results(experts.grouped_mm, transposed, misaligned)
    torch.testing.assert_close(ours, results(looped, transposed))
    assert (device.products, device.copies) == (3, copies)
    assert ours[2].is_contiguous()


def test_a_weight_may_move_before_the_backward_pass():
    with AsOnGpu():
        with pytest.raises(RuntimeError, match="aligned"):
            results(torch._grouped_mm, False, "gathered-again")
        ours = results(experts.grouped_mm, False, "gathered-again")
    torch.testing.assert_close(ours, results(looped, False))


@pytest.mark.parametrize("transposed", [False, True])
def test_widths_need_not_be_multiples_of_16_bytes(transposed):
    with AsOnGpu():
        ours = results(experts.grouped_mm, transposed, inputs=7, outputs=5)
    torch.testing.assert_close(ours, results(looped, transposed, inputs=7, outputs=5))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", CONFIGS)
def test_transformers_own_experts_train_from_a_flat_buffer(monkeypatch, family, checkpointing):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[family](), experts_implementation="grouped_mm").train()
    if checkpointing:
        model.activation_checkpointing_enable()
    flat, ids = copy.deepcopy(model), torch.randint(3, 101, (2, 9))
    for parameter in flat.parameters():
        parameter.data = in_flat_buffer(parameter)

    def step(trained):
        loss = trained(ids, labels=ids, use_cache=False).loss
        return loss, torch.autograd.grad(loss, list(trained.parameters()))

    monkeypatch.setattr(moe, "_grouped_mm", experts._stock_functions()[0])
    expected = step(model)
    if moe._can_use_grouped_mm(ids, next(flat.parameters()), ENDS):  # older releases loop instead, on CPUs
        with AsOnGpu(), pytest.raises(RuntimeError, match="aligned"):
            step(flat)
    experts.align_grouped_products.__wrapped__()
    with AsOnGpu():
        torch.testing.assert_close(step(flat), expected)


def test_a_compiled_model_gets_aligned_products_too(monkeypatch):
    monkeypatch.setattr(moe, "_grouped_mm", experts._stock_functions()[0])
    experts.align_grouped_products.__wrapped__()
    aligned_rows, addresses = experts._aligned_rows, []

    def noted(tensor):
        addresses.append(tensor.data_ptr() % 16)
        return aligned_rows(tensor)

    monkeypatch.setattr(experts, "_aligned_rows", noted)
    linear = torch.compile(lambda *operands: moe._grouped_linear(*operands, is_transposed=True), backend="eager")
    torch.testing.assert_close(results(linear, False, "weight"), results(looped, False))
    assert addresses.count(4) == 2


def test_under_tp_experts_and_their_adapters_train_from_a_flat_buffer():
    import peft

    from mnlaunch.training.model.tensor_parallel.experts import run_own

    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS["mixtral"](), experts_implementation="eager")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False))
    stock = model.model.layers[0].mlp.experts
    ours = copy.deepcopy(stock)
    run_own(ours, 0, 5)
    for parameter in ours.parameters():
        parameter.data = in_flat_buffer(parameter)
    hidden = torch.randn(9, model.config.hidden_size, requires_grad=True)
    weights, chosen = torch.rand(9, 5).topk(2)

    def step(module):
        outputs = module(hidden, chosen, weights)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        return outputs, torch.autograd.grad(outputs.square().sum(), [hidden, *trained])

    with AsOnGpu():
        found = step(ours)
    torch.testing.assert_close(found, step(stock), rtol=1e-4, atol=1e-4)  # PEFT multiplies in another order
