"""What the README says about transformers' own TP: it is right for full SFT and DPO, and silently wrong with LoRA.

test_stock_behaviour.py has the faults of DeepSpeed's AutoTP. When a test here fails, correct the README and
docs/training.md.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.support.hosts import Network
from tests.support.workload import GLOBAL_BATCH

pytestmark = pytest.mark.slow

RANKS = Path(__file__).with_name("stock_tp_ranks.py")
# Full steps only, since stock data parallelism repeats rows to fill an epoch's last step.
STEPS = {"max_steps": 2, "warmup_steps": 0, "train_sampling_strategy": "sequential"}


@pytest.fixture(scope="module")
def result_of(workload, preferences, tmp_path_factory):
    """Trains every case on one set of ranks, which must exit 0. Returns a reader of one rank's result."""
    folder = tmp_path_factory.mktemp("stock-tp")
    common = {"method": "sft", "global_batch": GLOBAL_BATCH}
    cases = {
        "sft": common | {"train": workload.train | STEPS},
        "dpo": common | {"train": preferences.train | STEPS, "method": "dpo"},
        "lora": common | {"train": workload.train | STEPS | {"use_peft": True}},
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    env = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with Network(1) as network:
        ended = network[0].start([sys.executable, RANKS, folder], env).wait()
    assert ended.returncode == 0, ended.output
    return lambda case, rank: json.loads((folder / f"{case}-{rank}.json").read_text())


@pytest.mark.parametrize(("case", "fixture"), [("sft", "workload"), ("dpo", "preferences")])
def test_full_training_matches_one_process(result_of, request, case, fixture):
    from mnlaunch.verify.parity import LIMITS, read_metrics

    expected = read_metrics(request.getfixturevalue(fixture).reference(**STEPS))
    steps = result_of(case, rank=0)["steps"]
    assert len(steps) == STEPS["max_steps"]
    for step, reference in zip(steps, expected, strict=True):
        assert step["loss"] == pytest.approx(reference["loss"], abs=LIMITS["loss"])
        assert step["grad_norm"] == pytest.approx(reference["grad_norm"], rel=LIMITS["grad_norm"])


def test_lora_replicas_end_with_different_adapters(result_of):
    """Ranks 0 and 2 have the same place in their TP groups, so they should hold the same adapter."""
    first = result_of("lora", rank=0)["adapter"]
    second = result_of("lora", rank=2)["adapter"]
    # Every B starts as zeros on every rank. So these differences come from training, and not from the initial values.
    trained = [name for name in first if "lora_B" in name]
    assert trained
    for name in trained:
        assert first[name] != pytest.approx(second[name], abs=1e-3), name
