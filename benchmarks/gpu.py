"""Tokens a second, MFU and peak memory on one GPU, for mnlaunch and three other ways to train. It needs no network.

Each run is rank 0 of its job, alone, with random weights: collectives move nothing, so this is the compute alone.
All contenders get the same rows, micro batch, sharding, attention and optimizer, and none recomputes activations.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import ModelConfig
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.measure import launch
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.memory import device_memory
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.runtime.processes import end_with_parent

CONTENDERS = ("mnlaunch", "stock-zero3", "liger-zero3", "fsdp2-compiled")
STEPS = 8
ROWS_IN_A_PACK = 8

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "dtype": "bfloat16"}
_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
_SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 2048}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1}
# The config, nodes, GPUs on each, and the micro batch.
MODELS = {"1b": (_LLAMA | _1B, 1, 1, 2), "8b": (_LLAMA | _8B, 2, 8, 1)}


@dataclass
class Run:
    model: str
    packed: bool
    contender: str
    folder: Path
    setup: TrainingSetup
    process: subprocess.Popen | None = None

    @property
    def row_tokens(self):
        return self.setup.length // (ROWS_IN_A_PACK if self.packed else 1)

    def flops_per_token(self):
        """As MFU counts them: no recomputing, and attention only to the earlier tokens of the same row."""
        shape = self.setup.model
        weights = sum(linear.inputs * linear.outputs * linear.copies for linear in shape.linears)
        scores = shape.layers * shape.heads * shape.head_dim * self.row_tokens
        return 6 * (weights + shape.vocab * shape.hidden + scores)

    def start(self):
        """It imports the libraries while the run before it has the GPU."""
        self.folder.mkdir()
        (self.folder / "job.json").write_text(self.setup.job.model_dump_json(exclude_defaults=True))
        env = launch.environment(self.setup.job, self.setup.layout, self.folder) | {"HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "benchmarks.gpu_contenders", self.folder, self.contender]
        parent = os.getpid()
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,  # so that the compiler's workers can be ended with it
                preexec_fn=lambda: end_with_parent(parent),
            )

    def finish(self, seconds):
        """Its result, or why there is none."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(b"go\n", timeout=seconds)
        timed_out = self.process.poll() is None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait(60)
        if (self.folder / "result.json").exists():
            return json.loads((self.folder / "result.json").read_text())
        if timed_out:
            return {"not_run": f"it took more than its {seconds:.0f} s"}
        errors = re.findall(r"[\w.]*(?:Error|Exception|Failure): .*", (self.folder / "log").read_text(errors="replace"))
        return {"not_run": errors[-1][:160] if errors else f"it ended with status {self.process.returncode}"}


def runs_of(options, folder):
    attention = "flash_attention_2" if find_spec("flash_attn") and not options.small else "sdpa"
    for model, packed, contender in itertools.product(options.models, (False, True), options.only):
        config, nodes, gpus, micro = MODELS[model]
        config = config | _SMALL if options.small else config
        (folder / f"{model}.json").write_text(json.dumps(config))
        own = folder / f"{model}-{packed * 'packed-'}{contender}"
        train = {"model_name_or_path": str(folder / model), "dataset_name": str(folder / f"{model}-{packed}.jsonl")}
        train |= {"output_dir": str(own / "out"), "save_strategy": "no", "report_to": "none", "learning_rate": 2e-5}
        train |= {"max_steps": STEPS, "max_length": 256 if options.small else 4096, "packing": packed}
        train |= {"attn_implementation": attention, "activation_checkpointing": False, "optim": "adamw_torch_fused"}
        train |= {"logging_nan_inf_filter": False}
        cluster = {"nodes": nodes, "procs_per_node": gpus, "device": "cpu" if options.small else "cuda"}
        kernels = "on" if options.small else "auto"
        job = job_from({"cluster": cluster, "kernels": kernels, "batch": {"micro": micro}, "train": train})
        setup = TrainingSetup(job, layout_of(job, nodes, gpus), shape_of(ModelConfig(config)), cuda=not options.small)
        yield Run(model, packed, contender, own, setup)


def write_inputs(runs, folder):
    from mnlaunch.measure import stand_ins

    for model in {run.model for run in runs}:
        stand_ins.write_model(folder / f"{model}.json", folder / model)
    for path, run in {run.setup.job.train["dataset_name"]: run for run in runs}.items():
        rows = STEPS * run.setup.layout.global_batch * run.setup.length // run.row_tokens
        stand_ins.write_rows(Path(path), rows, {"text": run.row_tokens - 1})


def obstacle(contender, options):
    if contender == "liger-zero3" and options.small:
        return "Liger's kernels need a GPU"
    if contender == "liger-zero3" and not find_spec("liger_kernel"):
        return "liger-kernel is not installed"
    return None


def race(runs, options, folder, deadline):
    """Yields each run with its result. One may take four times its share of the time left, since some must compile."""
    queue = [run for run in runs if not obstacle(run.contender, options)]
    for run in queue[:1]:
        run.start()
    write_inputs(runs, folder)
    for run in runs:
        if reason := obstacle(run.contender, options):
            yield run, {"not_run": reason}
            continue
        share = max(0, deadline - time.monotonic()) * min(1, 4 / len(queue))
        queue.pop(0)
        for following in queue[:1]:
            following.start()
        yield run, run.finish(share)


def peak_flops(device, options):
    from trl.trainer.utils import get_peak_flops

    return options.peak_tflops * 1e12 if options.peak_tflops else get_peak_flops(device, "bfloat16")


def figures(run, result, peak_rate):
    names = {"model": run.model, "packed": run.packed, "contender": run.contender}
    if "not_run" in result:
        return names | result
    speed = run.setup.tokens / result["step_seconds"]
    mfu = speed * run.flops_per_token() / peak_rate if peak_rate else None
    planned = device_memory(run.setup).total if run.contender == "mnlaunch" else None
    return names | result | {"tokens_per_s": speed, "mfu": mfu, "planned_bytes": planned}


def table(rows):
    yield "| Model | Rows | Contender | Tokens/s | Against stock | MFU | Peak GiB | `plan`'s GiB |\n" + "|---" * 8 + "|"
    stock = {(row["model"], row["packed"]): row.get("tokens_per_s") for row in rows if "stock" in row["contender"]}
    for row in rows:
        cells = [row["model"], "packed" if row["packed"] else "whole", row["contender"]]
        if "not_run" in row:
            cells += [f"not run: {row['not_run']}", "", "", "", ""]
        else:
            base = stock.get((row["model"], row["packed"]))
            cells += [f"{row['tokens_per_s']:.0f}", f"{row['tokens_per_s'] / base:.2f}x" if base else "-"]
            cells += [f"{row['mfu']:.0%}" if row["mfu"] else "-", f"{row['peak_bytes'] / GIB:.2f}"]
            cells += [f"{row['planned_bytes'] / GIB:.2f}" if row["planned_bytes"] else "-"]
        yield f"| {' | '.join(cells)} |"


def gpu_name():
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny models at 256 tokens, on the CPU")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seconds", type=float, default=450, help="for all the runs together")
    parser.add_argument("--peak-tflops", type=float, help="the GPU's, in dense bf16; where TRL does not know it")
    parser.add_argument("--out", type=Path, default=Path(f"runs/bench-gpu-{int(time.time())}"))
    return parser.parse_args()


def main():
    options = parse()
    deadline = time.monotonic() + options.seconds
    device = "the CPU, with tiny models" if options.small else gpu_name()
    if not device:
        sys.exit("torch sees no GPU here. `make bench-gpu GPUS=none` runs the same benchmark small, on the CPU.")
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with tempfile.TemporaryDirectory(prefix="mnlaunch-bench-") as scratch:
        runs = list(runs_of(options, Path(scratch)))
        for run, result in race(runs, options, Path(scratch), deadline):
            rows.append(figures(run, result, peak_flops(device, options)))
            print(rows[-1], file=sys.stderr)
            if run.process:
                (options.out / f"{run.folder.name}.log").write_bytes((run.folder / "log").read_bytes())
            (options.out / "results.json").write_text(json.dumps({"device": device, "runs": rows}))
    print(f"On {device}. The logs are in {options.out}.\n\n" + "\n".join(table(rows)))
    failed = [row for row in rows if row["contender"] == "mnlaunch" and "not_run" in row]
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
