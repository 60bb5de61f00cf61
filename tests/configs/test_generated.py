"""accelerate's, transformers' and DeepSpeed's own parsers read the generated files as the job meant them."""

import itertools
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.configs.accelerate import launch_arguments
from mnlaunch.configs.deepspeed import decides_gathering, deepspeed_config, zero_sizes
from mnlaunch.configs.files import write_configs
from mnlaunch.job.load import job_from, layout_of
from scripts.generate import GENERATORS

ROOT = Path(__file__).parents[2]
TRAIN = {"model_name_or_path": "model", "dataset_name": "it's $(data)", "max_grad_norm": 0.5}
SHARDINGS = [(0, "none"), (1, "none"), (1, "optimizer"), (2, "optimizer"), (3, "none"), (3, "optimizer"), (3, "all")]


@pytest.mark.parametrize(
    ("sharding", "tp", "precision"), list(itertools.product(SHARDINGS, (1, 4), ("bf16", "fp16", "fp32")))
)
def test_the_stack_reads_what_the_job_says(tmp_path, sharding, tp, precision):
    from accelerate import DeepSpeedPlugin
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils.launch import prepare_deepspeed_cmd_env
    from deepspeed.runtime.config import DeepSpeedConfig
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    stage, offload = sharding
    parallel = {"tp": tp, "zero_stage": stage, "offload": offload}
    job = job_from({"parallel": parallel, "precision": precision, "batch": {"global": 64, "micro": 2}, "train": TRAIN})
    layout = layout_of(job, 2, 8)
    arguments = launch_arguments(job, layout, str(write_configs(job, layout, tmp_path)), 1, "127.0.0.1", 9686)

    args, defaults, _ = _validate_launch_command(launch_command_parser().parse_args(arguments))
    args.deepspeed_fields_from_accelerate_config = ",".join(defaults.deepspeed_config)
    pdsh_command, env = prepare_deepspeed_cmd_env(args)
    assert (pdsh_command, args.use_deepspeed, args.rdzv_backend) == (None, True, "static")
    assert (args.nnodes, args.nproc_per_node, args.node_rank) == ("2", "8", 1)
    with mock.patch.dict(os.environ, env):
        config = HfTrainerDeepSpeedConfig(DeepSpeedPlugin().deepspeed_config)

    flags = dict(flag[2:].split("=", 1) for flag in args.training_script_args)
    assert flags["dataset_name"] == TRAIN["dataset_name"]
    options = mock.MagicMock(world_size=16, save_on_each_node=False, fp16_full_eval=False, bf16_full_eval=False)
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm", "bf16", "fp16"):
        setattr(options, name, json.loads(flags[name]))
    options.get_warmup_steps.return_value = 0
    config.trainer_config_process(options)
    config.trainer_config_finalize(options, SimpleNamespace(config=SimpleNamespace(hidden_size=64)), 10)

    with mock.patch("deepspeed.runtime.config.dist", SimpleNamespace(get_rank=int, get_world_size=lambda: 16)):
        read = DeepSpeedConfig(config.config)
    assert read.train_micro_batch_size_per_gpu * read.gradient_accumulation_steps * 16 // tp == 64
    assert (read.zero_optimization_stage, read.gradient_clipping) == (stage, 0.5)
    assert max(read.tensor_parallel_config.autotp_size, 1) == tp
    assert (read.bfloat16_config.enabled, read.float16_config.enabled) == (precision == "bf16", precision == "fp16")
    zero = read.zero_config
    assert (bool(zero.offload_optimizer), bool(zero.offload_param)) == (offload != "none", offload == "all")
    assert zero.gather_16bit_weights_on_model_save == (stage == 3 or tp > 1)


def test_the_deepspeed_section_is_merged_in():
    overlay = {"zero_optimization": {"reduce_bucket_size": "5e8", "stage": "auto"}, "wall_clock_breakdown": "yes"}
    job = job_from({"deepspeed": overlay, "train": TRAIN})
    config = deepspeed_config(job, layout_of(job, 1, 2))
    assert (config["zero_optimization"]["reduce_bucket_size"], config["zero_optimization"]["stage"]) == (5e8, 3)
    assert config["wall_clock_breakdown"] is True


@given(st.integers(10**4, 10**12))
def test_without_room_zero3_keeps_at_most_half_of_the_weights_gathered(parameters):
    sizes = zero_sizes(parameters, 3)
    assert max(sizes["stage3_max_live_parameters"], sizes["stage3_param_persistence_threshold"]) <= parameters / 2
    assert not decides_gathering(sizes, parameters)


@pytest.mark.parametrize(
    ("zero", "decides"),
    [
        ({"stage3_param_persistence_threshold": "auto", "reduce_bucket_size": 5}, False),
        ({"stage3_max_live_parameters": 1e9, "zero_hpz_partition_size": 1}, False),
        ({"stage3_max_live_parameters": 1e6}, True),
        ({"max_reuse_distance": 0}, True),
        ({"stage3_param_persistence_threshold": 10}, True),
        ({"zero_hpz_partition_size": 8}, True),
        ({"zero_quantized_weights": True}, True),
    ],
)
def test_a_jobs_own_limits_on_gathering_win(zero, decides):
    assert decides_gathering(zero, 10**7) == decides


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
def test_the_shipped_files_are_current(generator):
    stale = [path for path, text in generator() if (ROOT / path).read_text() != text]
    assert not stale, "run `make generated`"
