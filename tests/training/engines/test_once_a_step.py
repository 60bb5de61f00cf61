"""With room, weights are gathered and gradients reduced once a step. With or without it, the training is the same."""

from collections import Counter

import pytest

from mnlaunch.verify import tiny
from mnlaunch.verify.parity import read_metrics
from tests.support import experts, families
from tests.support.preferences import Preferences
from tests.support.workload import Workload

EVAL = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
NO_ROOM = {"MNLAUNCH_ONCE_A_STEP": "off"}
ROW_BY_ROW = {"micro": 1, "balance": "off"}  # 2 micro-batches a step at dp 4, and 4 at dp 2
# With so large a prefetch, ZeRO-3 gathers each layer as one.
BY_LAYER = {"zero_optimization": {"stage3_prefetch_bucket_size": 10**6, "stage3_max_reuse_distance": 0}}
ENGINES = {
    "zero3": {"engine": "deepspeed", "zero_stage": 3},
    "zero2": {"engine": "deepspeed", "zero_stage": 2},
    "fsdp2": {"engine": "fsdp2", "zero_stage": 3},
}


def train_and_count(argv):
    """Runs on each rank. Returns what each step gathers and reduces over the shard group, in copies of the weights."""
    import torch.distributed as dist
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves
    from transformers import TrainerCallback

    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    shard = trainer.mesh.shard
    shard_ranks = dist.get_process_group_ranks(shard.group or dist.group.WORLD)
    weights = sum(getattr(each, "ds_numel", each.numel()) for each in trainer.model.parameters())
    steps = []

    class Counting(TorchDispatchMode, TrainerCallback):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                self.count(operator.__name__, tree_leaves(args))
            return operator(*args, **kwargs or {})

        def count(self, name, arguments):
            group = dist.ProcessGroup.unbox(next(each for each in arguments if hasattr(each, "_type")))
            size = max((each.numel() for each in arguments if hasattr(each, "numel")), default=0)
            is_a_metric = size <= 8 * shard.size
            if dist.get_process_group_ranks(group) == shard_ranks and not is_a_metric:
                kind = "gather" if "gather" in name else "reduce"
                steps[-1][f"{kind}s"] += 1
                steps[-1][f"{kind}_copies"] += size / weights

        def on_step_begin(self, *args, **kwargs):
            steps.append(Counter())
            self.__enter__()

        def on_step_end(self, *args, **kwargs):
            self.__exit__(None, None, None)

    trainer.add_callback(Counting())
    trainer.train()
    trainer.save_model()
    return steps


def counted_run(pool, work, folder, **sections):
    """The counts of rank 0's second step, of a run that has matched one process."""
    steps = pool.run(work.data_of_job(folder, batch=ROW_BY_ROW, **sections), train_and_count)[0]
    work.assert_matches(folder / "out", **sections.get("train", {}))
    return Counter(steps[1])


@pytest.mark.parametrize(("engine", "tp"), [("zero3", 1), ("zero2", 2), ("fsdp2", 2)])
@pytest.mark.slow
def test_a_step_moves_the_weights_and_the_gradients_once(pool, workload, tmp_path, engine, tp):
    step = counted_run(pool, workload, tmp_path, parallel=ENGINES[engine] | {"tp": tp}, train=EVAL)
    assert step["gather_copies"] == pytest.approx(1, abs=0.05)
    assert step["reduce_copies"] == pytest.approx(1, abs=0.05)
    assert step["gathers"] + step["reduces"] <= 20, step


@pytest.mark.parametrize(
    ("engine", "tp", "deepspeed"),
    [
        pytest.param("zero3", 1, {}, id="zero3"),
        pytest.param("zero3", 2, BY_LAYER, id="zero3-by-layer"),
        pytest.param("zero2", 2, {}, id="zero2"),
        pytest.param("fsdp2", 2, {}, id="fsdp2"),
    ],
)
@pytest.mark.slow
def test_without_room_each_micro_batch_moves_them(pool, workload, tmp_path, engine, tp, deepspeed):
    parallel = ENGINES[engine] | {"tp": tp}
    step = counted_run(pool, workload, tmp_path, parallel=parallel, train=EVAL, env=NO_ROOM, deepspeed=deepspeed)
    micro_batches = 2 * tp
    assert step["reduce_copies"] == pytest.approx(micro_batches, rel=0.05)
    if engine != "zero2":
        assert step["gather_copies"] > micro_batches


@pytest.mark.slow
def test_a_jobs_own_limit_on_gathered_weights_wins(pool, workload, tmp_path):
    limits = {"zero_optimization": {"stage3_max_live_parameters": 1000, "stage3_max_reuse_distance": 0}}
    step = counted_run(pool, workload, tmp_path, deepspeed=limits)
    assert step["gather_copies"] > 3
    assert step["reduce_copies"] == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_zero3_gathers_frozen_weights_only_in_the_first_step(pool, tmp_path):
    work = families.workload_of("llama", tmp_path, **families.ALL_LINEAR)
    step = counted_run(pool, work, tmp_path)
    assert 0 < step["gather_copies"] == pytest.approx(step["reduce_copies"], rel=0.05)
    assert step["gather_copies"] < 0.5


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_the_reference_is_gathered_only_in_the_first_step(pool, tmp_path, engine):
    step = counted_run(pool, Preferences(tmp_path, rows=21, max_steps=3), tmp_path, parallel=ENGINES[engine])
    assert step["gather_copies"] == pytest.approx(1, abs=0.05)


WORKLOADS = {
    "tied-checkpointing": lambda folder: Workload(
        folder, tiny.llama(tie_word_embeddings=True), max_steps=3, activation_checkpointing=True
    ),
    "lora": lambda folder: families.workload_of("llama", folder, **families.ALL_LINEAR),
    "t5": lambda folder: families.workload_of("t5", folder),
    "experts": lambda folder: experts.workload_of("qwen3_moe", folder),
    "experts-lora": lambda folder: experts.workload_of("gpt_oss", folder, **experts.EXPERT_LORA),
    "dpo": lambda folder: Preferences(folder, rows=21, max_steps=3),
}


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_zero3_by_layer_matches_one_process(pool, tmp_path, name):
    work = WORKLOADS[name](tmp_path)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}, deepspeed=BY_LAYER))
    work.assert_matches(tmp_path / "out")


def train_with_a_weight_of_first_micro_batches(argv):
    """Runs on each rank. Only the first micro-batch of each step gives the final norm's weight a gradient."""
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    norm = trainer.model.model.norm
    forward = norm.forward

    def sometimes_unweighted(hidden):
        if not trainer.accelerator.sync_gradients:
            return forward(hidden)
        return hidden * (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    norm.forward = sometimes_unweighted
    trainer.train()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_gradient_that_the_last_micro_batch_lacks_is_reduced_too(pool, workload, tmp_path, engine):
    norms = {}
    for name, env in {"once": {}, "always": NO_ROOM}.items():
        parallel = ENGINES[engine] if name == "once" else ENGINES["fsdp2"] | {"zero_stage": 2}
        job = workload.data_of_job(tmp_path / name, parallel=parallel, batch=ROW_BY_ROW, env=env)
        job["train"]["max_steps"] = 2
        pool.run(job, train_with_a_weight_of_first_micro_batches)
        norms[name] = [line["grad_norm"] for line in read_metrics(tmp_path / name / "out")]
    assert norms["once"] == pytest.approx(norms["always"], rel=1e-5)


def first_moments(argv):
    """Runs on each rank. After one step, Adam's first moments are a multiple of this rank's part of the gradient."""
    import torch

    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    trainer.train()
    states = trainer.engine.optimizer.state.values()
    return torch.cat([state["exp_avg"].flatten() for state in states]).tolist()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_reducing_once_is_as_precise_in_bf16(pool, workload, tmp_path, engine):
    import torch

    def gradient(name, precision, env):
        sections = {"parallel": ENGINES[engine], "batch": ROW_BY_ROW | {"global": 44}, "precision": precision}
        train = {"max_steps": 1, "max_grad_norm": 0}
        job = workload.data_of_job(tmp_path / name, **sections, env=env, train=train)
        return torch.cat([torch.tensor(part) for part in pool.run(job, first_moments)])

    exact = gradient("exact", "fp32", {})
    errors = {}
    for name, env in {"once": {}, "always": NO_ROOM}.items():
        errors[name] = float((gradient(name, "bf16", env) - exact).norm() / exact.norm())
    print(errors)
    assert 0 < errors["once"] < 1.05 * errors["always"]
