"""`make test-example`: trains sft/smollm2-135m.yaml from an installed wheel in several ways, and compares the losses.

By default it trains on CPUs beside three releases of torch. With --simulated it trains in bf16, on CPUs and then on
the simulated CUDA device, with the libraries of this environment.
"""

import argparse
import json
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from mnlaunch.hub import HubModel
from mnlaunch.job.load import load_job
from scripts.check_versions import ROOT, STACKS, Stack, build_wheel, install, uv
from tests.support.hosts import Network, Process, Result
from tests.support.simulated_device import CannotSimulate, SimulatedDevices, summary

JOB = "sft/smollm2-135m.yaml"
EXAMPLE_STACKS = {**STACKS, "middle": Stack("3.12", "2.11", lowest=False)}
FP32_LIMIT = 1e-4
BF16_LIMIT = 10 * 2**-8  # as in the tests of bf16
RUN_SECONDS = 1200


class Example:
    """One run of the job, in a folder of its own that has the job's files and no mnlaunch to import."""

    def __init__(self, venv: Path, folder: Path) -> None:
        shutil.copytree(ROOT / "sft", folder / "sft")
        self._folder = folder
        self._command = [venv / "bin/mnlaunch", "run", JOB, "--set=train.output_dir=out"]
        self._env = {"PYTHONPATH": "", "HF_DATASETS_CACHE": str(folder / "cache")}

    def on_two_hosts(self) -> list[float]:
        """On CPUs, with no route to the hub."""
        command = [*self._command, "--main_process_ip=node-0"]
        env = self._env | {"CUDA_VISIBLE_DEVICES": ""}
        with Network(2) as network:
            results = network.everywhere(lambda node: [*command, f"--node-rank={node}"], env, self._folder, RUN_SECONDS)
        return self._losses(results)

    def on_this_machine(self, *flags: str, env: dict[str, str] | None = None) -> list[float]:
        result = Process([*self._command, "--local", *flags], self._env | (env or {}), self._folder).wait(RUN_SECONDS)
        print(result.stdout, flush=True)
        if "kernels-fallback" in result.stdout:
            sys.exit("The fused kernels were not used.")
        return self._losses([result])

    def _losses(self, results: list[Result]) -> list[float]:
        """The evaluation before training, each step's loss, and the evaluation after."""
        if any(result.returncode for result in results):
            sys.exit("\n".join(result.output for result in results))
        steps = [json.loads(line) for line in (self._folder / "out/metrics.jsonl").read_text().splitlines()]
        losses = [steps[0]["initial_eval_loss"], *(step["loss"] for step in steps), steps[-1]["eval_loss"]]
        print(" ".join(f"{loss:.6f}" for loss in losses), flush=True)
        return losses


def beside_each_stack(wheel: Path, work: Path, venvs: Path) -> list[list[float]]:
    runs = []
    for name, stack in EXAMPLE_STACKS.items():
        print(install(stack, venvs / name, wheel), flush=True)
        runs.append(Example(venvs / name, work / name).on_two_hosts())
    return runs


def on_cpus_and_the_simulated_device(wheel: Path, work: Path) -> list[list[float]]:
    (work / "device-log").mkdir()
    try:
        devices = SimulatedDevices(work / "device-log", count=4)
    except CannotSimulate as problem:
        sys.exit(str(problem))
    venv = work / "venv"
    install_over_this_environment(wheel, venv)

    print("On the simulated device, in bf16:", flush=True)
    simulated = Example(venv, work / "simulated").on_this_machine("--set=precision=bf16", env=devices.environment())
    if faults := devices.new_faults():
        sys.exit(summary(faults))
    # Not in fp32: bf16 weights round away most of so small an update, so the two precisions part after step 1.
    print("On CPUs, in bf16:", flush=True)
    on_cpus = Example(venv, work / "cpu").on_this_machine("--set=precision=bf16", "--set=cluster.device=cpu")
    return [simulated, on_cpus]


def install_over_this_environment(wheel: Path, venv: Path) -> None:
    """Makes an environment with mnlaunch from the wheel, and all else from here: the device is built for this torch."""
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, "--no-deps", wheel)
    (site_packages,) = venv.glob("lib/python*/site-packages")
    # Python does not follow the .pth files of a folder that is added in this way, so an editable mnlaunch stays out.
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib") + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venvs", type=Path, default=ROOT / "build/venvs", help="where the environments are kept")
    parser.add_argument("--simulated", action="store_true", help="compare the simulated CUDA device with CPUs")
    arguments = parser.parse_args()

    HubModel.of(load_job(ROOT / JOB).train).fetch(print)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        wheel = build_wheel(work)
        if arguments.simulated:
            runs = on_cpus_and_the_simulated_device(wheel, work)
            limit = BF16_LIMIT
        else:
            runs = beside_each_stack(wheel, work, arguments.venvs.absolute())
            limit = FP32_LIMIT
    spread = max(max(losses) - min(losses) for losses in zip(*runs, strict=True))
    print(f"The losses differ by at most {spread:.1e} (limit {limit:.0e}).")
    if spread > limit:
        sys.exit(1)


if __name__ == "__main__":
    main()
