"""Which rank is called slow, from made-up timings; and how a rank takes its timings."""

import copy
import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from mnlaunch.supervision.rank import layer_timer
from mnlaunch.supervision.rank.heartbeat import Heartbeat, _MainStack
from mnlaunch.supervision.rank.layer_timer import LayerTimer, layers_to_time
from mnlaunch.supervision.stalls import LayerTimes, RankState
from mnlaunch.supervision.stragglers import StragglerWatch

RANKS = 8


def named(one_step, steps=200):
    """The slow ranks of a run in which `one_step(rank, step)` gives a rank's waiting share and its layers' times."""
    watch, states, found = StragglerWatch(), {rank: RankState("training", 0) for rank in range(RANKS)}, []
    for step in range(1, steps + 1):
        for rank, state in states.items():
            waiting, layers = one_step(rank, step)
            totals = LayerTimes(*(vars(state.layers)[name] + value for name, value in vars(layers).items()))
            waiting_samples = state.waiting_samples + round(20 * waiting)
            states[rank] = replace(state, step=step, samples=20 * step, waiting_samples=waiting_samples, layers=totals)
        found += watch.observe(states)
    return found


def on_gpu(tokens, slowdown=1.0, idle=0.0):
    """As under NCCL, the rank always seems to wait. A product takes 100 us, and 1 us for each token."""
    return 1.0, LayerTimes(1, tokens, (100 + tokens) * 1e-6 * slowdown + idle, launch_seconds=30e-6 + idle)


def test_a_throttled_gpu_is_named_once_among_rows_of_any_length():
    lengths = random.Random(0)
    (found,) = named(lambda rank, _: on_gpu(lengths.randint(200, 4000), slowdown=2 if rank == 5 else 1))
    assert found.rank == 5 and 1.3 <= found.gpu_slowdown <= 2


@pytest.mark.parametrize(
    "one_step",
    [
        pytest.param(lambda rank, _: on_gpu(4000 if rank < 2 else 500), id="a TP group with long rows"),
        pytest.param(lambda rank, _: on_gpu(10 if rank == 0 else 2000), id="short rows"),
        pytest.param(lambda rank, _: on_gpu(2000, slowdown=1.15 if rank == 0 else 1), id="a weaker GPU"),
        pytest.param(lambda rank, _: on_gpu(100, idle=0.001 if rank == 0 else 0), id="a GPU that awaits its host"),
        pytest.param(lambda rank, step: on_gpu(2000, 3 if rank == 0 and step % 20 < 3 else 1), id="brief throttling"),
    ],
)
def test_healthy_gpus_raise_no_alarm(one_step):
    assert named(one_step) == []


def test_rows_of_random_lengths_raise_no_alarm():
    lengths = random.Random(0)
    assert named(lambda *_: on_gpu(int(lengths.lognormvariate(6, 1)) + 1), steps=2000) == []


@pytest.mark.parametrize(("tokens", "slow"), [(100, [3]), (300, [])])
def test_a_rank_that_the_others_wait_for_is_slow_unless_its_rows_are_longer(tokens, slow):
    def on_cpu(rank, _):
        return (0.1, LayerTimes(1, tokens)) if rank == 3 else (0.7, LayerTimes(1, 100))

    assert [found.rank for found in named(on_cpu)] == slow


def test_time_in_the_data_loader_is_no_waiting_while_nccl_still_shows_a_collective(monkeypatch):
    monkeypatch.setattr("mnlaunch.compat.torch.flight_recorder.pending", lambda: True)
    heartbeat = SimpleNamespace(
        phase="training", step=1, _sampled=RankState(), _stack=_MainStack([], ""), _in_torch=threading.Lock()
    )
    Heartbeat._sample(heartbeat)
    list(DataLoader([1, 2], collate_fn=lambda _: Heartbeat._sample(heartbeat)))
    assert (heartbeat._sampled.samples, heartbeat._sampled.waiting_samples) == (3, 1)


def small_model():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)), nn.Linear(8, 1000))


def test_the_timed_layers_are_spread_over_the_model_and_never_its_head():
    model = small_model()
    assert layers_to_time(model) == [model[0], model[2], model[4], model[6]]
    assert layers_to_time(nn.Linear(8, 8)) == []


def test_only_training_is_counted_and_the_model_can_still_be_copied_and_compiled():
    model = small_model()
    timer = LayerTimer(model)
    model(torch.ones(3, 8))
    with torch.no_grad():
        copy.deepcopy(model)(torch.ones(50, 8))
    torch.compile(model, backend="eager", fullgraph=True)(torch.ones(50, 8))
    assert timer.end_step(LayerTimes()) == LayerTimes()
    timer.remove()
    model(torch.ones(50, 8))
    assert timer.end_step(timer.end_step(LayerTimes())) == LayerTimes(calls=4, work=4 * 3 * 8 * 8)


@pytest.mark.parametrize(("device_has_caught_up", "seconds"), [(True, 0.004), (False, 0)])
def test_events_leave_out_collectives_in_hooks_and_are_never_waited_for(monkeypatch, device_has_caught_up, seconds):
    device = SimpleNamespace(milliseconds=0)

    class FakeEvent:
        """It has no `synchronize`."""

        def __init__(self):
            self.time = device.milliseconds

        def query(self):
            return device_has_caught_up

        def elapsed_time(self, end):
            assert device_has_caught_up
            return end.time - self.time

    class OnGpu(torch.Tensor):
        is_cuda = True

    class Product(nn.Linear):
        def forward(self, inputs):
            device.milliseconds += 2
            return inputs

    def collective(*_):
        device.milliseconds += 100

    monkeypatch.setattr(layer_timer, "_recorded_event", FakeEvent)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    model = nn.Sequential(Product(8, 8), Product(8, 8))
    for layer in model:
        layer.register_forward_pre_hook(collective)
        layer.register_forward_hook(collective, prepend=True)
    timer = LayerTimer(model)
    model(torch.ones(3, 8).as_subclass(OnGpu))
    assert timer.end_step(timer.end_step(LayerTimes())).device_seconds == pytest.approx(seconds)
