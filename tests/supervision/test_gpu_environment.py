"""The variables that `run` adds on GPUs."""

from mnlaunch.cluster.limits import usable_cpus
from mnlaunch.job.load import job_from
from mnlaunch.supervision.environment import gpu_environment
from mnlaunch.supervision.logs import Logs


def test_the_flight_recorder_dumps_beside_the_logs_and_the_users_values_win(tmp_path):
    job = job_from({"parallel": {"offload": "optimizer"}, "env": {"TORCH_FR_BUFFER_SIZE": "9"}}, trains=False)
    env = gpu_environment(job, 1, Logs(tmp_path), {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"})
    assert env.pop("TORCH_FR_DUMP_TEMP_FILE").startswith(str(tmp_path))
    assert env == {"OMP_NUM_THREADS": str(usable_cpus())}
