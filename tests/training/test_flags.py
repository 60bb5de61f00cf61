"""Every value that a job accepts arrives at the ranks' options."""

import dataclasses
import json
import typing
from unittest import mock

import pytest
from accelerate.commands.launch import launch_command_parser
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.elastic.utils.api import macros

from mnlaunch.configs.accelerate import launch_arguments
from mnlaunch.findings import UsageError
from mnlaunch.job import train
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.methods.sft import SFT
from mnlaunch.training import options
from mnlaunch.training.flags import FlagParser

BASE = {"model_name_or_path": "model", "dataset_name": "data"}
TEXTS = [
    "",
    " a b ",
    "-x",
    "--",
    "--config",
    "a=b",
    "null",
    "None",
    "true",
    "007",
    '"q"',
    "'",
    "$$ $local_rank $x",
    "é\n%s",
]
SAMPLES = {
    str: TEXTS,
    bool: [True, False],
    int: [0, -3, 10**12],
    float: [0.0, -1.5, 2e-5, 3],
    list: [[], ["a"], [0, 1], [["a"]], ["-a", "--config", "b c", "", "$$"]],
    dict: [{}, {"a": True, "b": {"c": [1, None, "$$"]}, "d": 1e-6}],
    type(None): [None],
}
HINTS = {name: hint for group in options.groups_of(SFT) for name, hint in typing.get_type_hints(group).items()}
LAUNCHER = launch_command_parser()


def job_with(values, **sections):
    return job_from({"train": BASE | values, **sections})


def argv_of(job):
    """What reaches a rank, through `accelerate launch` and torchrun."""
    arguments = launch_arguments(job, layout_of(job, 1, 1), "config.yaml", 0, "127.0.0.1", 1)
    rank_config, *flags = macros.substitute(LAUNCHER.parse_args(arguments).training_script_args, "0")
    assert rank_config == "--rank_config=rank.json"
    return flags


@pytest.fixture(scope="module")
def parser():
    return FlagParser(options.groups_of(SFT))


def arrived(parser, job, name):
    """As the options' class receives it, since that would refuse or rewrite most made-up values."""
    value = getattr(parser.parse_known_args(argv_of(job))[0], name)
    return json.loads(value) if isinstance(job.train[name], dict) and isinstance(value, str) else value


def samples(name):
    kind = train.options("sft")[name]
    if "|" in kind:
        return [*kind.split("|"), None]
    if kind not in (
        "bool",
        "int",
        "float",
        "str",
    ):  # of every type: the job must refuse what cannot arrive
        return [value for values in SAMPLES.values() for value in values]
    union = typing.get_args(HINTS[name]) if "|" in str(HINTS[name]) or "Union" in str(HINTS[name]) else [HINTS[name]]
    return [value for hint in union for value in SAMPLES.get(typing.get_origin(hint) or hint, [])] + [None]


def test_every_value_of_every_option_arrives(parser):
    # Null means the default for an option that takes none. transformers would read report_to=None as [None].
    takes_null = {name for name, hint in HINTS.items() if type(None) in typing.get_args(hint)} - {"report_to"}
    lost, tried = [], set()
    for name in train.options("sft"):
        for value in samples(name):
            try:
                job = job_with({name: value})
                layout = layout_of(job, 1, 1)
            except UsageError:
                continue
            wanted = job.train[name]
            if name in {*train.decided(job, layout), *train.TAKEN_OVER} or (name == "output_dir" and not wanted):
                continue
            if wanted is None and name not in takes_null:
                wanted = parser.get_default(name)
            tried.add(name)
            found = arrived(parser, job, name)
            # Text that spells true or false is that, where the option takes both. Null checkpointing is on in any TRL.
            if isinstance(found, bool) and (isinstance(wanted, str) or name == "gradient_checkpointing"):
                wanted = True if wanted is None else train.as_bool(wanted)
            if found != wanted and found != [wanted]:  # one word is a list of one
                lost.append((name, wanted, found))
    assert not lost, "\n".join(map(repr, lost))
    assert set(train.options("sft")) - tried == {*train.decided(job, layout), *train.TAKEN_OVER}


@given(st.text(st.sampled_from('$"\\{}[]- =\n\tnul1é') | st.characters(codec="utf-8", min_codepoint=1), max_size=12))
def test_any_text_arrives(parser, text):
    assert arrived(parser, job_with({"run_name": text}), "run_name") == text


def test_mappings_lists_and_nulls_reach_the_options(tmp_path):
    values = {
        "include_num_input_tokens_seen": "non_padding",
        "liger_kernel_config": {"rope": False},
        "optim_target_modules": ["attn", "mlp"],
        "label_names": [],
        "pad_to_multiple_of": 8,
        "max_length": None,
        "trackio_static_space_id": False,
        "lr_scheduler_kwargs": {"min_lr": 1e-6},
    }
    more = {"output_dir": str(tmp_path), "lora_target_modules": "all-linear", "report_to": None}
    more |= {"use_peft": True, "use_liger_kernel": True, "optim": "galore_adamw", "lr_scheduler_type": "polynomial"}
    _, args, model, _ = options.parse_flags(argv_of(job_with(values | more, precision="fp32")))
    assert {name: getattr(args, name) for name in values} == values
    assert (model.lora_target_modules, args.report_to) == ("all-linear", [])


def test_a_script_gets_the_stock_spellings():
    job = job_with({"tags": ["a", "b"], "price": "$$5", "empty": [], "nothing": None}, script="$$.py")
    assert argv_of(job)[:7] == [
        *("--script=$$.py", "--model_name_or_path=model", "--dataset_name=data"),
        *("--tags", "a", "b", "--price=$$5"),
    ]
    assert not [word for word in argv_of(job) if "empty" in word or "nothing" in word]


@pytest.mark.parametrize(
    ("typed", "name", "value"),
    [
        ("--bf16 --seed 1", "bf16", True),
        ("--max-seq-length None", "max_length", None),
        ("--max_length=null --max_length=7", "max_length", 7),
        ("--lora_target_modules q v", "lora_target_modules", ["q", "v"]),
        ('--liger_kernel_config {"rope":true}', "liger_kernel_config", {"rope": True}),
        ("--max_steps -1", "max_steps", -1),
    ],
)
def test_flags_as_people_type_them(parser, typed, name, value):
    assert getattr(parser.parse_known_args(typed.split())[0], name) == value


@pytest.mark.parametrize(
    ("typed", "verdict"),
    [("--lerning_rate=1", "unknown-key.*did you mean --learning_rate"), ("--seed=x", "invalid-value.*--seed")],
)
def test_a_bad_flag_is_a_finding(parser, typed, verdict):
    with pytest.raises(UsageError, match=f"(?s){verdict}"):
        parser.parse_known_args([typed])


def test_an_option_that_the_installed_release_lacks_names_one_that_has_it():
    older = dataclasses.make_dataclass("Older", [("seed", int, 0)])
    with mock.patch("mnlaunch.compat.versions.installed", return_value="1.0"), pytest.raises(UsageError) as refusal:
        FlagParser([older]).parse(["--seed=1", "--packing=true"])
    (finding,) = refusal.value.findings
    assert (finding.code, finding.message) == (
        "library-unsupported",
        "trl 1.0 with transformers 1.0 has no option packing.",
    )
    assert "trl==1." in finding.fix
