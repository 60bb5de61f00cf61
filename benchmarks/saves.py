"""How long training waits for a save of SmolLM2-135M, blocking and in the background: python -m benchmarks.saves

It runs itself as the script of a job with two ranks. Storage is slowed in `fsync`, where NFS makes a writer wait: the
ranks take turns to sleep for as long as each file would need on one link of that rate.
"""

import fcntl
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from transformers import TrainerCallback

from mnlaunch.configs.rank import RankConfig
from mnlaunch.training import sft
from mnlaunch.training.checkpoint.saver import Saver

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET_STEPS = 3
REAL_FSYNC = os.fsync


@dataclass(frozen=True)
class Case:
    """One save: the storage's bytes a second, and the value of MNLAUNCH_SAVES."""

    rate: float
    mode: str


CASES = [Case(100e6, "blocking"), Case(100e6, "background"), Case(math.inf, "blocking"), Case(math.inf, "background")]


@dataclass
class Save:
    """A save in progress.

    Attributes:
        asked: The clock when it was asked for.
        waited: The seconds that training has since spent between steps.
        steps: The seconds of each step since.
    """

    case: Case
    checkpoint: Path
    asked: float
    waited: float = 0
    steps: list[float] = field(default_factory=list)

    def report(self, done):
        files = json.loads((self.checkpoint / "mnlaunch.json").read_text())["files"]
        size = sum(entry["size"] for entry in files.values())
        line = f"{self.case.rate / 1e6:.0f} MB/s, {self.case.mode}: training waited {self.waited:.1f} s; "
        line += f"{size / 1e9:.2f} GB done after {done - self.asked:.1f} s"
        if self.steps:
            line += f", {len(self.steps)} steps of {statistics.median(self.steps):.1f} s"
        print(line)


def slow_storage(rate, lock):
    """From now on, `os.fsync` takes as long as the file would at this rate, for one holder of the lock at a time."""

    def slow_fsync(descriptor):
        with open(lock, "w") as link:
            fcntl.flock(link, fcntl.LOCK_EX)
            time.sleep(os.fstat(descriptor).st_size / rate)
        REAL_FSYNC(descriptor)

    os.fsync = slow_fsync


class TimeSaves(TrainerCallback):
    """Saves once for each case, and adds up the time between steps until that checkpoint is complete."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.output = Path(trainer.args.output_dir)
        self.cases = list(CASES)
        self.quiet_steps = []
        self.save = None
        self.step_began = 0
        self.step_ended = 0

    def on_step_begin(self, args, state, control, **_):
        self.step_began = time.monotonic()
        if not self.save:
            return
        self.save.waited += self.step_began - self.step_ended
        is_complete = self.save.checkpoint.exists() and not (self.output / ".partial").exists()
        if all(self.trainer.mesh.gather(is_complete)):
            self.save.report(done=self.step_began)
            self.save = None

    def on_step_end(self, args, state, control, **_):
        self.step_ended = time.monotonic()
        seconds = self.step_ended - self.step_began
        if self.save:
            self.save.steps.append(seconds)
        elif state.global_step <= QUIET_STEPS:
            self.quiet_steps.append(seconds)
            if state.global_step == QUIET_STEPS:
                print(f"with no save, a step takes {statistics.median(self.quiet_steps):.1f} s")
        elif self.cases:
            self.start_save(self.cases.pop(0), state.global_step)
            control.should_save = True
        else:
            control.should_training_stop = True

    def start_save(self, case, step):
        slow_storage(case.rate, self.output / "link")
        manager = self.trainer.checkpoint_manager
        manager.saver.finish()
        manager.saver = Saver(manager.store, RankConfig(saves=case.mode))
        self.save = Save(case, self.output / f"checkpoint-{step}", asked=self.step_ended)


def run_rank():
    trainer = sft.prepare(sys.argv[1:])
    trainer.add_callback(TimeSaves(trainer))
    trainer.train()


def launch():
    with tempfile.TemporaryDirectory() as folder:
        job = {
            "script": __file__,
            "cluster": {"nodes": 1, "procs_per_node": 2, "device": "cpu"},
            "parallel": {"zero_stage": 3},
            "precision": "fp32",
            "batch": {"global": 2, "micro": 1},
            "train": {
                "model_name_or_path": MODEL,
                "dataset_name": str(Path(__file__).parents[1] / "sft/data/completion"),
                "output_dir": f"{folder}/out",
                "max_length": 64,
                "max_steps": 1000,
                "save_strategy": "no",
                "save_total_limit": 1,
            },
        }
        Path(folder, "job.yaml").write_text(json.dumps(job))
        subprocess.run([sys.executable, "-m", "mnlaunch", "run", f"{folder}/job.yaml", "--local"], check=True)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        run_rank()
    else:
        launch()
