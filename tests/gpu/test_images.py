"""Rows with and without images train over NCCL what one stock process trains on the CPU."""

import pytest

from tests.support.images import Pictures

pytestmark = pytest.mark.gpu


def job_of(work, ranks, folder, parallel, **sections):
    return work.data_of_job(folder, cluster=ranks.machine.cluster(4), parallel=parallel, **sections)


@pytest.mark.parametrize(
    ("family", "parallel", "train"),
    [
        pytest.param("gemma3", {"tp": 2}, {}, id="gemma3", marks=pytest.mark.gpu_sample),
        pytest.param("qwen3_5", {"engine": "fsdp2", "tp": 2}, {}, id="qwen3_5-fsdp2"),
        pytest.param("gemma3", {"engine": "fsdp2", "tp": 2}, {"freeze_vision_tower": True}, id="frozen-fsdp2"),
    ],
)
def test_matches_one_cpu_process(ranks, tmp_path, family, parallel, train):
    work = Pictures(tmp_path, family, max_steps=4, **train)
    ranks.run(job_of(work, ranks, tmp_path, parallel))
    work.assert_matches(tmp_path / "out")
