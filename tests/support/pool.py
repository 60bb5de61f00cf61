"""2 namespace hosts x 2 ranks that stay up between cases, since starting four ranks costs ten times a tiny run."""

import inspect
import json
import sys
import time
from pathlib import Path

import pytest

from mnlaunch.configs.accelerate import rank_environment, script_flags
from mnlaunch.configs.files import write_configs
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from, layout_of
from tests.support.hosts import Network

ROOT = Path(__file__).parents[2]
# About two of a case's gloo groups outlive destroy_process_group on each rank, and their threads go on polling.
CASES_PER_START = 30


def fsdp_environment(config):
    """What `accelerate launch` makes of an FSDP config, by its own code."""
    from accelerate.commands import launch

    second_node = ["--num_machines=2", "--num_processes=2", "--machine_rank=1"]  # the first would probe its port
    arguments = launch.launch_command_parser().parse_args([f"--config_file={config}", *second_node, "script.py"])
    env = launch.prepare_multi_gpu_env(launch._validate_launch_command(arguments)[0])
    own = {name: value for name, value in env.items() if "FSDP" in name or "PARALLELISM" in name}
    return own | {"ACCELERATE_USE_DEEPSPEED": "false"}


class Pool:
    world = 4
    shape = (2, 2)  # nodes, and ranks on each

    def __init__(self, folder):
        self.folder, self.count, self.network, self.nodes = folder, 0, None, []

    def _start(self, config):
        self.network = Network(2).__enter__()
        command = [sys.executable, "-m", "tests.support.pool_node", self.shape[1], f"--config_file={config}"]
        command += [f"--main_process_ip={self.network[0].address}"]
        worker = ["--module", "tests.support.pool_rank", self.folder, self.count]
        env = {"GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self.nodes = [
            host.start([*command, f"--machine_rank={rank}", *worker], env, ROOT)
            for rank, host in enumerate(self.network)
        ]

    def stop(self):
        if self.network:
            self.network.__exit__()
            for node in self.nodes:
                node.wait(30)
        self.network, self.nodes = None, []

    def run(self, job, function=None, timeout=240, **arguments):
        """Train `job`, a dict, on every rank. With `function`, each rank calls function(argv, **arguments) instead.

        Returns the ranks' results. A Failure that every rank raised alike is raised here too.
        """
        self.count += 1
        if self.count % CASES_PER_START == 0:
            self.stop()
        job = job_from(job)
        layout = layout_of(job, *self.shape)
        case = self.folder / str(self.count)
        config = write_configs(job, layout, case)
        env = rank_environment(job)
        if job.parallel.engine == "fsdp2":  # the ranks always start under DeepSpeed, which other cases need
            env = env | fsdp_environment(config)
            config = write_configs(job_from({}, trains=False), Layout(*self.shape), self.folder / "launch")
        call = function and [inspect.getfile(function), function.__name__, arguments]
        (case / "draft").write_text(json.dumps({"argv": script_flags(job, layout), "env": env, "call": call}))
        (case / "draft").rename(case / "case.json")
        if not self.nodes:
            self._start(config)
        files = [case / f"result-{rank}.json" for rank in range(self.world)]
        deadline = time.monotonic() + timeout
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline or any(node.popen.poll() is not None for node in self.nodes):
                logs = "\n".join(log.read_text()[-5000:] for log in sorted(case.glob("log-*")))
                output = "\n".join(node.so_far().output[-1500:] for node in self.nodes)
                self.stop()
                pytest.fail(f"a rank died or hung:\n{logs}\n{output}", pytrace=False)
            time.sleep(0.05)
        self.log = (case / "log-0").read_text()
        results = [json.loads(file.read_text()) for file in files]
        if any("findings" in result for result in results):
            assert results == results[:1] * self.world, "the ranks' verdicts differ"
            raise Failure(*map(Finding.from_dict, results[0]["findings"]))
        return [result["value"] for result in results]


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    ranks = Pool(tmp_path_factory.mktemp("pool"))
    yield ranks
    ranks.stop()
