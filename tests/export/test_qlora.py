"""A QLoRA adapter is merged into the weights that it was trained on, which are not those in the base's files."""

import peft
import pytest
import torch
import transformers as hf

from mnlaunch.training import sft
from tests.support import quantized
from tests.support.exports import export, load, logits
from tests.support.families import ALL_LINEAR
from tests.support.workload import Workload

pytestmark = pytest.mark.slow

NESTED_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def trained_logits(base, adapter, settings):
    """With the base as transformers quantizes and dequantizes it.

    bitsandbytes' own layers would round their inputs too: those of 8 bits always, and those of 4 bits in inference on a
    CPU with AVX-512.
    """
    config = hf.BitsAndBytesConfig(**settings)
    model = hf.AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    return logits(peft.PeftModel.from_pretrained(model.dequantize(torch.float32), adapter))


@pytest.mark.parametrize(
    ("flags", "settings"),
    [(["--load_in_4bit", "--use_bnb_nested_quant"], NESTED_NF4), (["--load_in_8bit"], {"load_in_8bit": True})],
    ids=["nf4", "int8"],
)
def test_from_one_process(tmp_path, data_cache, flags, settings):
    work, out = Workload(tmp_path, quantized.config()), tmp_path / "out"
    inputs = [f"--model_name_or_path={work.model}", f"--dataset_name={work.data}", f"--output_dir={out}"]
    options = ["--use_peft", "--max_steps=1", "--learning_rate=0.01", "--use_cpu=true", "--bf16=false"]
    sft.main([*inputs, *options, *flags])
    wanted = trained_logits(work.model, out, settings)

    export(out / "checkpoint-1", "--out", tmp_path / "merged")
    export(out, "--out", tmp_path / "unquantized", "--allow-other-base")

    torch.testing.assert_close(logits(load(tmp_path / "merged")), wanted, atol=1e-4, rtol=1e-4)
    assert (logits(load(tmp_path / "unquantized")) - wanted).abs().max() > 0.01
    assert "this one is not" in (tmp_path / "unquantized/README.md").read_text()


def test_from_tensor_parallel_ranks(pool, tmp_path, data_cache):
    train = {**ALL_LINEAR, "load_in_4bit": True, "use_bnb_nested_quant": True, "max_steps": 2}
    work = Workload(tmp_path, quantized.config(), **train)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2, "zero_stage": 1}))

    export(tmp_path / "out", "--out", tmp_path / "merged")

    wanted = trained_logits(work.model, tmp_path / "out", NESTED_NF4)
    torch.testing.assert_close(logits(load(tmp_path / "merged")), wanted, atol=1e-4, rtol=1e-4)
