"""A user's unmodified script under TP trains correctly, or is stopped before step 1 at the line to change."""

import pytest

from mnlaunch.findings import Failure
from mnlaunch.verify.parity import read_metrics, read_weights
from tests.support.families import workload_of
from tests.support.preferences import Preferences
from tests.support.scripts import SCRIPTS, as_script


@pytest.mark.parametrize(("script", "tp", "stage"), [("trl_sft", 2, 3), ("hf_trainer", 2, 3), ("hf_trainer", 1, 2)])
def test_trains_correctly(pool, workload, tmp_path, script, tp, stage):
    path = str(SCRIPTS / f"{script}.py")
    job = workload.data_of_job(tmp_path, script=path, parallel={"tp": tp, "zero_stage": stage})
    pool.run(job, as_script, path=path)
    workload.assert_matches(tmp_path / "out")


@pytest.mark.slow
def test_a_t5_script_trains_correctly(pool, tmp_path):
    path, work = str(SCRIPTS / "hf_seq2seq.py"), workload_of("t5", tmp_path)
    pool.run(work.data_of_job(tmp_path, script=path, parallel={"tp": 2}), as_script, path=path)
    work.assert_matches(tmp_path / "out")


def run_trls_script(pool, work, folder, name, parallel, train):
    path = f"trl.scripts.{name}"
    pool.run(work.data_of_job(folder, script=path, parallel=parallel, train=train), as_script, path=path)
    return read_metrics(folder / "out")


@pytest.mark.slow
def test_a_dpo_script_trains_correctly(pool, preferences, tmp_path):
    run_trls_script(pool, preferences, tmp_path, "dpo", {"tp": 2}, {})
    preferences.assert_matches(tmp_path / "out")


@pytest.mark.slow
def test_a_dpo_script_with_its_own_models_trains_correctly(pool, preferences, tmp_path):
    path = str(SCRIPTS / "trl_dpo.py")
    job = preferences.data_of_job(tmp_path, script=path, parallel={"tp": 2, "zero_stage": 1})
    pool.run(job, as_script, path=path)
    preferences.assert_matches(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kto", "reward"])
def test_the_examples_for_pairs_learn_them_at_tp_1(pool, tmp_path, name):
    """Each step is an epoch, or for KTO's unpaired rows a half."""
    work = Preferences(tmp_path, rows=8, max_steps=4, warmup_steps=0)
    first, *_, last = run_trls_script(pool, work, tmp_path, name, {"zero_stage": 3}, {})
    assert last["loss"] < 0.95 * first["loss"]
    assert read_weights(tmp_path / "out").keys() >= {"model.norm.weight"}


@pytest.mark.slow
def test_the_grpo_example_trains_at_tp_1(pool, preferences, tmp_path):
    train = {"max_steps": 2, "warmup_steps": 0, "num_generations": 4, "max_completion_length": 16}
    train["reward_funcs"] = ["tests.support.rewards.share_of_sevens"]
    lines = run_trls_script(pool, preferences, tmp_path, "grpo", {"zero_stage": 2}, train)
    assert [0 < line["reward"] <= 1 and line["grad_norm"] > 0 for line in lines] == [True, True]
    before, after = (read_weights(folder)["lm_head.weight"] for folder in (preferences.model, tmp_path / "out"))
    assert before.shape == after.shape and not before.equal(after)


OWN_LOOP = """
import accelerate, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path)
accelerator = accelerate.Accelerator(mixed_precision="no")
accelerator.prepare(model, transformers.Adafactor(model.parameters()))  # here
trainer = SFTTrainer("""


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("args.gradient_accumulation_steps = 7\ntrainer = SFTTrainer(  # here", "gradient_accumulation_steps=7"),
        (OWN_LOOP, "outside a Trainer"),
    ],
    ids=["own-batch", "own-loop"],
)
def test_is_stopped_at_the_line(pool, workload, tmp_path, edit, message):
    path = tmp_path / "mine.py"
    path.write_text((SCRIPTS / "trl_sft.py").read_text().replace("trainer = SFTTrainer(", edit))
    with pytest.raises(Failure) as stop:
        pool.run(workload.data_of_job(tmp_path, script=str(path), parallel={"tp": 2}), as_script, path=str(path))

    (finding,) = stop.value.findings
    assert (finding.code, finding.file) == ("script-unsupported", str(path))
    assert message in finding.message
    assert path.read_text().splitlines()[finding.line - 1].endswith("# here")
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_model_init_is_stopped_under_fsdp2(pool, workload, tmp_path):
    path = tmp_path / "mine.py"
    script = (SCRIPTS / "hf_trainer.py").read_text()
    path.write_text(
        script.replace("Trainer(model,", "Trainer(None,").replace(", rows)", ", rows, model_init=lambda: model)")
    )
    job = workload.data_of_job(tmp_path, script=str(path), parallel={"engine": "fsdp2"})
    with pytest.raises(Failure, match="model_init makes a new model"):
        pool.run(job, as_script, path=str(path))
