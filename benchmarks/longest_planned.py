"""The longest row that `plan` estimates to fit, for Llama 3.1 8B on H100s. Nothing is run."""

from pathlib import Path

from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import read_config
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from
from mnlaunch.planning.hardware import GIB, Measured, hardware_of
from mnlaunch.planning.search import any_that_fits
from mnlaunch.planning.setup import TrainingSetup

CONFIG = Path(__file__).parents[1] / "tests/planning/configs/llama-8b.json"
GRAIN = 100_000  # tokens
HOST_BYTES = 2000 * GIB  # as in a DGX H100


def fitting(nodes, length):
    """A layout for a global batch of one row, or None."""
    job = job_from({"batch": {"global": 1}, "train": {"max_length": length}}, trains=False)
    setup = TrainingSetup(job, Layout(nodes, 8, cp=8 * nodes), shape_of(read_config(CONFIG)), cuda=True)
    return any_that_fits(setup, hardware_of(True, 8, Measured(host_bytes=HOST_BYTES)))


def main():
    print("| GPUs | Longest row | Layout | GiB a GPU | GiB a host |\n|---|---|---|---|---|")
    for nodes in (1, 4):
        length = GRAIN
        while fitting(nodes, length + GRAIN):
            length += GRAIN
        best = fitting(nodes, length)
        sizes = f"{best.memory.total / GIB:.0f} | {best.host_bytes / GIB:.0f}"
        print(f"| {8 * nodes} | {length / 1e6:.1f}M | {best.choice} | {sizes} |")


if __name__ == "__main__":
    main()
