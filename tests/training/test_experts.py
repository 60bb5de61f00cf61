"""Mixtures of experts under TP, against one stock process that has the same micro-batch."""

import itertools

import pytest
import torch
import transformers as hf

from mnlaunch.findings import Failure
from mnlaunch.verify import tiny
from mnlaunch.verify.parity import Differences, read_metrics, read_weights, train_stock
from mnlaunch.verify.shrinking import shrink
from tests.support.experts import ATTENTION_LORA, CONFIGS, EXPERT_LORA, SIZES, cases, starve, workload_of
from tests.support.families import ALL_LINEAR
from tests.support.interruptions import stop_after
from tests.support.workload import GLOBAL_BATCH

ADAPTERS = {"full": {}, "attention": ATTENTION_LORA, "experts": EXPERT_LORA, "all": ALL_LINEAR}
ADAPTERS["router"] = {**EXPERT_LORA, "lora_target_parameters": ["router.weight", "down_proj"], "lora_r": 3}
ADAPTERS["saved"] = {**ATTENTION_LORA, "lora_modules_to_save": ["gate"]}


def layout(tp, stage, sequence_parallel=False):
    return {"tp": tp, "zero_stage": stage, "sequence_parallel": sequence_parallel}


def assert_loads(output, adapted):
    import peft

    if adapted:
        weights = dict(peft.AutoPeftModelForCausalLM.from_pretrained(output).named_parameters())
        trained = {name: bool(value.any()) for name, value in weights.items() if "lora_B" in name}
        assert trained
        assert all(trained.values()), trained
    else:
        _, report = hf.AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
        assert not any(report.values()), report


@pytest.mark.parametrize(
    ("family", "tp", "stage", "sequence_parallel", "adapter"),
    cases(
        [("qwen3_moe", 2, 3, True, "full"), ("gpt_oss", 2, 3, False, "experts")],
        [
            *itertools.product(CONFIGS, [2], [1, 3], [False, True], ["full", "experts"]),
            *itertools.product(CONFIGS, [2], [3], [False], ["attention"]),
            ("mixtral", 2, 3, True, "all"),
            ("qwen3_moe", 2, 1, False, "all"),
            ("gpt_oss", 2, 3, True, "router"),
            ("mixtral", 2, 3, False, "saved"),
            ("gpt_oss", 4, 3, True, "full"),
            ("gpt_oss", 4, 2, False, "experts"),
            ("mixtral", 2, 0, False, "full"),
            ("qwen3_moe", 1, 3, False, "full"),
            ("gpt_oss", 1, 3, False, "experts"),
        ],
    ),
)
def test_matches_one_process(pool, tmp_path, family, tp, stage, sequence_parallel, adapter):
    work = workload_of(family, tmp_path, **ADAPTERS[adapter])
    pool.run(work.data_of_job(tmp_path, parallel=layout(tp, stage, sequence_parallel)))

    work.assert_matches(tmp_path / "out")
    assert_loads(tmp_path / "out", adapted=adapter != "full")
    full_steps = [read_metrics(output)[:2] for output in (tmp_path / "out", work.reference())]
    for ours, theirs in zip(*full_steps, strict=True):
        assert ours["aux_loss"] == pytest.approx(theirs["aux_loss"], abs=1e-4)
    assert read_metrics(tmp_path / "out")[-1]["num_tokens"] == read_metrics(work.reference())[-1]["num_tokens"]


@pytest.mark.parametrize(
    ("family", "config", "options"),
    cases(
        [],
        [
            ("qwen3_moe", "plain", "packing"),
            ("gpt_oss", "plain", "no-checkpointing"),
            ("mixtral", "plain", "no-auxiliary-loss"),
            ("mixtral", "unaligned", "no-checkpointing"),
            ("qwen3_moe", "even", "debug"),
        ],
    ),
)
def test_options(pool, tmp_path, family, config, options):
    changes = {"plain": {}, "unaligned": {"intermediate_size": 7}, "even": {"num_local_experts": 8}}[config]
    train = {
        "packing": {"packing": True, "max_length": 31},
        "no-checkpointing": {"activation_checkpointing": False},
        "no-auxiliary-loss": {"router_aux_loss_coef": 0.0, "eval_strategy": "steps", "eval_steps": 4},
    }.get(options, {})
    work = workload_of(family, tmp_path, changes, **train)
    env = {"MNLAUNCH_DEBUG_LAYERS": "1"} if options == "debug" else {}
    pool.run(work.data_of_job(tmp_path, parallel=layout(2, 3, options != "debug"), env=env))
    # The stock grouped product refuses the unaligned width.
    eager = {"model_init_kwargs": {"experts_implementation": "eager"}}
    work.assert_matches(tmp_path / "out", **eager)
    ours, theirs = (read_metrics(output)[-1] for output in (tmp_path / "out", work.reference(**eager)))
    assert ours.get("eval_loss", 0) == pytest.approx(theirs.get("eval_loss", 0), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "stage", "adapter", "idle"),
    cases(
        [("mixtral", 3, "full", (3, 4))],
        [
            *itertools.product(CONFIGS, [1, 3], ["full"], [(3, 4)]),
            *itertools.product(CONFIGS, [3], ["full"], [(1,)]),
            ("gpt_oss", 3, "experts", (0, 1, 2)),
            ("qwen3_moe", 1, "experts", (3, 4)),
        ],
    ),
)
def test_experts_and_ranks_without_tokens(pool, tmp_path, family, stage, adapter, idle):
    """Rank 0 has the experts 0 to 2, and rank 1 has 3 and 4."""
    work = workload_of(family, tmp_path, **ADAPTERS[adapter])
    starve(work, list(idle))
    pool.run(work.data_of_job(tmp_path, parallel=layout(2, stage, sequence_parallel=stage == 3)))

    work.assert_matches(tmp_path / "out")
    for line in read_metrics(tmp_path / "out"):
        assert line["experts_idle"] >= len(idle) / 5 - 1e-9
        assert line["expert_load_min"] == 0
        assert len(idle) == 1 or line["expert_rank_load_max"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("family", "adapter", "layouts"),
    cases(
        [("gpt_oss", "full", ((2, 3), (4, 1)))],
        [
            ("qwen3_moe", "full", ((2, 1), (1, 3), (2, 3))),
            ("mixtral", "full", ((2, 3), (2, 3), (1, 1))),
            ("qwen3_moe", "experts", ((2, 3), (4, 1), (2, 3))),
            ("gpt_oss", "experts", ((1, 1), (2, 3), (2, 0))),
        ],
    ),
)
def test_resumes_on_another_layout(pool, tmp_path, family, adapter, layouts):
    work = workload_of(family, tmp_path, save_steps=1, **ADAPTERS[adapter])
    jobs = [work.data_of_job(tmp_path, parallel=layout(*each)) for each in layouts]
    for step, job in enumerate(jobs[:-1], 1):
        pool.run(job, stop_after, step=step)
    pool.run(jobs[-1])

    assert f"checkpoint-{len(jobs) - 1}, at step" in pool.log
    work.assert_matches(tmp_path / "out")
    assert_loads(tmp_path / "out", adapted=adapter != "full")


def with_planted(argv, fault):
    from unittest import mock

    from mnlaunch.training.model.tensor_parallel import collectives
    from tests.support.pool_rank import train

    def every_rank_adds_the_auxiliary_gradient(logits, tokens, group):
        return collectives.enter(logits, group, tokens)

    with mock.patch.object(
        collectives, "gather", every_rank_adds_the_auxiliary_gradient if fault else collectives.gather
    ):
        train(argv)


@pytest.mark.parametrize(("family", "fault"), [*((family, False) for family in CONFIGS), ("mixtral", True)])
@pytest.mark.sweep
def test_verify_on_the_published_sizes(pool, tmp_path, family, fault):
    from mnlaunch.job.load import job_from
    from mnlaunch.verify.trial import Trial

    hf.AutoConfig.for_model(family).save_pretrained(tmp_path / "config-only")
    train = {"model_name_or_path": str(tmp_path / "config-only"), "dataset_name": "unused.jsonl"}
    job = {"cluster": {"nodes": 4, "procs_per_node": 8}, "parallel": {"tp": 2}, "train": train}
    job["train"] |= {"router_aux_loss_coef": 0.1} if fault else {}
    trial = Trial.of(job_from(job), tmp_path)
    trial.train_reference()
    pool.run(trial.job | {"cluster": {"device": "cpu"}}, with_planted, fault=fault)
    differences, findings = trial.compare()
    assert bool(findings) == fault, differences


def train_and_describe(argv):
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    block, inputs = trainer.model.model.layers[0].mlp, []
    block.experts.register_forward_pre_hook(lambda _, arguments: inputs.append(float(arguments[0].float().sum())))
    trainer.train()
    return {"experts": block.experts.down_proj.ds_shape[0], "inputs": inputs}


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.sweep
def test_in_bf16_peers_hold_their_own_experts_and_draw_the_same_jitter(pool, tmp_path, sequence_parallel):
    work = workload_of("mixtral", tmp_path, {"router_jitter_noise": 0.01}, max_steps=1)
    job = work.data_of_job(tmp_path, parallel=layout(2, 3, sequence_parallel), precision="bf16")
    ranks = pool.run(job, train_and_describe)

    assert [rank["experts"] for rank in ranks] == [3, 2, 3, 2]
    assert ranks[0]["inputs"] == ranks[1]["inputs"] != ranks[2]["inputs"]
    (ours,), (theirs,) = read_metrics(tmp_path / "out"), read_metrics(work.reference())
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=0.04)


@pytest.mark.parametrize(
    ("config", "tp", "reason"),
    [
        (lambda: hf.PhimoeConfig(**SIZES), 2, "of those TP splits deepseek_v3, glm4_moe, gpt_oss"),
        (lambda: CONFIGS["mixtral"](num_local_experts=3), 4, "only 3 experts"),
    ],
    ids=["another-family", "too-few-experts"],
)
def test_refused_before_the_queue_and_by_the_ranks(tmp_path, config, tp, reason):
    from mnlaunch.families.config import read_config
    from mnlaunch.job.layout import Layout
    from mnlaunch.job.load import job_from
    from mnlaunch.training.model.loading import skeleton_of
    from mnlaunch.training.model.tensor_parallel.plan import plan_split
    from mnlaunch.validation.model import tp_findings

    config().save_pretrained(tmp_path)
    job = job_from({"parallel": {"tp": tp}}, trains=False)
    (early,) = tp_findings(job, read_config(tmp_path))
    with pytest.raises(Failure) as late:
        plan_split(skeleton_of(config(), {}), Layout(1, tp, tp), False)
    assert reason in early.message
    assert early.message == late.value.findings[0].message


def test_the_auxiliary_loss_depends_on_the_micro_batch_in_the_stock_trainer_too(tmp_path):
    """So the reference of these tests, and of `verify`, takes the layout's micro-batch."""
    work = workload_of("mixtral", tmp_path, max_steps=1)
    train_stock(work.train, GLOBAL_BATCH, tmp_path / "whole")
    assert "loss" in Differences.between(tmp_path / "whole", work.reference()).beyond_limits()


@pytest.mark.parametrize("family", CONFIGS)
def test_loading_copies_no_expert_until_a_rank_reads_its_own(tmp_path, family):
    import psutil

    from mnlaunch.job.layout import Layout
    from mnlaunch.training.mesh import Mesh
    from mnlaunch.training.model.loading import load_mapped, skeleton_of
    from mnlaunch.training.model.tensor_parallel.experts import expert_splits, read_shard
    from mnlaunch.training.model.tensor_parallel.splits import mark_shard

    config = CONFIGS[family]()
    tiny.write_model(config, tmp_path)
    whole = hf.AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[-1].mlp.experts
    model = load_mapped(str(tmp_path), {}, skeleton_of(config, {}))

    maps = [each.addr for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith(str(tmp_path))]
    spans = [range(*(int(end, 16) for end in span.split("-"))) for span in maps]
    for name, parameter in model.named_parameters():
        stored = [matrix for expert in getattr(parameter, "unfused", [[parameter]]) for matrix in expert]
        assert all(any(matrix.data_ptr() in span for span in spans) for matrix in stored), name
        assert not hasattr(parameter, "unfused") or parameter.untyped_storage().nbytes() == 4
    splits = expert_splits(model.model.layers[-1].mlp.experts, (3, 2))
    for (parameter, split), expected in zip(splits, whole.parameters(), strict=True):
        parameter.data = split.take(parameter.data, 1)
        mark_shard(parameter, split, Mesh(torch.device("cpu"), Layout(1, 2, 2), rank=1))
        assert torch.equal(read_shard(parameter), expected[3:])


def test_a_registered_conversion_cannot_be_taken_back(monkeypatch):
    """So `experts_left_unfused` patches instead. With the stock mapping restored, remote code is still converted."""
    from transformers import conversion_mapping as mappings

    def conversions():
        return mappings.get_model_conversion_mapping(model, add_legacy=False)

    with torch.device("meta"):
        model = hf.MixtralModel(CONFIGS["mixtral"]())
    monkeypatch.setattr(hf.MixtralModel, "is_custom_code", lambda *_: True)
    monkeypatch.setattr(mappings, "USER_REGISTERED_MAPPINGS", set())
    assert not conversions()
    stock = mappings.get_checkpoint_conversion_mapping("mixtral")
    mappings.register_checkpoint_conversion_mapping("mixtral", stock, overwrite=True)
    assert conversions()


def test_a_checkpoint_that_lacks_an_expert_does_not_load(tmp_path):
    from safetensors.torch import save_file

    from mnlaunch.training.model.loading import load_mapped, skeleton_of

    config = CONFIGS["mixtral"]()
    tiny.write_model(config, tmp_path)
    weights = {name: value.clone() for name, value in read_weights(tmp_path).items() if ".experts.2.w3" not in name}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="conversion"):
        load_mapped(str(tmp_path), {}, skeleton_of(config, {}))


def test_the_load_counts_tokens_and_not_padding():
    from mnlaunch.job.layout import Layout
    from mnlaunch.training.mesh import Mesh
    from mnlaunch.training.monitoring.expert_load import ExpertLoad

    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS["gpt_oss"]())
    load = ExpertLoad(model, Mesh(torch.device("cpu"), Layout(1, 2, 2)))
    batch = {"input_ids": torch.randint(101, (2, 9)), "attention_mask": torch.tensor([[1] * 9, [1] * 3 + [0] * 6])}
    model(torch.randint(101, (2, 9)))  # as an evaluation would
    with load.counting(batch):
        logits = model(**batch, output_router_logits=True).router_logits

    chosen = [layer[:12].topk(2).indices.flatten() for layer in logits]
    counts = torch.stack([layer.bincount(minlength=5) for layer in chosen])
    busiest_rank = max(counts[:, :3].sum(1).max(), counts[:, 3:].sum(1).max())
    expected = {"expert_load_max": counts.max() / 4.8, "expert_load_min": counts.min() / 4.8}
    expected |= {"experts_idle": (counts == 0).sum() / 10, "expert_rank_load_max": busiest_rank / 12}
    assert load.report() == pytest.approx({name: float(value) for name, value in expected.items()})
    assert load.report() == {}


@pytest.mark.parametrize(
    ("original", "tp", "experts"),
    [
        (lambda: hf.Qwen3MoeConfig(mlp_only_layers=[7]), 3, 8),
        (lambda: hf.Qwen3MoeConfig(num_experts=127), 2, 7),
        (hf.MixtralConfig, 3, 8),
        (hf.GptOssConfig, 8, 16),
    ],
)
def test_verify_shrinks_the_experts_and_keeps_their_remainder(original, tp, experts):
    small = shrink(original(), tp)
    assert small.num_local_experts == experts
    assert experts % tp == original().num_local_experts % tp
    model = hf.AutoModelForCausalLM.from_config(small)
    assert model(torch.ones(1, 3, dtype=torch.long), output_router_logits=True).aux_loss > 0
    assert hasattr(model.model.layers[0].mlp, "experts") != bool(getattr(original(), "mlp_only_layers", None))


@pytest.mark.sweep
def test_a_streams_short_last_step_has_all_of_its_routers_loss(pool, tmp_path):
    """Of 17 rows, the third step has one: the other DP rank has only a padding sample."""
    from tests.support.experts import CONFIGS
    from tests.support.workload import Workload

    work = Workload(tmp_path, CONFIGS["mixtral"](), "ids", 17, 2, max_steps=3, dataset_streaming=True)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}))
    work.assert_matches(tmp_path / "out")
