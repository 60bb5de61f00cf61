"""Tokens a second, MFU and peak memory on one GPU: mnlaunch with each set of kernels, and three other ways to train.

Each run is rank 0 of its job, alone, with random weights: collectives move nothing, so this is the compute alone.
All contenders get the same rows, sharding, attention, optimizer and activation checkpointing. They get the same
micro-batch too, except on rows of unequal length, where each has its default.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import signal
import string
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks import inputs
from benchmarks.contenders import TRL_MICRO_BATCH
from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import ModelConfig
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.measure import launch
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.memory import device_memory
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.runtime.processes import end_with_parent

STEPS = 8
ROWS_IN_A_PACK = 8
ROW_KINDS = ("full", "packed", "unequal")
UNEQUAL_BATCH = 64  # rows in a step
UNEQUAL_MEAN = 1 / 8  # of max_length

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "dtype": "bfloat16",
}
SIZES_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
SIZES_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
SIZES_SMALL = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "vocab_size": 2048,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


@dataclass(frozen=True)
class Model:
    """A model, and the job whose rank 0 is timed."""

    config: dict
    nodes: int
    gpus_per_node: int
    micro_batch: int
    tp: int = 1


MODELS = {
    "1b": Model(LLAMA | SIZES_1B, nodes=1, gpus_per_node=1, micro_batch=2),
    "8b": Model(LLAMA | SIZES_8B, nodes=2, gpus_per_node=8, micro_batch=1),
    # Four ranks share four rows, so each GPU has the same work as in "8b".
    "8b-tp4": Model(LLAMA | SIZES_8B, nodes=2, gpus_per_node=8, micro_batch=4, tp=4),
}


@dataclass(frozen=True)
class Contender:
    """One way to train.

    Attributes:
        trainer: A key of `gpu_contenders.TRAINERS`.
        kernels: Whose kernels run between the matrix products: "fused" (mnlaunch's), "liger", "hub" or "none".
        rows: The kinds of rows that it takes part on.
        train: Options that it adds to the job's `train`.
    """

    trainer: str
    kernels: str
    rows: tuple[str, ...]
    train: dict = field(default_factory=dict)

    def takes_part(self, model, rows):
        """Only mnlaunch has a TP rank here. With unequal rows, a rank alone would show no waiting for the others."""
        if rows == "unequal" and model.nodes > 1:
            return False
        return rows in self.rows and (self.trainer == "mnlaunch" or model.tp == 1)


LIGER = {"use_liger_kernel": True}
CONTENDERS = {
    "mnlaunch": Contender("mnlaunch", "fused", ROW_KINDS),
    "mnlaunch-eager": Contender("mnlaunch", "none", ("full",)),
    "mnlaunch-liger": Contender("mnlaunch", "liger", ("full",), LIGER),
    "mnlaunch-hub": Contender("mnlaunch", "hub", ("full",), {"model_init_kwargs": {"use_kernels": True}}),
    "stock-zero3": Contender("stock", "none", ROW_KINDS),
    "stock-rebalance": Contender("stock", "none", ("unequal",), {"train_sampling_strategy": "batch_rebalance"}),
    "liger-zero3": Contender("stock", "liger", ("full", "packed"), LIGER),
    "liger-rebalance": Contender(
        "stock", "liger", ("unequal",), LIGER | {"train_sampling_strategy": "batch_rebalance"}
    ),
    "liger-padding-free": Contender("stock", "liger", ("unequal",), LIGER | {"padding_free": True}),
    "fsdp2-compiled": Contender("fsdp2", "none", ("full", "packed")),
}


@dataclass(frozen=True)
class Device:
    """Where the runs train.

    Attributes:
        kind: "gpu", "simulated" or "cpu".
        name: For the report.
        env: Variables for each run's process.
    """

    kind: str
    name: str
    env: dict = field(default_factory=dict)


@dataclass
class Run:
    """One contender on one model and one kind of rows, in a process of its own."""

    model: str
    rows: str
    contender: str
    folder: Path
    setup: TrainingSetup
    env: dict
    process: subprocess.Popen | None = None

    @property
    def row_tokens(self):
        """The mean."""
        shares = {"full": 1, "packed": 1 / ROWS_IN_A_PACK, "unequal": UNEQUAL_MEAN}
        return int(self.setup.length * shares[self.rows])

    @property
    def log(self):
        return self.folder / "log"

    def flops_per_token(self):
        """As MFU counts them: no recomputing, and attention only to the earlier tokens of the same row."""
        shape = self.setup.model
        weights = sum(linear.inputs * linear.outputs * linear.copies for linear in shape.linears)
        scores = shape.layers * shape.heads * shape.head_dim * self.row_tokens
        return 6 * (weights + shape.vocab * shape.hidden + scores)

    def start(self):
        """Starts the process, which imports the libraries while the run before it has the GPU, and then waits."""
        self.folder.mkdir()
        (self.folder / "job.json").write_text(self.setup.job.model_dump_json(exclude_defaults=True))
        command = [sys.executable, "-m", "benchmarks.gpu_contenders", self.folder, CONTENDERS[self.contender].trainer]
        parent = os.getpid()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=launch.environment(self.setup.job, self.setup.layout, self.folder) | self.env,
                start_new_session=True,  # so that the compiler's workers can be ended with it
                preexec_fn=lambda: end_with_parent(parent),
            )

    def finish(self, seconds):
        """Lets the process train for at most this long. Returns its figures, or under "not_run" why it has none."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(b"go\n", timeout=seconds)
        timed_out = self.process.poll() is None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait(60)

        output = self.log.read_text(errors="replace")
        result = self.folder / "result.json"
        if result.exists():
            return json.loads(result.read_text()) | {"fell_back": "kernels-fallback" in output}
        if timed_out:
            return {"not_run": f"it took more than its {seconds:.0f} s"}
        errors = re.findall(r"[\w.]*(?:Error|Exception|Failure): .*", output)
        if errors:
            return {"not_run": errors[-1][:160]}
        return {"not_run": f"it ended with status {self.process.returncode}"}


def make_run(model_name, rows, contender_name, device, options, scratch):
    """Describes one run. Its model and rows are files in `scratch`, which `write_inputs` writes."""
    model = MODELS[model_name]
    contender = CONTENDERS[contender_name]
    rows_name = f"{model_name}-{rows}"
    folder = scratch / f"{rows_name}-{contender_name}"
    has_flash_attention = device.kind == "gpu" and find_spec("flash_attn")
    train = {
        "model_name_or_path": str(scratch / model_name),
        "dataset_name": str(scratch / f"{rows_name}.jsonl"),
        "output_dir": str(folder / "out"),
        "max_steps": STEPS,
        "max_length": 256 if options.small else 4096,
        "packing": rows == "packed",
        "attn_implementation": "flash_attention_2" if has_flash_attention else "sdpa",
        "optim": "adamw_torch_fused",
        "learning_rate": 2e-5,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        **contender.train,
    }
    batch = {"micro": model.micro_batch}
    if rows == "unequal":
        batch = {"global": UNEQUAL_BATCH, "micro": TRL_MICRO_BATCH if contender.trainer == "stock" else None}
        train["logging_steps"] = 1  # the log has each step's tokens
    cuda = device.kind != "cpu"
    cluster = {"nodes": model.nodes, "procs_per_node": model.gpus_per_node, "device": "cuda" if cuda else "cpu"}
    job = job_from(
        {
            "cluster": cluster,
            "parallel": {"tp": model.tp},
            "batch": batch,
            "kernels": "off" if contender.kernels == "none" else "on",
            "train": train,
        }
    )
    config = model.config | SIZES_SMALL if options.small else model.config
    (scratch / f"{model_name}.json").write_text(json.dumps(config))
    layout = layout_of(job, model.nodes, model.gpus_per_node)
    setup = TrainingSetup(job, layout, shape_of(ModelConfig(config)), cuda=cuda)
    env = dict(device.env)
    if not (contender.kernels == "hub" and options.online):
        env["HF_HUB_OFFLINE"] = "1"
    return Run(model_name, rows, contender_name, folder, setup, env)


def write_inputs(runs, scratch):
    """Writes each model, with empty weights, and each file of rows, once."""
    from mnlaunch.measure import placeholders

    for run in runs:
        if not (scratch / run.model).exists():
            placeholders.write_model(scratch / f"{run.model}.json", scratch / run.model)
        rows_file = Path(run.setup.job.train["dataset_name"])
        if rows_file.exists():
            continue
        if run.rows == "unequal":
            lengths = inputs.real_lengths(STEPS * UNEQUAL_BATCH, mean=run.row_tokens)
            texts = ["".join(random.choices(string.ascii_lowercase, k=length - 1)) for length in lengths]
            rows_file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        else:
            tokens = STEPS * run.setup.layout.global_batch * run.setup.length
            placeholders.write_rows(rows_file, tokens // run.row_tokens, {"text": run.row_tokens - 1})


def reason_to_skip(contender, device, online):
    """Why this contender's kernels cannot run here, or None."""
    if contender.kernels in ("liger", "hub") and device.kind != "gpu":
        return "its kernels need a GPU"
    if contender.kernels == "liger" and not find_spec("liger_kernel"):
        return "liger-kernel is not installed"
    if contender.kernels == "hub" and not online and not any(Path(HF_HUB_CACHE).glob("*--kernels-community--*")):
        return "no hub kernel is cached; ARGS=--online downloads them"
    return None


def run_in_turn(runs, device, options, scratch, deadline):
    """Yields each run with its result. One may take four times its share of the time left, since some must compile."""
    reasons = {name: reason_to_skip(contender, device, options.online) for name, contender in CONTENDERS.items()}
    waiting = [run for run in runs if not reasons[run.contender]]
    if waiting:
        waiting[0].start()
    write_inputs(runs, scratch)
    for run in runs:
        if reasons[run.contender]:
            yield run, {"not_run": reasons[run.contender]}
            continue
        time_left = max(0, deadline - time.monotonic())
        allowed = min(time_left, 4 * time_left / len(waiting))
        waiting.remove(run)
        if waiting:
            waiting[0].start()
        yield run, run.finish(allowed)


def peak_flops(device, options):
    """The device's dense bf16 rate, or None where it is unknown."""
    from trl.trainer.utils import get_peak_flops

    if options.peak_tflops:
        return options.peak_tflops * 1e12
    if device.kind != "gpu":
        return None
    return get_peak_flops(device.name, "bfloat16")


def figures(run, result, peak_rate):
    """The run's entry in results.json."""
    row = {"model": run.model, "rows": run.rows, "contender": run.contender, **result}
    if "not_run" in result:
        return row
    if run.rows == "unequal":
        speed = result["logged_tokens_per_s"]
    else:
        speed = run.setup.tokens / run.setup.layout.tp / result["step_seconds"]  # a TP group shares its tokens
    row.update(tokens_per_s=speed, mfu=None, planned_bytes=None)
    if peak_rate:
        row["mfu"] = speed * run.flops_per_token() / peak_rate
    if run.contender == "mnlaunch" and run.rows != "unequal":
        row["planned_bytes"] = device_memory(run.setup).total
    return row


def stock_speed(row, rows):
    """Tokens a second of stock ZeRO-3 on the same model and rows, or None."""
    for other in rows:
        same_model = MODELS[other["model"]].config == MODELS[row["model"]].config
        if other["contender"] == "stock-zero3" and same_model and other["rows"] == row["rows"]:
            return other.get("tokens_per_s")
    return None


def table(rows):
    """Yields the lines of a Markdown table."""
    yield "| Model | Rows | Contender | Tokens/s a GPU | Against stock | MFU | Peak GiB | `plan`'s GiB |"
    yield "|---|---|---|---|---|---|---|---|"
    for row in rows:
        names = f"| {row['model']} | {row['rows']} | {row['contender']}"
        if "not_run" in row:
            yield f"{names} | not run: {row['not_run']} | | | | |"
            continue
        if row["fell_back"]:
            names += " (a kernel fell back: see its log)"
        stock = stock_speed(row, rows)
        ratio = f"{row['tokens_per_s'] / stock:.2f}x" if stock else "-"
        mfu = f"{row['mfu']:.0%}" if row["mfu"] else "-"
        planned = f"{row['planned_bytes'] / GIB:.2f}" if row["planned_bytes"] else "-"
        yield f"{names} | {row['tokens_per_s']:.0f} | {ratio} | {mfu} | {row['peak_bytes'] / GIB:.2f} | {planned} |"


def find_device(gpus, scratch):
    """The device that --gpus names. Exits if a GPU is wanted and there is none."""
    if gpus == "none":
        return Device("cpu", "the CPU", {"CUDA_VISIBLE_DEVICES": ""})
    if gpus == "simulated":
        from tests.support.simulated_device import SimulatedDevices

        log = scratch / "device-log"
        log.mkdir()
        env = SimulatedDevices(log).environment() | {"CUDA_VISIBLE_DEVICES": "0"}
        return Device("simulated", "the simulated device, where times mean nothing", env)
    if gpus != "all":
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus

    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here. `make bench-gpu GPUS=none` runs the same benchmark small, on the CPU.")
    return Device("gpu", torch.cuda.get_device_name())


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", default="all", help="the first of these is used; or simulated, or none for the CPU")
    parser.add_argument("--small", action="store_true", help="tiny models at 256 tokens, as always without a GPU")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", nargs="+", choices=ROW_KINDS, default=list(ROW_KINDS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--online", action="store_true", help="let mnlaunch-hub download its kernels")
    parser.add_argument("--seconds", type=float, default=540, help="for all the runs together")
    parser.add_argument("--peak-tflops", type=float, help="the GPU's, in dense bf16; where TRL does not know it")
    parser.add_argument("--out", type=Path, default=Path(f"runs/bench-gpu-{int(time.time())}"))
    options = parser.parse_args()
    if options.gpus in ("simulated", "none"):
        options.small = True
    return options


def main():
    options = parse()
    deadline = time.monotonic() + options.seconds
    rows = []
    with tempfile.TemporaryDirectory(prefix="mnlaunch-bench-") as name:
        scratch = Path(name)
        device = find_device(options.gpus, scratch)
        options.out.mkdir(parents=True, exist_ok=True)
        runs = []
        for model, rows_kind, contender in itertools.product(options.models, options.rows, options.only):
            if CONTENDERS[contender].takes_part(MODELS[model], rows_kind):
                runs.append(make_run(model, rows_kind, contender, device, options, scratch))
        for run, result in run_in_turn(runs, device, options, scratch, deadline):
            rows.append(figures(run, result, peak_flops(device, options)))
            print(rows[-1], file=sys.stderr)
            if run.process:
                (options.out / f"{run.folder.name}.log").write_bytes(run.log.read_bytes())
            (options.out / "results.json").write_text(json.dumps({"device": device.name, "runs": rows}))
    print(f"On {device.name}. The logs are in {options.out}.\n")
    print("\n".join(table(rows)))
    if any(row["contender"] == "mnlaunch" and "not_run" in row for row in rows):
        sys.exit("A run of mnlaunch with its own kernels failed.")


if __name__ == "__main__":
    main()
