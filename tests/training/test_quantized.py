"""LoRA on a quantized base under TP, against one stock process on the same quantized weights."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mnlaunch.findings import Failure
from mnlaunch.training.model.quantized.formats import FourBit, Gptq
from tests.support import quantized
from tests.support.families import ALL_LINEAR
from tests.support.interruptions import stop_after
from tests.support.workload import Workload

CPU = torch.device("cpu")
WEIGHT = torch.randn(32, 192, generator=torch.Generator().manual_seed(0))
WEIGHT[::5] = WEIGHT[::5].abs()  # whose zero points are 0
NF4 = {**ALL_LINEAR, "load_in_4bit": True, "use_bnb_nested_quant": True}
QUICK = {"rows": 21, "max_steps": 3}


def extents(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))


@given(extents(32), extents(192), st.sampled_from([2, 4, 8]), st.booleans(), st.integers(0, 1))
@settings(max_examples=40)
def test_a_gptq_shard_is_that_part_of_the_whole(outputs, inputs, bits, act_order, zero_offset):
    tensors, whole = quantized.gptq(WEIGHT, bits, 32, act_order, zero_offset)
    shard = Gptq(tensors, zero_offset, outputs, inputs, CPU)
    assert torch.equal(shard.dequantize(torch.float32), whole[outputs, inputs])


@given(extents(32), extents(192), st.sampled_from(["nf4", "fp4"]), st.booleans())
@settings(max_examples=40)
def test_a_four_bit_shard_is_that_part_of_what_bitsandbytes_gives(outputs, inputs, kind, nested):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(WEIGHT, blocksize=64, compress_statistics=nested, quant_type=kind)
    shard = FourBit(packed, state, outputs, inputs, CPU).bfloat16()  # as an engine casts the model
    assert torch.equal(shard.dequantize(torch.float32), dequantize_4bit(packed, state)[outputs, inputs])


def train_and_weigh(argv):
    """The bytes of the layers' base weights on this rank, and what the same shards would take in bf16."""
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    trainer.train()
    trainer.save_model()
    layers = [layer for layer in trainer.model.modules() if hasattr(layer, "quantized")]
    held = sum(buffer.untyped_storage().nbytes() for layer in layers for buffer in layer.quantized.buffers())
    assert not any("_proj.base_layer.weight" in name for name, _ in trainer.model.named_parameters())
    return held, sum(2 * layer.weight.numel() for layer in layers)


def assert_peft_loads(folder, base):
    import peft
    from transformers import AutoModelForCausalLM

    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, device_map="cpu"), folder)
    trained = [bool(value.any()) for name, value in model.named_parameters() if "lora_B" in name]
    assert len(trained) == 14 and all(trained)


SWEEP = pytest.mark.sweep
LAYOUTS = [
    pytest.param({"tp": 2}, id="zero3"),
    pytest.param({"tp": 2, "zero_stage": 1, "sequence_parallel": True}, id="zero1-sequence", marks=SWEEP),
    pytest.param({"tp": 4, "zero_stage": 2}, id="shared-kv-heads", marks=SWEEP),
]


@pytest.mark.parametrize("parallel", LAYOUTS)
@pytest.mark.slow
def test_qlora(pool, tmp_path, parallel):
    work = Workload(tmp_path, quantized.config(), **QUICK, **NF4)
    sizes = pool.run(work.data_of_job(tmp_path, parallel=parallel, batch={"micro": 4}), train_and_weigh)

    print(work.differences(tmp_path / "out"), sizes)
    work.assert_matches(tmp_path / "out")
    assert work.differences(tmp_path / "out", load_in_4bit=False).loss > 1e-3, "quantizing changed nothing"
    assert all(held < 0.33 * bf16 for held, bf16 in sizes)
    assert_peft_loads(tmp_path / "out", work.model)


@pytest.mark.parametrize("parallel", LAYOUTS)
@pytest.mark.slow
def test_gptq_with_act_order(pool, tmp_path, parallel):
    work = Workload(tmp_path, quantized.config(), **QUICK, **ALL_LINEAR)
    quantized.write_gptq(work.model, tmp_path / "gptq")
    train = {"model_name_or_path": str(tmp_path / "gptq")}
    sizes = pool.run(work.data_of_job(tmp_path, parallel=parallel, batch={"micro": 4}, train=train), train_and_weigh)

    print(work.differences(tmp_path / "out"), sizes)
    work.assert_matches(tmp_path / "out")
    assert all(held < 0.4 * bf16 for held, bf16 in sizes)  # its groups are of 32, where real ones are of 128
    assert_peft_loads(tmp_path / "out", work.model)


@pytest.mark.slow
def test_a_bitsandbytes_checkpoint_resumes_on_another_layout(pool, tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    work = Workload(tmp_path, quantized.config(), **QUICK, **ALL_LINEAR)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    stored = shutil.copytree(work.model, tmp_path / "nf4", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(work.model, quantization_config=nf4, device_map="cpu").save_pretrained(stored)
    train = {"model_name_or_path": str(stored), "save_steps": 2}

    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}, train=train), stop_after, step=2)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 4, "zero_stage": 1}, train=train))

    work.assert_matches(tmp_path / "out", model_name_or_path=str(stored))
    assert_peft_loads(tmp_path / "out", stored)


@pytest.mark.sweep
def test_bf16_tracks_fp32(pool, tmp_path):
    work = Workload(tmp_path, quantized.config(), **QUICK, **ALL_LINEAR)
    quantized.write_gptq(work.model, tmp_path / "gptq")
    train = {"model_name_or_path": str(tmp_path / "gptq")}
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}, precision="bf16", train=train))
    differences = work.differences(tmp_path / "out")
    assert differences.loss < 10 * 2**-8 and differences.grad_norm < 8 * 2**-8, differences


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"load_in_4bit": True}, "plain LoRA"),
        (NF4 | {"use_dora": True}, "plain LoRA"),
        (ALL_LINEAR | {"load_in_8bit": True}, "4-bit"),
        (NF4 | {"lora_target_modules": ["q_proj"], "lora_modules_to_save": ["down_proj"]}, "cannot be trained"),
    ],
    ids=["no-lora", "dora", "8-bit", "trained-copy"],
)
@pytest.mark.slow
def test_what_would_need_the_real_weights_is_refused(pool, tmp_path, options, reason):
    work = Workload(tmp_path, quantized.config(), **QUICK, **options)
    with pytest.raises(Failure, match=reason):
        pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}))
