"""The coordinator's decisions, from scripted reports and a scripted clock."""

import signal
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.findings import Finding
from mnlaunch.runtime.messages import Message, decode, encode
from mnlaunch.supervision import faults
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.messages import (
    Done,
    Dump,
    FilesWritten,
    Launch,
    NodeHeartbeat,
    Prepare,
    Ready,
    RequestStop,
    Saved,
    Sick,
    Signal,
    Stacks,
    StopAt,
    StopOffer,
)
from mnlaunch.supervision.policy import Policy
from mnlaunch.supervision.stalls import LayerTimes, RankState, culprits
from mnlaunch.supervision.verdict import Topology, Verdict

RESET = "RuntimeError: [/gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4242"
TIMEOUT = 30


class Cluster:
    """Nodes of 2 ranks, all at step 7."""

    def __init__(self, nodes=2, started=True):
        self.now, self.orders, self.silent = 0.0, [], set()
        self.states = [RankState("training", 7, collectives={"0": 70}, place="t.py:1 in f") for _ in range(2 * nodes)]
        topology = Topology([f"gpu-{node}" for node in range(nodes)], [Logs(Path("/logs"))] * nodes, 2)
        self.policy = Policy(topology, TIMEOUT, "stamp", self.orders.append)
        if started:
            for node in range(nodes):
                self.say(node, Ready("/logs", 0, []))
                self.say(node, FilesWritten())
            self.orders.clear()

    def say(self, node, message):
        self.policy.hear(node, decode(encode(message), Message), self.now)

    def fault(self, fault):
        self.say(fault.rank // 2, fault)

    def raises(self, rank, error):
        trace = f'Traceback (most recent call last):\n  File "t.py", line 1, in f\n{error}\n'
        self.fault(faults.raised(rank, error, "t.py:1 in f", trace, f"/logs/rank-{rank}.log"))

    def wait_for(self, late):
        for rank, state in enumerate(self.states):
            if rank != late:
                state.collectives, state.waiting = {"0": 71}, True

    def run(self, seconds, each_heartbeat=lambda rank, state: None):
        end = self.now + seconds
        while self.now < end:
            self.now += 0.5
            for rank, state in enumerate(self.states):
                each_heartbeat(rank, state)
            for node in set(range(len(self.states) // 2)) - self.silent:
                self.say(node, NodeHeartbeat(self.states[2 * node : 2 * node + 2]))
            if verdict := self.policy.decide(self.now):
                assert decode(encode(verdict), Verdict) == verdict
                return verdict
        return None


def text(verdict):
    return "\n".join(map(str, verdict.findings))


@pytest.mark.parametrize("cause_first", [True, False])
def test_a_reset_is_never_the_cause(cause_first):
    cluster = Cluster()
    reports = [(3, "ValueError: no label"), (0, RESET), (1, RESET)]
    for rank, error in reports if cause_first else reversed(reports):
        cluster.raises(rank, error)
    verdict = cluster.run(2)
    assert "Rank 3 on gpu-1 raised an error after step 7.\n  ValueError: no label" in text(verdict)
    assert "/logs/rank-3.log" in text(verdict) and "Connection" not in text(verdict) and verdict.retry


def test_a_kill_outranks_an_unknown_error_that_was_heard_first():
    cluster = Cluster()
    cluster.raises(0, "DistError: something new")
    cluster.fault(faults.exited(2, -9, "", "log", out_of_memory=True))
    assert "Rank 2 on gpu-1 was killed by the kernel's OOM killer" in text(cluster.run(2))


def test_resets_wait_for_a_silent_node():
    cluster = Cluster(3)
    cluster.run(1)
    cluster.silent = {2}
    cluster.raises(0, RESET)
    assert "Node 2 (gpu-2, ranks 4-5) was lost after step 7" in text(cluster.run(12))


def test_node_0_knows_when_it_is_the_one_cut_off():
    cluster = Cluster(3)
    cluster.silent = {1, 2}
    assert cluster.run(12).findings[0].nodes == ("gpu-0",)


def test_a_collective_time_out_names_the_rank_that_never_came():
    cluster = Cluster()
    cluster.wait_for(2)
    cluster.raises(0, "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation to complete")
    assert "Rank 2 on gpu-1 is stuck" in text(cluster.run(19))


def test_errors_that_only_repeat_are_not_retried():
    cluster = Cluster()
    cluster.raises(1, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
    verdict = cluster.run(2)
    assert verdict.findings[0].code == "gpu-out-of-memory" and verdict.findings[0].fix and not verdict.retry


def test_a_ranks_findings_are_shown_as_they_are():
    cluster, finding = Cluster(), Finding("some-code", "It cannot work.", "do this.", file="t.py", line=3)
    cluster.fault(faults.refused(2, [finding], "log"))
    verdict = cluster.run(2)
    assert verdict.findings[0] == replace(finding, nodes=("gpu-1",)) and not verdict.retry


def test_a_crash_shows_where_and_hides_secrets():
    log = f'token hf_{"a" * 34}\nFatal Python error: Segfault\n\nCurrent thread 0x1:\n  File "t.py", line 9 in g'
    fault = faults.exited(0, -signal.SIGSEGV, log, "log")
    assert (fault.what, fault.detail) == ("was killed by SIGSEGV", "token ***\nat t.py:9 in g")


def spin(rank, state):
    state.cpu_seconds += 0.5


@pytest.mark.parametrize(("severity", "first"), [("error", "gpu-unhealthy"), ("warning", "rank-killed")])
def test_a_sick_gpu_is_a_warning_until_the_run_fails(severity, first):
    cluster = Cluster()
    cluster.say(1, Sick(Finding("gpu-unhealthy", "GPU 0 reported Xid 79.", "", severity)))
    assert cluster.run(3) is None and [order.finding.severity for order in cluster.orders] == ["warning"]
    cluster.fault(faults.exited(0, -signal.SIGABRT, "", "log"))
    verdict = cluster.run(3)
    assert [finding.code for finding in verdict.findings if finding.severity == "error"] == [first]
    assert [finding.nodes for finding in verdict.findings if finding.code == "gpu-unhealthy"] == [("gpu-1",)]


def waiting_in(collective, function, line):
    torch = f"/v/site-packages/torch/distributed/distributed_c10d.py:1 in {collective}"
    return [torch, f"/v/site-packages/library.py:1 in {function}", f"t.py:{line} in <module>"]


def test_spinning_in_a_step_or_in_nccl_is_a_stall():
    cluster = Cluster()
    cluster.wait_for(2)
    assert cluster.run(TIMEOUT + 2, spin) is None and cluster.orders == [Dump(stacks=True)]
    cluster.say(0, Stacks([waiting_in("all_reduce", "step", 9)] * 2))
    cluster.say(1, Stacks([["t.py:5 in spin"], waiting_in("all_reduce", "step", 9)]))
    verdict = cluster.run(2)
    assert "Rank 2 on gpu-1 is stuck after step 7" in text(verdict) and "t.py:5 in spin" in text(verdict)
    assert "Ranks 0 on gpu-0, 1 on gpu-0 and 3 on gpu-1: in all_reduce, under step() from t.py:9" in text(verdict)


@pytest.mark.parametrize(
    ("collectives", "code"),
    [
        ([{"0": 71}] * 4, "collective-mismatch"),  # in one group
        ([{"0": 70, "dp": 8}, {"0": 71}, {"0": 71, "dp": 7}, {"0": 71}], "collective-mismatch"),  # in a circle
        ([{"0": 70, "tp": 7}, {"0": 71, "tp": 7}, {"0": 71}, {"0": 71}], "rank-stalled"),  # rank 0 is only behind
    ],
)
def test_ranks_in_different_collectives_are_no_fault_of_the_network(collectives, code):
    cluster = Cluster()
    for state, counts in zip(cluster.states, collectives, strict=True):
        state.collectives, state.waiting = counts, True
    assert cluster.run(TIMEOUT + 2) is None
    others = waiting_in("barrier", "wait_for_everyone", 14)
    cluster.say(0, Stacks([waiting_in("all_gather", "save_model", 12), others]))
    cluster.say(1, Stacks([others, others]))
    verdict = cluster.run(2)
    assert verdict.findings[0].code == code and "network" not in text(verdict)
    assert "3 on gpu-1: in barrier, under wait_for_everyone() from t.py:14" in text(verdict)


def test_ranks_that_all_wait_blame_none():
    cluster = Cluster()
    cluster.wait_for(None)
    verdict = cluster.run(TIMEOUT + 10, spin)
    assert "All ranks wait in a collective" in text(verdict) and not verdict.findings[0].nodes


@pytest.mark.parametrize("phase", ["starting", "evaluating", "saving", "finishing"])
def test_moving_data_is_warned_about_at_each_doubling_and_mere_computing_is_a_stall_in_the_end(phase):
    cluster = Cluster()
    cluster.wait_for(0)
    cluster.states[0].phase = phase

    def write(rank, state):
        state.bytes_moved += 1 << 20

    assert cluster.run(12 * TIMEOUT, write) is None
    waits = [int(order.finding.message.split()[3]) for order in cluster.orders]
    assert waits == pytest.approx([2 * TIMEOUT, 4 * TIMEOUT, 8 * TIMEOUT], abs=4)
    assert all("rank 0 on gpu-0 is" in order.finding.message for order in cluster.orders)
    cluster.orders.clear()
    assert cluster.run(9 * TIMEOUT, spin) is None
    assert [order.finding.code for order in cluster.orders] == ["no-progress"]
    assert "Rank 0 on gpu-0 is stuck" in text(cluster.run(2 * TIMEOUT, spin))


def test_a_rank_that_moves_data_for_ever_is_a_stall_in_the_end():
    cluster = Cluster()
    cluster.wait_for(0)
    cluster.states[0].phase = "starting"

    def read(rank, state):
        state.bytes_moved += 1 << 20

    assert cluster.run(29 * TIMEOUT, read) is None
    assert f"over {30 * TIMEOUT} s" in cluster.orders[-1].finding.fix
    assert "Rank 0 on gpu-0 is stuck after step 7; the other ranks wait. No progress for 90" in text(
        cluster.run(2 * TIMEOUT, read)
    )


def test_a_monitors_bursts_do_not_hide_a_stall():
    cluster = Cluster()
    cluster.wait_for(0)
    cluster.states[0].phase = "evaluating"

    def monitor(rank, state):
        if cluster.now % 10 == 0:
            state.bytes_moved, state.cpu_seconds = state.bytes_moved + 200_000, state.cpu_seconds + 0.1

    assert "Rank 0 on gpu-0 is stuck after step 7 while evaluating" in text(cluster.run(TIMEOUT + 10, monitor))


@pytest.mark.parametrize(("phase", "in_disk_sleep"), [("saving", False), ("finishing", True), ("starting", True)])
def test_a_save_that_blocks_in_close_is_warned_about_and_ends_the_run_only_much_later(phase, in_disk_sleep):
    cluster = Cluster()
    cluster.wait_for(2)
    cluster.states[2].phase, cluster.states[2].in_disk_sleep = phase, in_disk_sleep
    assert cluster.run(9 * TIMEOUT) is None
    warning, _at_4x, _at_8x = cluster.orders
    assert "rank 2 on gpu-1 is" in warning.finding.message and "slow storage" in warning.finding.fix
    assert "Rank 2 on gpu-1 is stuck" in text(cluster.run(2 * TIMEOUT))


@pytest.mark.parametrize("change", [{"process": "stopped"}, {"waiting": True}, {"phase": "training"}])
def test_a_save_excuses_no_rank_that_is_stopped_or_waits_for_another(change):
    cluster = Cluster()
    cluster.wait_for(2)
    cluster.states[2] = replace(cluster.states[2], **{"phase": "saving", "in_disk_sleep": True, **change})
    assert cluster.run(TIMEOUT + 10).findings[0].code == "rank-stalled"


@given(st.integers(1, 4), st.integers(1, 4), st.data())
def test_the_culprit_is_found_through_a_chain_of_waiting(tp, dp, data):
    """Its TP neighbours wait for it, and so are behind in their own DP groups."""
    late = data.draw(st.integers(0, tp * dp - 1))
    states = {}
    for rank in range(tp * dp):
        blocked = rank // tp == late // tp
        counts = {f"tp{rank // tp}": 5 + (rank != late), f"dp{rank % tp}": 9 + (not blocked)}
        states[rank] = RankState(collectives=counts, waiting=rank != late)
    assert culprits(states) == [late]


@pytest.mark.parametrize(("waits", "slow"), [((4, 4, 0, 4), ["gpu-1"]), ((3, 4, 3, 4), []), ((0, 0, 0, 5), [])])
def test_only_a_rank_that_all_wait_for_is_slow(waits, slow):
    def step(rank, state):
        state.step, state.events = state.step + 1, state.events + 1
        state.samples, state.waiting_samples = state.samples + 5, state.waiting_samples + waits[rank]

    cluster = Cluster()
    assert cluster.run(100, step) is None
    assert [node for order in cluster.orders for node in order.finding.nodes] == slow


def test_a_throttled_gpu_is_named_although_every_rank_seems_to_wait():
    def step(rank, state):
        state.step, state.events = state.step + 1, state.events + 1
        state.samples = state.waiting_samples = state.samples + 5
        steps = state.step - 7
        state.layers = LayerTimes(steps, steps * 1000, device_seconds=steps * (0.002 if rank == 3 else 0.001))

    cluster = Cluster()
    assert cluster.run(100, step) is None
    (warning,) = cluster.orders
    assert "Rank 3 on gpu-1 is persistently slow: its GPU takes 2.0 times as long" in warning.finding.message


def offer(cluster, *offers):
    cluster.say(1, Signal(signal.SIGUSR1))
    cluster.say(0, Signal(signal.SIGUSR1))
    for rank, (phase, step) in enumerate(offers):
        cluster.say(rank // 2, StopOffer(rank, phase, step))


def test_ranks_stop_at_the_latest_step_offered_and_only_once_all_have_saved():
    cluster = Cluster()
    offer(cluster, ("training", 8), ("training", 9), ("saving", 8), ("training", 8))
    assert cluster.orders == [RequestStop(signal.SIGUSR1), StopAt(9)]
    for rank in range(4):
        assert cluster.run(1) is None
        cluster.say(rank // 2, Saved(rank, 9))
    verdict = cluster.run(1)
    assert (verdict.requeue, verdict.step, verdict.exit_status) == (True, 9, 128 + signal.SIGUSR1)


def test_a_stop_before_training_saves_nothing_and_one_after_it_lets_the_run_finish():
    early, late = Cluster(), Cluster()
    offer(early, *[("starting", 1)] * 4)
    assert (verdict := early.run(1)).outcome == "stopped" and not verdict.requeue
    offer(late, *[("finishing", 8)] * 4)
    assert late.run(5) is None
    late.say(0, Done())
    late.say(1, Done())
    assert late.run(1).outcome == "finished"


def test_torchruns_sigterm_to_a_failed_ranks_neighbour_is_no_request_to_stop():
    cluster = Cluster()
    cluster.fault(faults.exited(2, -9, "", "log"))
    cluster.say(1, Signal(signal.SIGTERM, rank=3))
    assert cluster.run(2).retry


def test_nothing_starts_before_every_node_is_ready_or_after_one_has_refused():
    willing, refusing = Cluster(started=False), Cluster(started=False)
    for cluster in (willing, refusing):
        cluster.say(1, Ready("/b", 0, []))
        assert cluster.run(2 * TIMEOUT) is None and not cluster.orders
    willing.say(0, Ready("/a", 3, []))
    assert willing.orders == [Prepare("stamp", ["/a", "/b"], 3)]
    refusal = Finding("output-taken", "It holds results.")
    refusing.say(0, Ready("/a", 0, [refusal]))
    assert refusing.run(1) == Verdict("failed", [refusal]) and not refusing.orders


def test_no_node_reads_the_generated_files_while_another_may_replace_them():
    cluster = Cluster(started=False)
    for node in (0, 1):
        cluster.say(node, Ready("/logs", 0, []))
    cluster.say(0, FilesWritten())
    assert cluster.run(2 * TIMEOUT) is None and Launch() not in cluster.orders
    cluster.say(1, FilesWritten())
    assert cluster.run(TIMEOUT - 1) is None and cluster.orders[1:] == [Launch()]
