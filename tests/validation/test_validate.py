"""What the ranks would refuse is refused before the queue, by every command, and never planned."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.findings import UsageError
from mnlaunch.job.load import job_from, load_job
from mnlaunch.job.secrets import redact
from mnlaunch.validation.validate import job_findings

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 32}
LLAMA |= {"intermediate_size": 11008, "vocab_size": 32000}
MISTRAL3 = {"model_type": "mistral3", "text_config": {**LLAMA, "model_type": "mistral", "num_key_value_heads": 8}}
STABLELM = {**LLAMA, "model_type": "stablelm"}
GPT2 = {"model_type": "gpt2"}
FP8 = {**LLAMA, "model_type": "olmoe", "quantization_config": {"quant_method": "fp8"}}
GPTQ = {"quant_method": "gptq", "bits": 4}
MIXTRAL, GPT_OSS = {"model_type": "mixtral"}, {"model_type": "gpt_oss", "num_hidden_layers": 2}
LORA = {"use_peft": True, "lora_dropout": 0}
DORA = {"use_peft": True, "use_dora": True, "lora_target_modules": "all-linear"}
KTO = "from trl import KTOTrainer\n\nKTOTrainer(model_init=make).train()\n"


def command(folder, name, *flags, train=(), config=LLAMA, **sections):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    train = {"model_name_or_path": str(folder), "dataset_name": "someone/data", **dict(train)}
    job = {"slurm": {"nodes": 4, "gpus-per-node": 8}, "train": train, **sections}
    (folder / "job.yaml").write_text(json.dumps(job))
    return CliRunner().invoke(app, [name, str(folder / "job.yaml"), *flags], catch_exceptions=False)


def assert_refused(folder, code, words="", **job):
    for name, *flags in (["check"], ["generate", f"--out={folder}/out"], ["submit", "--dry-run"], ["run"], ["verify"]):
        result = command(folder, name, *flags, **job)
        assert result.exit_code and f"✗ {code}" in result.output and words in result.output, (name, result.output)


def planned(folder, *keys, **job):
    layouts = json.loads(command(folder, "plan", "--json", **job).stdout)["layouts"]
    return {tuple(layout[key] for key in keys) for layout in layouts}


@pytest.mark.parametrize(
    ("config", "train", "words"),
    [
        (STABLELM, {}, "no TP plan"),
        ({**LLAMA, "model_type": "phimoe"}, {}, "mixture of experts"),
        ({**GPT_OSS, "quantization_config": {"quant_method": "mxfp4"}}, {}, "quantized with mxfp4"),
        (FP8, {**LORA, "lora_target_modules": "o_proj"}, "bf16"),
        (MIXTRAL, {**LORA, "lora_target_modules": "q_proj", "load_in_4bit": True}, "dense decoder"),
        ({**MIXTRAL, "num_local_experts": 1}, {}, "only 1 expert"),
        (MIXTRAL, {**LORA, "lora_target_modules": "q_proj", "lora_modules_to_save": "experts"}, "lora_modules_to_save"),
        (GPT_OSS, {**LORA, "lora_target_parameters": ["down_proj_bias"]}, "down_proj_bias"),
        ({**LLAMA, "model_type": "my_own", "num_experts": 8}, {}, "mixture of experts"),
        ({**LLAMA, "quantization_config": {"quant_method": "awq"}}, {"use_peft": True}, "quantized with awq"),
        ({**LLAMA, "quantization_config": GPTQ}, {}, "plain LoRA"),
        ({**LLAMA, "quantization_config": {**GPTQ, "bits": 3}}, {"use_peft": True}, "2, 4 or 8 bits"),
        ({**LLAMA, "intermediate_size": 1000}, {"use_peft": True, "load_in_4bit": True}, "blocks of 64"),
        (GPT2, {"use_peft": True, "load_in_4bit": True}, "linear layers"),
        ({**LLAMA, "model_type": "cohere", "use_qk_norm": True}, {}, "q_norm"),
        ({"model_type": "llava", "text_config": STABLELM}, {}, "no TP plan"),
        (GPT2, DORA, "DoRA"),
        ({**LLAMA, "mlp_bias": True}, DORA, "mlp.down_proj"),
        (LLAMA, {"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}, "plain LoRA"),
        (LLAMA, {**LORA, "lora_target_parameters": ["mlp.up_proj.weight"]}, "lora_target_parameters"),
    ],
)
def test_a_model_that_cannot_be_split_gets_no_tp(tmp_path, config, train, words):
    assert_refused(tmp_path, "tp-unsupported", words, config=config, train=train, parallel={"tp": 2})
    assert planned(tmp_path, "tp", config=config, train=train, parallel={"tp": 2}) == {(1,)}
    assert words in command(tmp_path, "plan", config=config, train=train).output


@pytest.mark.parametrize(
    ("config", "train"),
    [
        (LLAMA, {"use_peft": True, "load_in_4bit": True}),
        ({**LLAMA, "quantization_config": GPTQ}, {"use_peft": True}),
        (LLAMA, DORA),
        (GPT2, {**DORA, "lora_target_modules": None}),
        ({**LLAMA, "model_type": "cohere"}, {}),
    ],
)
def test_their_neighbours_are_split(tmp_path, config, train):
    assert command(tmp_path, "check", config=config, train=train, parallel={"tp": 2}).output.endswith("no warnings.\n")
    assert (2,) in planned(tmp_path, "tp", config=config, train=train)


@pytest.mark.parametrize(
    ("config", "train"),
    [
        (GPT_OSS, {"lora_target_parameters": ["mlp.experts.down_proj", "mlp.router.weight"]}),
        (MIXTRAL, {"lora_target_modules": "all-linear"}),
        ({"model_type": "qwen3_moe", "num_experts": 128}, {"lora_target_modules": ["q_proj", "down_proj"]}),
    ],
)
def test_adapters_on_experts_are_split_and_take_no_dropout_or_dora(tmp_path, config, train):
    def codes(**more):
        job = {"config": config, "train": train | more, "parallel": {"tp": 2, "sequence_parallel": True}}
        findings = json.loads(command(tmp_path, "check", "--json", **job).stdout)["findings"]
        return {finding["code"] for finding in findings if finding["severity"] == "error"}

    assert codes(**LORA) == set()
    assert codes(use_peft=True) == {"contradiction"}
    assert codes(**LORA, lora_target_modules=None, lora_target_parameters=None) == {"missing-key"}
    assert "contradiction" in codes(**LORA, use_dora=True)


def test_too_few_heads_gets_the_largest_tp_that_works(tmp_path):
    assert_refused(tmp_path, "tp-unsupported", "parallel.tp to 8", config=GPT2, parallel={"tp": 16})


def test_only_a_tested_multimodal_model_gets_sequence_parallelism(tmp_path):
    parallel = {"tp": 2, "sequence_parallel": True}
    llava = {**MISTRAL3, "model_type": "llava"}
    assert_refused(tmp_path, "tp-unsupported", "sequence_parallel to false", config=llava, parallel=parallel)
    for config, expected in ((MISTRAL3, True), (llava, False)):
        # Sequences so long that splitting them wins wherever it is allowed. NEFTune rules out context parallelism.
        train = {"max_length": 1 << 17, "neftune_noise_alpha": 5}
        job = {"config": config, "train": train, "batch": {"global": 4}, "parallel": parallel}
        assert command(tmp_path, "plan", "--write", **job).exit_code == 0
        written = load_job(tmp_path / "job.yaml")
        assert (written.parallel.tp > 1, written.parallel.sequence_parallel) == (True, expected)
        assert CliRunner().invoke(app, ["check", written.file]).exit_code == 0


def test_plan_names_a_batch_that_only_a_refused_tp_could_take(tmp_path):
    result = command(tmp_path, "plan", config=STABLELM, parallel={"tp": 2}, batch={"global": 16})
    assert (result.exit_code, "use a multiple of 32" in result.output) == (1, True)


def test_a_script_with_model_init_gets_no_tp(tmp_path):
    script = tmp_path / "kto.py"
    script.write_text(KTO)
    assert_refused(tmp_path, "script-unsupported", f"{script}:3", script=str(script), parallel={"tp": 2})
    assert command(tmp_path, "check", script=str(script)).exit_code == 0
    assert planned(tmp_path, "tp", script=str(script)) == {(1,)}
    script.write_text(KTO.replace("model_init=make", ""))
    assert (2,) in planned(tmp_path, "tp", script=str(script))
    script.unlink()
    assert command(tmp_path, "check", script=str(script), parallel={"tp": 2}).output.endswith("no warnings.\n")
    assert "No layout has TP" in command(tmp_path, "plan", script=str(script), parallel={"tp": 2}).output


@pytest.mark.parametrize(
    "config", [{**LLAMA, "model_type": "my_own"}, {"model_type": "llava", "text_config": {**LLAMA, "model_type": "x"}}]
)
def test_an_unrecorded_type_is_left_to_the_ranks_and_never_planned_with_tp(tmp_path, config):
    result = command(tmp_path, "check", config=config, parallel={"tp": 2})
    assert (result.exit_code, "! tp-unchecked" in result.output) == (0, True)
    assert planned(tmp_path, "tp", config=config) == {(1,)}


def test_a_repositorys_own_code_is_not_the_recorded_one(tmp_path):
    config = {**LLAMA, "model_type": "glm4", "auto_map": {"AutoConfig": "configuration_glm4.Glm4Config"}}
    assert (2,) in planned(tmp_path, "tp", config=config)
    assert planned(tmp_path, "tp", config=config, train={"trust_remote_code": True}) == {(1,)}


@pytest.mark.parametrize(("config", "status"), [(STABLELM, 0), ({**GPT2, "n_head": 1}, 1)])
def test_the_record_only_warns_under_a_newer_transformers(tmp_path, monkeypatch, config, status):
    monkeypatch.setattr("mnlaunch.validation.model.recorded_version", lambda: "4.57.1")
    result = command(tmp_path, "check", config=config, parallel={"tp": 2})
    assert (result.exit_code, "tp-unsupported" in result.output) == (status, True)
    assert planned(tmp_path, "tp", config=config) == {(1,)}


@pytest.mark.parametrize(
    ("code", "job"),
    [
        ("unknown-key", {"deepspeed": {"zero_optimization": {"overlap_com": True}}}),
        ("invalid-value", {"train": {"use_peft": True, "lora_target_modules": ["q_proj", "lm_head"]}}),
        ("model-unsupported", {"config": {**LLAMA, "model_type": "bart"}}),
        ("syntax-error", {"config": '{"model_type": "llama",}'}),
    ],
)
def test_what_no_layout_trains_is_refused_by_plan_too(tmp_path, code, job):
    assert_refused(tmp_path, code, **job)
    result = command(tmp_path, "plan", **job)
    assert (result.exit_code, f"✗ {code}" in result.output) == (2, True)


def test_without_files_every_node_has_the_same_verdict(tmp_path):
    (tmp_path / "kto.py").write_text(KTO)
    command(tmp_path, "check", config=STABLELM, script=str(tmp_path / "kto.py"), parallel={"tp": 2})
    job = load_job(tmp_path / "job.yaml")
    assert [finding.code for finding in job_findings(job)] == ["tp-unsupported", "script-unsupported"]
    assert job_findings(job, files=False) == []


def test_it_needs_none_of_the_training_libraries(tmp_path):
    command(tmp_path, "check", config=STABLELM, parallel={"tp": 2})
    absent = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'trl', 'peft']))"
    code = f"{absent}; from mnlaunch.cli.app import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "check", tmp_path / "job.yaml"], capture_output=True, text=True
    )
    assert "✗ tp-unsupported" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("train", "code", "stages"),
    [
        ({"optim": "adafactor"}, "optimizer-unsupported", {0}),
        ({"use_peft": True, "load_in_8bit": True}, "tp-unsupported", {0, 1, 2, 3}),
        ({"use_peft": True, "lora_target_modules": ["embed_tokens"]}, "tp-unsupported", {0, 1, 2, 3}),
    ],
)
def test_what_cannot_be_split_is_refused_and_never_planned(tmp_path, train, code, stages):
    assert_refused(tmp_path, code, train=train, parallel={"tp": 2})
    assert planned(tmp_path, "tp", "zero_stage", train=train) == {(1, stage) for stage in stages}


def test_the_slurm_section_sizes_the_job_for_check_and_plan(tmp_path):
    assert "batch-indivisible" in command(tmp_path, "check", batch={"global": 8}).output
    assert "contradiction" in command(tmp_path, "check", train={"gradient_accumulation_steps": 2}).output
    best = json.loads(command(tmp_path, "plan", "--json").stdout)["recommended"]
    assert best["tp"] * best["dp"] == 32


def test_submit_refuses_both_overwrite_and_resume(tmp_path):
    result = command(tmp_path, "submit", "--dry-run", "--overwrite", "--resume")
    assert (result.exit_code, "exclude each other" in result.output) == (2, True)


@pytest.mark.parametrize(
    "section",
    [
        {"slurm": {"setup": ["export WANDB_API_KEY='0a1b2c'"]}},
        {"slurm": {"export": "ALL,AWS_SECRET_ACCESS_KEY=0a1b2c"}},
        {"env": {"WANDB_KEY": "0a1b2c"}},
        {"env": {"HF_TOKEN_2": "0a1b2c"}},
    ],
)
def test_a_secret_is_known_by_its_name(section):
    with pytest.raises(UsageError, match="secret-in-job") as refusal:
        job_from(section, trains=False)
    assert "0a1b2c" not in str(refusal.value)


def test_a_secret_that_is_only_referred_to_may_stay():
    line = 'export HF_TOKEN="$(cat ~/.token)" WANDB_API_KEY=$KEY NCCL_IB_PKEY=3 TOKENIZERS_PARALLELISM=false'
    assert job_from({"slurm": {"setup": [line]}}, trains=False).slurm["setup"] == [redact(line)] == [line]


@pytest.mark.parametrize(
    ("kernels", "train", "words"),
    [
        ("off", {"torch_compile": True}, "kernels: off"),
        (False, {"torch_compile_mode": "max-autotune"}, "kernels: off"),
        ("auto", {"use_liger_kernel": True, "liger_kernel_config": {"fused_linear_cross_entropy": True}}, "Liger"),
    ],
)
def test_kernels_that_cannot_work_under_tp_are_refused(tmp_path, kernels, train, words):
    assert_refused(tmp_path, "tp-unsupported", words, train=train, kernels=kernels, parallel={"tp": 2})
    assert command(tmp_path, "check", train=train, kernels=kernels).exit_code == 0


@pytest.mark.parametrize(("given", "meant"), [(True, "on"), (" ON", "on"), ("no", "off"), ("Auto", "auto")])
def test_kernels_is_read_however_yaml_spells_it(given, meant):
    assert job_from({"kernels": given}, trains=False).kernels == meant


def test_a_tower_that_bitsandbytes_cannot_quantize_by_rows_is_refused(tmp_path):
    config = {**MISTRAL3, "vision_config": {"intermediate_size": 4304}}
    train = {**LORA, "load_in_4bit": True}
    assert_refused(tmp_path, "tp-unsupported", "rows of 4304", config=config, train=train, parallel={"tp": 2})


@pytest.mark.parametrize("script", [None, "train.py"])
@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"accelerator_config": {"split_batches": True}}, "split_batches would divide"),
        ({"save_only_model": True, "load_best_model_at_end": True}, "save_only_model leaves those out"),
    ],
)
def test_options_that_would_depend_on_the_layout_are_refused(tmp_path, script, train, words):
    assert_refused(tmp_path, "contradiction", words, train=train, script=script)


def test_a_bad_value_for_one_of_our_variables_is_refused(tmp_path):
    assert_refused(tmp_path, "invalid-value", "MNLAUNCH_SAVES is 'sometimes'", env={"MNLAUNCH_SAVES": "sometimes"})


def test_use_kernels_is_not_taken_for_ligers_option(tmp_path):
    assert_refused(tmp_path, "unknown-key", "model_init_kwargs: {use_kernels: true}", train={"use_kernels": True})


def test_fp8_weights_are_not_trained_on_any_layout(tmp_path):
    assert_refused(tmp_path, "model-unsupported", "dequantize=True", config=FP8)
    dequantizing = {"model_init_kwargs": {"quantization_config": {"quant_method": "fp8", "dequantize": True}}}
    assert "model-unsupported" not in command(tmp_path, "check", config=FP8, train=dequantizing).output


def test_an_adapter_on_the_shared_expert_alone_may_have_dropout(tmp_path):
    def check(target):
        train = {"use_peft": True, "lora_dropout": 0.1, "lora_target_modules": target}
        return command(tmp_path, "check", config={"model_type": "glm4_moe"}, train=train, parallel={"tp": 2}).output

    assert "take no dropout" not in check("shared_experts.down_proj")
    assert "take no dropout" in check("down_proj")
