"""An option that does nothing without another is an error, in a job, among a plain launch's flags, and in a script."""

import pytest

from mnlaunch.findings import Failure, UsageError
from mnlaunch.job import train
from mnlaunch.job.load import job_from
from mnlaunch.validation import option_rules
from mnlaunch.validation.validate import job_findings

STEPS = {"eval_strategy": "steps"}
# Options that are an error alone, and what they lack.
NEEDS = [
    ({"lora_r": 8, "lora_alpha": 16}, {"use_peft": True}),
    ({"use_dora": True, "use_peft": False}, {"use_peft": True}),
    ({"use_peft": True, "bnb_4bit_quant_type": "fp4"}, {"load_in_4bit": True}),
    ({"warmup_steps": 10, "lr_scheduler_type": "constant"}, {"lr_scheduler_type": "constant_with_warmup"}),
    ({"lr_scheduler_kwargs": {"min_lr": 1e-6}}, {"lr_scheduler_type": "cosine_with_min_lr"}),
    ({"lr_scheduler_type": "warmup_stable_decay"}, {"lr_scheduler_kwargs": {"num_decay_steps": 5}}),
    ({"lr_scheduler_type": "reduce_lr_on_plateau"}, STEPS),
    ({"optim_args": "momentum=0.9"}, {"optim": "sgd"}),
    ({"liger_kernel_config": {"rope": False}}, {"use_liger_kernel": True}),
    ({"length_column_name": "size"}, {"train_sampling_strategy": "group_by_length"}),
    ({"train_sampling_strategy": "group_by_length", "dataset_streaming": True}, {"dataset_streaming": False}),
    ({"dataloader_prefetch_factor": 4}, {"dataloader_num_workers": 2}),
    ({"eval_steps": 100}, STEPS),
    ({"do_eval": True}, {"eval_strategy": "epoch"}),
    ({"load_best_model_at_end": True, "save_strategy": "no"}, STEPS | {"save_strategy": "steps"}),
    ({"load_best_model_at_end": True, "eval_strategy": "epoch"}, {"save_strategy": "epoch"}),
    (STEPS | {"save_strategy": "best"}, {"metric_for_best_model": "loss"}),
    ({"hub_model_id": "me/model"}, {"push_to_hub": True}),
    ({"trackio_space_id": "me/space"}, {"report_to": ["trackio"]}),
    ({"packing_strategy": "wrapped"}, {"packing": True}),
    ({"label_smoothing_factor": 0.1, "loss_type": "dft"}, {"loss_type": "nll"}),
    ({"discopop_tau": 0.1}, {"loss_type": ["sigmoid", "discopop"]}),
    ({"label_smoothing": 0.1}, {"loss_type": "robust"}),
    ({"f_alpha_divergence_coef": 0.3}, {"f_divergence_type": "alpha_divergence"}),
    ({"ref_model_sync_steps": 5}, {"sync_ref_model": True}),
    ({"precompute_ref_batch_size": 4}, {"precompute_ref_log_probs": True}),
]


def findings_of(options, **sections):
    method = "sft" if options.keys() <= train.options("sft").keys() else "dpo"
    options = {"model_name_or_path": "a/b", "dataset_name": "c/d", **options}
    findings = job_findings(job_from({"method": method, "train": options, "parallel": {"tp": 1}, **sections}))
    return [(finding.severity, finding.code) for finding in findings]


@pytest.mark.parametrize(("options", "needed"), NEEDS, ids=["+".join(options) for options, _ in NEEDS])
def test_an_option_is_an_error_without_what_it_needs(options, needed):
    assert findings_of(options) == [("error", "missing-key")]
    assert findings_of(options | needed) == []


def test_every_rule_names_real_options():
    needs = {need for method in option_rules.METHOD_NEEDS for need in option_rules.built_in_needs(method)}
    names = {name for need in needs for name in need.options} | {each.option for each in option_rules.REFUSALS}
    assert names <= train.options().keys()


def test_a_schedule_that_is_turned_off_on_purpose_is_a_warning_and_an_unused_switch_is_nothing():
    assert findings_of({"eval_strategy": "no", "eval_steps": 100}) == [("warning", "missing-key")]
    assert findings_of({"use_dora": False, "lora_dropout": 0, "lora_target_modules": None}) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from trl import (\n    SFTTrainer,\n    get_peft_config,\n)\n", [("error", "missing-key")]),
        ("from trl import get_peft_config\nmodel_args.use_peft = True\n", []),
        ("parser.add_argument('--lora_r')\n", []),
    ],
    ids=["trls-options", "set-in-code", "its-own-flags"],
)
def test_a_script_may_mean_something_else_by_the_same_names(tmp_path, source, expected):
    (tmp_path / "train.py").write_text(source)
    assert findings_of({"lora_r": 8, "eval_steps": 5}, script=str(tmp_path / "train.py")) == expected


def test_trls_own_scripts_are_judged_like_the_built_in_trainers():
    assert ("error", "missing-key") in findings_of({"lora_r": 8}, script="trl.scripts.grpo")


@pytest.mark.parametrize(
    "config", ['{"use_seedable_sampler": false}', {"gradient_accumulation_kwargs": {"num_steps": 2}}]
)
def test_accelerator_config_is_read_as_a_mapping_or_as_json(config):
    assert findings_of({"accelerator_config": config}) == [("error", "contradiction")]


def test_a_plain_launch_is_refused_too(tmp_path):
    from mnlaunch.training.options import parse_flags

    flags = [f"--output_dir={tmp_path}", "--bf16=false", "--lora-r", "16"]  # the default, but it was asked for
    with pytest.raises(UsageError, match="lora_r does nothing without use_peft"):
        parse_flags(flags)
    assert parse_flags([*flags, "--use_peft"]).model.lora_r == 16


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"average_tokens_across_devices": False}, "average_tokens_across_devices"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"packing_strategy": "wrapped"}, "packing_strategy does nothing"),
    ],
)
def test_values_in_a_scripts_code_stop_it_at_its_line(tmp_path, options, words):
    import trl

    from mnlaunch.training import option_checks
    from mnlaunch.training.process import this_rank

    this_rank.script = __file__
    with pytest.raises(Failure, match=words) as stop:
        option_checks.check_arguments(trl.SFTConfig(tmp_path, bf16=False, **options))
    assert stop.value.findings[0].file == __file__


def test_a_script_keeps_its_own_fields_and_is_only_warned_of_what_it_may_read_itself(tmp_path, caplog):
    import dataclasses

    import transformers

    from mnlaunch.training import option_checks
    from mnlaunch.training.process import this_rank

    own_fields = [("lora_r", int, 8), ("packing_strategy", str, "mine")]
    arguments = dataclasses.make_dataclass("Mine", own_fields, bases=(transformers.TrainingArguments,))
    this_rank.script = __file__
    option_checks.check_arguments(arguments(str(tmp_path), lora_r=4, eval_steps=5))
    assert [record.message.split("\n")[1].strip() for record in caplog.records] == [
        "eval_steps does nothing without `eval_strategy: steps`."
    ]
