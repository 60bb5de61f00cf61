"""A job's settings reach the trainer, whichever way they are given."""

import dataclasses
import json
import os
import shutil

import pytest
import yaml

from mnlaunch.configs.files import write_configs
from mnlaunch.configs.rank import RANK_FILE, RankConfig
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.training import sft
from mnlaunch.training.config_file import with_config_file
from mnlaunch.training.process import this_rank
from mnlaunch.training.trainers.dpo import DPOTrainer
from mnlaunch.training.trainers.trl_inputs import data_options


def flags_of(work, tmp_path):
    paths = {name: work.train[name] for name in ("model_name_or_path", "dataset_name")}
    options = {**paths, "output_dir": tmp_path / "out", "use_cpu": "true", "bf16": "false"}
    return [f"--{name}={value}" for name, value in options.items()]


def test_a_job_is_written_and_read_back(tmp_path):
    sections = {"parallel": {"tp": 2, "sequence_parallel": True, "mlp_tiles": 3}, "batch": {"global": 12, "micro": 2}}
    job = job_from({**sections, "kernels": "off"}, trains=False)
    write_configs(job, layout_of(job, 2, 2), tmp_path)
    assert RankConfig.read(tmp_path / RANK_FILE) == RankConfig(
        engine="deepspeed",
        tp=2,
        world_size=4,
        micro_batch=2,
        accumulation=3,
        sequence_parallel=True,
        mlp_tiles=3,
        kernels="off",
    )


@pytest.mark.parametrize(
    ("text", "code"), [(None, "path-missing"), ("{", "invalid-value"), ('{"tp": 0}', "invalid-value")]
)
def test_a_missing_or_damaged_file_is_named(tmp_path, text, code):
    if text:
        (tmp_path / RANK_FILE).write_text(text)
    with pytest.raises(Failure) as refusal:
        RankConfig.read(tmp_path / RANK_FILE)
    assert [(each.code, each.file) for each in refusal.value.findings] == [(code, str(tmp_path / RANK_FILE))]


@pytest.mark.parametrize("name", ["sequence_parallel", "debug_layers"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [("0", False), ("false", False), ("Off", False), ("no", False), ("", False), ("1", True), ("True", True)],
)
def test_a_switch_in_the_environment_means_what_it_says(name, text, expected):
    config = RankConfig().with_variables({f"MNLAUNCH_{name.upper()}": text})
    assert getattr(config, name) is expected


@pytest.mark.parametrize("variable", ["SEQUENCE_PARALLEL", "MLP_TILES", "KERNELS", "SAVES", "WORLD_SIZE"])
def test_a_variable_with_no_meaning_is_refused(variable):
    with pytest.raises(Failure, match=f"MNLAUNCH_{variable} is 'maybe'"):
        RankConfig().with_variables({f"MNLAUNCH_{variable}": "maybe"})


def test_the_job_comes_before_a_variable():
    config = RankConfig(kernels="off").with_variables({"MNLAUNCH_KERNELS": "on", "MNLAUNCH_SAVES": "blocking"})
    assert (config.kernels, config.saves) == ("off", "blocking")


def test_a_copy_of_the_arguments_keeps_the_settings(workload, tmp_path, monkeypatch):
    monkeypatch.setenv("MNLAUNCH_SEQUENCE_PARALLEL", "1")
    more = ["--mlp_tiles=3", "--sequence_parallel=false", "--dataset_accept=data-rows-dropped"]
    data, args, model = sft.parse_options([*flags_of(workload, tmp_path), *more])
    args = dataclasses.replace(args, learning_rate=0.5)
    trainer = sft.make_trainer(args, model, train_dataset=sft.load_splits(data, args)[0])

    config = trainer.rank_context.config
    assert (config.mlp_tiles, config.sequence_parallel, trainer.args.learning_rate) == (3, False, 0.5)
    assert data_options(trainer.args, trainer.method_spec)["dataset_accept"] == ["data-rows-dropped"]


@pytest.mark.parametrize("spelling", [["--config", "{}"], ["--config={}"]])
def test_a_config_file_chooses_the_method(preferences, tmp_path, spelling):
    recipe = {"method": "dpo", "learning_rate": "2e-5", "save_strategy": False, "max_seq_length": 31, "seed": 1}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    config = [word.format(tmp_path / "recipe.yaml") for word in spelling]
    data, args, model = sft.parse_options(["--seed=7", *config, *flags_of(preferences, tmp_path)])
    args = dataclasses.replace(args)

    trainer = sft.make_trainer(args, model, train_dataset=sft.load_splits(data, args)[0])
    assert type(trainer) is DPOTrainer
    assert (args.learning_rate, args.save_strategy, args.max_length, args.seed) == (2e-5, "no", 31, 7)
    assert "chosen_ids" in trainer.train_dataset.column_names


def test_a_config_file_sets_variables_and_keeps_text(tmp_path, monkeypatch):
    monkeypatch.setenv("A_VARIABLE", "before")
    text = "env: {A_VARIABLE: 1}\r\nrun_name: 2025-01-31\r\nreport_to: [wandb]\r\nmax_seq_length: null\r\n"
    (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8-sig")
    flags = with_config_file(["--config", str(tmp_path / "recipe.yaml")])
    assert flags == ["--run_name=2025-01-31", '--report_to=["wandb"]', "--max_length=null"]
    assert os.environ["A_VARIABLE"] == "1"


@pytest.mark.parametrize("text", [None, "", "- a", "a: [", "env: 3"])
def test_a_bad_config_file_is_named(tmp_path, text):
    if text is not None:
        (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(Failure, match=r"recipe\.yaml"):
        with_config_file(["--config", str(tmp_path / "recipe.yaml")])


def test_generated_files_that_disagree_are_refused(workload, tmp_path):
    this_rank.job_config = RankConfig(engine="deepspeed", tp=2)
    with pytest.raises(Failure, match=r"rank\.json asks for deepspeed at tp 2, but the launch gives no engine"):
        sft.prepare(flags_of(workload, tmp_path))


def test_the_shards_version_of_a_checkpoint_is_compared(pool, workload, tmp_path):
    from tests.support.interruptions import stop_after

    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, train={"save_steps": 3})
    pool.run(job, stop_after, step=3)
    path = tmp_path / "out/checkpoint-3/mnlaunch.json"
    manifest = json.loads(path.read_text())

    path.write_text(json.dumps(manifest | {"shards": manifest["shards"] + 1}))
    with pytest.raises(Failure, match="written by a newer mnlaunch"):
        pool.run(job)

    path.write_text(json.dumps(manifest))
    pool.run(job, train_as_a_later_release)
    assert "Resharding" in pool.log
    workload.assert_matches(tmp_path / "out")


def train_as_a_later_release(argv):
    from unittest import mock

    from mnlaunch.training.checkpoint import resuming
    from tests.support.pool_rank import train

    with mock.patch.object(resuming, "SHARDS_VERSION", resuming.SHARDS_VERSION + 1):
        train(argv)


def test_the_tokenizer_comes_from_the_models_subfolder(workload, tmp_path):
    shutil.copytree(workload.model, tmp_path / "repository/inner")
    shutil.copy(workload.model / "config.json", tmp_path / "repository")  # TRL looks there for the model's class
    location = [f"--model_name_or_path={tmp_path}/repository", '--model_init_kwargs={"subfolder": "inner"}']
    trainer = sft.prepare([*flags_of(workload, tmp_path), *location])
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]).startswith("w")
