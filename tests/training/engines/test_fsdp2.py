"""The FSDP2 engine trains what one stock process trains, on 2 hosts x 2 ranks."""

import json

import pytest

from mnlaunch.findings import Failure
from mnlaunch.verify import tiny
from mnlaunch.verify.parity import read_metrics, read_weights
from tests.support import experts, families, quantized
from tests.support.workload import Workload

EVAL = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}


def fsdp2(tp=1, stage=3, **more):
    return {"engine": "fsdp2", "tp": tp, "zero_stage": stage, **more}


def case(*values, marks=pytest.mark.sweep):
    return pytest.param(*values, marks=marks, id="-".join(map(_words, values)))


def _words(value):
    return "-".join(f"{key}={each}" for key, each in value.items() if key != "engine") if type(value) is dict else value


@pytest.mark.parametrize(
    "parallel",
    [
        case(fsdp2(2, 3), marks=()),
        case(fsdp2(1, 2, shard_nodes=1), marks=pytest.mark.slow),
        case(fsdp2(1, 3)),
        case(fsdp2(2, 2)),
        case(fsdp2(2, 3, shard_nodes=1)),  # one shard, in two replicas
        case(fsdp2(4, 3)),
        case(fsdp2(2, 3, offload="all")),
    ],
)
def test_layout_matches_one_process(pool, workload, tmp_path, parallel):
    job = workload.data_of_job(tmp_path, parallel=parallel, train=EVAL, batch={"micro": parallel["tp"]})
    pool.run(job)

    workload.assert_matches(tmp_path / "out", **EVAL)
    ours, stock = read_metrics(tmp_path / "out"), read_metrics(workload.reference(**EVAL))
    assert min(line["grad_norm"] for line in stock) > workload.train["max_grad_norm"], "clipping was not active"
    assert [line["num_tokens"] for line in ours] == [line["num_tokens"] for line in stock]
    for step in (2, 5):
        assert ours[step]["eval_loss"] == pytest.approx(stock[step]["eval_loss"], abs=1e-4)


WORKLOADS = {
    "tied": lambda folder: Workload(folder, tiny.llama(tie_word_embeddings=True), max_steps=4),
    "t5": lambda folder: families.workload_of("t5", folder),
    "t5-gated": lambda folder: families.workload_of("t5-gated", folder),
    "gpt2": lambda folder: families.workload_of("gpt2-small-vocabulary", folder),
    "experts": lambda folder: experts.workload_of("qwen3_moe", folder),
    "lora": lambda folder: families.workload_of("llama", folder, **families.ALL_LINEAR),
    "t5-lora": lambda folder: families.workload_of("t5", folder, **families.ALL_LINEAR),
    "experts-lora": lambda folder: experts.workload_of("gpt_oss", folder, **experts.EXPERT_LORA),
    "qlora": lambda folder: Workload(folder, quantized.config(), max_steps=3, load_in_4bit=True, **families.ALL_LINEAR),
    "no-clipping": lambda folder: Workload(folder, max_steps=3, max_grad_norm=0, activation_checkpointing=False),
}


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        case("t5", fsdp2(2), marks=pytest.mark.slow),
        case("experts", fsdp2(2, sequence_parallel=True), marks=pytest.mark.slow),
        *(case(name, fsdp2(1)) for name in ("tied", "t5", "gpt2", "experts", "lora")),
        *(case(name, fsdp2(2)) for name in ("tied", "t5-gated", "gpt2", "t5-lora", "experts-lora", "no-clipping")),
        case("qlora", fsdp2(2)),
        case("lora", fsdp2(2, sequence_parallel=True)),
    ],
)
def test_model_matches_one_process(pool, tmp_path, name, parallel):
    work = WORKLOADS[name](tmp_path)
    pool.run(work.data_of_job(tmp_path, parallel=parallel, batch={"micro": work.micro or parallel["tp"]}))
    work.assert_matches(tmp_path / "out")


# The limits are those of the same test under DeepSpeed.
@pytest.mark.parametrize(
    ("precision", "parallel"),
    [case("bf16", fsdp2(2), marks=pytest.mark.slow), case("bf16", fsdp2(1, 2, shard_nodes=1)), case("fp16", fsdp2(2))],
)
def test_16_bits_track_fp32(pool, workload, tmp_path, precision, parallel):
    pool.run(workload.data_of_job(tmp_path, parallel=parallel, precision=precision, batch={"micro": parallel["tp"]}))

    rounding, dtype = {"bf16": (2**-8, "bfloat16"), "fp16": (2**-11, "float16")}[precision]
    differences = workload.differences(tmp_path / "out")
    assert differences.loss < 2 * rounding * 5, differences
    assert differences.grad_norm < 8 * rounding, differences
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["dtype"], config["architectures"]) == (dtype, ["LlamaForCausalLM"])
    assert {str(tensor.dtype) for tensor in read_weights(tmp_path / "out").values()} == {f"torch.{dtype}"}


def train_after_a_scripts_own_doings(argv):
    """An Accelerator, a scalar weight, an optimizer and an evaluation, all before training. Returns the scalar."""
    import torch
    from accelerate import Accelerator
    from transformers import AutoModelForCausalLM, HfArgumentParser, TrainingArguments

    from mnlaunch.compat import cpu
    from mnlaunch.training.trainers.mixin import ParallelTrainer

    cpu.start_gloo()
    args, _ = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(argv, return_remaining_strings=True)
    Accelerator()
    model = AutoModelForCausalLM.from_config(tiny.llama())
    model.gain = torch.nn.Parameter(torch.ones(()))
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * model.gain)
    rows = [{"input_ids": [row + 5, 6, 7], "labels": [row + 5, 6, 7]} for row in range(16)]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    trainer = ParallelTrainer(model, args, None, rows, rows, optimizers=(optimizer, None))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2
    return trainer.engine.full_weights(model, keep=True)["gain"].tolist()


@pytest.mark.sweep
def test_what_a_script_does_before_training_holds(pool, workload, tmp_path):
    job = workload.data_of_job(tmp_path, parallel=fsdp2(1, 2), script="unused.py", train={"max_steps": 10})
    (gain,) = set(pool.run(job, train_after_a_scripts_own_doings))
    assert gain > 1


def train_from_a_high_scale(argv):
    from unittest import mock

    from mnlaunch.training import sft
    from mnlaunch.training.engines.fsdp2 import optimizer

    with mock.patch.object(optimizer, "FIRST_LOSS_SCALE", 2.0**21):
        trainer = sft.prepare(argv)
        trainer.train()
    return vars(trainer.engine.optimizer_summary())


@pytest.mark.sweep
def test_fp16_skips_steps_until_the_scale_fits(pool, workload, tmp_path):
    job = workload.data_of_job(tmp_path, parallel=fsdp2(2), precision="fp16", train={"max_steps": 10})
    manifests = pool.run(job, train_from_a_high_scale)

    norms = [line["grad_norm"] for line in read_metrics(tmp_path / "out")]
    assert norms[0] is None
    assert 0.5 < norms[-1] < 20
    skipped = norms.count(None)
    assert {(each["optimizer_steps"], each["loss_scale"]) for each in manifests} == {
        (10 - skipped, 2 ** (21 - skipped))
    }


def train_on_a_broken_model(argv):
    from unittest import mock

    from mnlaunch.training import sft
    from mnlaunch.training.engines.fsdp2 import optimizer

    trainer = sft.prepare(argv)
    trainer.model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * float("nan"))
    with mock.patch.object(optimizer, "FIRST_LOSS_SCALE", 2.0):
        trainer.train()


def test_fp16_stops_when_no_loss_scale_fits(pool, workload, tmp_path):
    with pytest.raises(Failure, match="even at a loss scale of 1"):
        pool.run(workload.data_of_job(tmp_path, parallel=fsdp2(1), precision="fp16"), train_on_a_broken_model)
