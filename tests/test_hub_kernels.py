"""Hub kernels are used only when a job asks for them, and are then fetched once, before its ranks go offline."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.hosts import Process
from tests.support.hub import Hub

pytestmark = pytest.mark.slow

MODEL = Path(__file__).parent / "released/0fc37e3/model"
USE_KERNELS = '--model_init_kwargs={"use_kernels": true}'
NORM = """
import types
import torch

class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        print("the hub's norm ran")
        return hidden_states

layers = types.SimpleNamespace(Norm=Norm)
"""
ATTENTION = """
def flash_attn_func(query, *_, **__):
    print("the hub's attention ran")
    return query

flash_attn_varlen_func = flash_attn_func
"""

# transformers maps no kernels to CPUs, so this rank maps one. tests/gpu has the default on a device.
RANK = """
import importlib.util, json, os, sys
import kernels, torch, transformers
from mnlaunch.findings import Failure
from mnlaunch.training import hub_access

trainer, loading, flags = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:]
norm = kernels.LayerRepository("lab/norm", layer_name="Norm", version=1)
kernels.register_kernel_mapping({"RMSNorm": {"cpu": norm}})
try:
    hub_access.before_imports(flags, built_in=trainer == "built-in")
    if trainer == "built-in":
        hub_access.after_data(flags)
    print("offline" if os.environ.get("HF_HUB_OFFLINE") else "online")
    if importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes  # as PEFT does
    model = transformers.AutoModelForCausalLM.from_pretrained(flags[0].partition("=")[2], **loading)
    model.train()
    model(torch.tensor([[5, 6]]))
except Failure as failure:
    sys.exit(str(failure.findings[0]))
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    with Hub(MODEL, tmp_path / "home") as server:
        server.kernels = {"lab/norm": NORM, "lab/attention": ATTENTION}
        yield server


def start_rank(hub, *flags, trainer="built-in", env=None, **loading):
    """`loading` is what the trainer or the script gives to `from_pretrained`."""
    command = [sys.executable, "-c", RANK, trainer, json.dumps(loading), f"--model_name_or_path={MODEL}"]
    return Process([*command, f"--dataset_name={MODEL.with_name('data')}", *flags], hub.env | (env or {}))


def lines_of(rank):
    result = rank.wait(120)
    assert result.returncode == 0, result.output
    return set(result.stdout.splitlines())


def test_a_script_that_is_online_gets_them_only_if_it_asks(hub):
    assert lines_of(start_rank(hub, trainer="script")) == {"online"}
    assert hub.kernel_requests() == []
    assert lines_of(start_rank(hub, trainer="script", use_kernels=True)) == {"online", "the hub's norm ran"}


def test_ranks_that_share_a_cache_fetch_them_once_and_go_offline(hub):
    attention = "lab/attention"
    flags = (USE_KERNELS, f"--attn_implementation={attention}")
    expected = {"offline", "the hub's norm ran", "the hub's attention ran"}
    ranks = [start_rank(hub, *flags, use_kernels=True, attn_implementation=attention) for _ in range(2)]
    assert [lines_of(rank) for rank in ranks] == [expected, expected]
    assert sum(path.endswith("/refs") for path in hub.kernel_requests()) == 2  # once for each kernel

    # The user's own variable asks as well, and a warm cache needs no hub.
    hub.requests.clear()
    assert lines_of(start_rank(hub, env={"USE_HUB_KERNELS": "1"})) == {"offline", "the hub's norm ran"}
    assert hub.requests == []


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("trainer", "trouble", "reason"),
    [
        ("built-in", "silent", "the hub does not answer"),
        ("script", "offline", "this rank is offline"),
        ("built-in", "offline", "HF_HUB_OFFLINE is set"),
        ("built-in", "missing", "404"),
    ],
)
def test_kernels_that_cannot_be_fetched_are_a_finding(hub, trainer, trouble, reason):
    hub.silent = trouble == "silent"
    hub.kernels = {}
    env = {"HF_HUB_OFFLINE": "1"} if trouble == "offline" else {}
    result = start_rank(hub, USE_KERNELS, trainer=trainer, env=env, use_kernels=True).wait(120)
    assert result.returncode == 1
    assert "hub-unavailable" in result.stderr and reason in result.stderr, result.output
    assert "Traceback" not in result.stderr
