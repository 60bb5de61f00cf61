"""`check` and `init --from` on accelerate's FSDP configs."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from mnlaunch.check.importing.job_file import import_job
from mnlaunch.check.report import check_files
from mnlaunch.configs.files import write_configs
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from, load_job

TRL = Path(find_spec("trl").origin).parent / "accelerate_configs"
CONFIG = """\
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
parallelism_config:
  parallelism_config_dp_replicate_size: 2
  parallelism_config_dp_shard_size: 8
num_machines: 4
num_processes: 16
main_process_ip: node-a
"""
FSDP1 = CONFIG.partition("  fsdp_version")[0] + "  {}\nnum_machines: 2\nnum_processes: 8\n"


def written(text):
    Path("accelerate.yaml").write_text(text)
    return "accelerate.yaml"


def faults(*files):
    return [(each.code, each.line) for each in check_files(list(map(str, files))).findings if each.severity != "info"]


def imported(path):
    text, notes = import_job([str(path)])
    Path("job.yaml").write_text(text)
    return load_job("job.yaml"), [note.line for note in notes if note.code == "not-imported"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("node-a", "node-b", []),
        ("  fsdp_version", "  version", []),  # accelerate adds the prefix
        ("forward: true", "forward: FULL_SHARD", [("invalid-value", 5)]),
        ("reshard_after_forward: true", "sharding_strategy: HYBRID_SHARD", [("setting-ignored", 5)]),
        ("reshard_after_forward: true", "reshard_after_forwards: true", [("unknown-key", 5)]),
        ("reshard_after_forward: true", "offload_params: cpu", [("invalid-value", 5)]),
        ("reshard_after_forward: true", "sync_module_states: false", [("contradiction", 5)]),
        ("TRANSFORMER_BASED_WRAP", "TRANSFORMER", [("invalid-value", 6)]),
        ("version: 2", "version: 1", [("contradiction", 9)]),
        ("shard_size: 8", "shard_size: 4", [("shard-indivisible", 9)]),
        ("shard_size: 8", "shard_size: -1", [("invalid-value", 9)]),
        ("dp_replicate_size: 2", "tp_size: 2", [("tp-stock-trainer", 8)]),
        ("dp_replicate_size: 2", "tp_size: 3", [("tp-stock-trainer", 8), ("tp-indivisible", 8)]),
        ("parallelism_config_dp_replicate_size: 2", "tp_size: 2", [("unknown-key", 8), ("shard-indivisible", 9)]),
        ("type: FSDP", "type: MULTI_GPU", [("setting-ignored", 3)]),
    ],
)
def test_each_mistake_is_found_at_its_line(old, new, expected):
    assert faults(written(CONFIG.replace(old, new))) == expected


@pytest.mark.parametrize("name", ["fsdp1.yaml", "fsdp2.yaml"])
def test_trls_own_configs_are_clean_and_import_whole(name):
    job, left = imported(TRL / name)
    assert (faults(TRL / name), left, job.parallel.engine, job.parallel.zero_stage) == ([], [], "fsdp2", 3)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fsdp_sharding_strategy: SHARD_GRAD_OP", {"engine": "fsdp2", "zero_stage": 2}),
        ("fsdp_sharding_strategy: 4", {"engine": "fsdp2", "shard_nodes": 1}),
        ("fsdp_sharding_strategy: HYBRID_SHARD_ZERO2", {"engine": "fsdp2", "zero_stage": 2, "shard_nodes": 1}),
        ("fsdp_sharding_strategy: NO_SHARD", {"zero_stage": 0}),
        ("fsdp_offload_params: true", {"engine": "fsdp2", "offload": "all"}),
    ],
)
def test_fsdp1_settings_keep_their_meaning(line, expected):
    job, left = imported(written(FSDP1.format(line)))
    assert (job.parallel.model_dump(exclude_defaults=True), left) == (expected, [])


def test_what_a_job_cannot_say_is_named():
    text = CONFIG.replace("shard_size: 8", "shard_size: 1\n  parallelism_config_cp_size: 2")
    _, left = imported(written(text.replace("replicate_size: 2", "replicate_size: 8")))
    assert left == [8, 10]


@pytest.mark.parametrize("parallel", [{}, {"tp": 2, "zero_stage": 2}, {"tp": 4, "shard_nodes": 2}, {"offload": "all"}])
def test_a_generated_config_gives_its_job_back(tmp_path, parallel):
    cluster = {"nodes": 4, "procs_per_node": 4, "master_addr": "node-a"}
    job = job_from({"cluster": cluster, "parallel": {"engine": "fsdp2", **parallel}}, trains=False)
    config = write_configs(job, Layout.of(job, 4, 4), tmp_path)
    back, left = imported(config)
    assert (back.parallel, left, faults(config)) == (job.parallel, [], [])

    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("engine: fsdp2", "engine: deepspeed"))
    assert any(code == "contradiction" for code, _ in faults("job.yaml", config))


@pytest.mark.parametrize(
    ("setting", "severity"),
    [
        ("fsdp_offload_params: false", "warning"),
        ("fsdp_offload_params: true", "error"),
        ("fsdp_state_dict_type: FULL_STATE_DICT", "error"),
    ],
)
def test_a_bad_gloo_interface_is_an_error_where_accelerate_starts_gloo(setting, severity):
    written(CONFIG.replace("fsdp_config:\n", f"fsdp_config:\n  {setting}\n"))
    Path("run.sh").write_text("export GLOO_SOCKET_IFNAME=^lo\naccelerate launch --config_file accelerate.yaml a.py\n")
    [finding] = check_files(["run.sh"]).findings
    assert (finding.code, finding.severity) == ("interface-missing", severity)
