"""Faults of the master address, the port and the membership, injected on namespace hosts."""

import signal
import sys
import time

import pytest

from tests.support.hosts import MNLAUNCH
from tests.support.preflights import PORT, await_output, command, fault, found, passed, report_of, run_all, verdict

slow = pytest.mark.slow


def test_a_url_is_not_a_master_address(two):
    finding = fault(run_all(two, master="http://node-0:29500"), "master-address-invalid")
    assert "--main_process_ip node-0 --main_process_port 29500" in finding["fix"]


@slow
def test_spaces_around_the_address_are_cleaned(two):
    passed(run_all(two, master=" node-0 "))


@slow
def test_loopback_as_the_master_of_several_machines(two):
    assert (
        "127.0.0.1 leads each machine to itself"
        in fault(run_all(two, master="127.0.0.1"), "master-address-invalid")["message"]
    )


def test_the_master_address_is_another_nodes(three):
    assert (
        "rank 1, not 0"
        in fault(run_all(three, master=three[1].address), "master-address-invalid", ["node-1"])["message"]
    )


@slow
def test_the_master_address_is_nobodys(two):
    first, second = run_all(two, master="10.77.9.9")
    assert "eth0 (10.77.0.1)" in fault([first], "master-address-invalid", ["node-0"])["message"]
    assert "no route" in fault([second], "master-unreachable", ["node-1"])["message"]


def test_a_name_that_resolves_nowhere(two):
    for host, result in zip(two.hosts, run_all(two, "--timeout=1", master="no-such-node"), strict=True):
        fault([result], "master-unresolvable", [host.name])


def test_a_name_that_resolves_to_another_nodes_loopback(two):
    (two[1].etc / "hosts").write_text("127.0.1.1 node-1 node-0\n")
    result = two[1].start(command(two, 1, "--timeout=1", master="node-0")).wait()
    assert "127.0.1.1" in fault([result], "master-unresolvable", ["node-1"])["message"]


@slow
def test_a_name_that_resolves_to_another_node(three):
    (three[1].etc / "hosts").write_text("10.77.0.2 node-1 node-0\n")
    result = three[1].start(command(three, 1, "--timeout=1", master="node-0")).wait()
    assert "10.77.0.2" in fault([result], "master-unresolvable", ["node-1"])["message"]


@slow
def test_a_name_that_resolves_differently_yet_works(two):
    two[0].ip("addr add 10.77.5.5/16 dev eth0")
    (two[1].etc / "hosts").write_text("10.77.5.5 node-0\n10.77.0.2 node-1\n")
    finding = found(passed(run_all(two, master="node-0")), "master-unresolvable")
    assert "10.77.0.1 on node-0; 10.77.5.5 on node-1" in finding["message"]


@slow
def test_a_filtered_master_port_is_reported_long_before_the_timeout(two):
    two[0].filter(f"tcp dport {PORT} drop")
    result = two[1].start(command(two, 1, "--timeout=3600")).wait()
    assert "filtered" in fault([result], "master-unreachable", ["node-1"])["message"]


@pytest.mark.parametrize(("master", "why"), [("10.77.0.1", "nobody is listening"), ("10.99.0.1", "no route")])
def test_an_unreachable_master(two, master, why):
    result = two[1].start(command(two, 1, "--timeout=0.5", master=master)).wait()
    assert why in fault([result], "master-unreachable", ["node-1"])["message"]


@slow
def test_another_program_holds_the_port(two, tmp_path):
    holder = two[0].start([sys.executable, "-u", "-m", "http.server", PORT], cwd=tmp_path)
    await_output(holder, "Serving HTTP")
    first, second = run_all(two, "--timeout=3600")
    assert f"pid {holder.popen.pid}" in fault([first], "port-in-use", ["node-0"])["message"]
    assert "not mnlaunch" in fault([second], "port-in-use")["message"]


def test_another_job_holds_the_port_and_is_not_disturbed(three):
    coordinator = three[0].start(command(three, 0, "--set=name=first", nodes=2))
    await_output(coordinator, "Not arrived: 1")
    others = [three[rank].start(command(three, rank, "--set=name=second", nodes=2)) for rank in (0, 1)]
    for other, code in zip(others, ["port-in-use", "job-mismatch"], strict=True):
        result = other.wait()
        assert "port" in fault([result], code)["fix"] and "first" not in result.output
    follower = three[2].start(command(three, 1, "--set=name=first", nodes=2))
    assert [node["name"] for node in passed([coordinator.wait(), follower.wait()])["nodes"]] == ["node-0", "node-2"]


def test_a_node_with_the_name_but_other_options_learns_nothing_and_ends_nothing(three):
    coordinator = three[0].start(command(three, 0, "--set=env.NOTE=private", nodes=2))
    mistaken = three[2].start(command(three, 1, nodes=2)).wait()
    assert "do not have the same job" in fault([mistaken], "job-mismatch", ["node-2"])["message"]
    assert "private" not in mistaken.output
    await_output(coordinator, f"Refused: {three[2].address}, which has another job file")
    passed([three[1].start(command(three, 1, "--set=env.NOTE=private", nodes=2)).wait(), coordinator.wait()])


def test_a_missing_node_is_waited_for_aloud_then_named(three):
    first = three[0].start(command(three, 0))
    await_output(first, "Not arrived: 1-2")
    results = [three[1].start(command(three, 1, "--timeout=3")).wait(), first.wait()]
    finding = fault(results, "node-missing", ["node 2"])
    assert "Arrived: node rank 0-1 (node-0 and node-1). Not arrived: 2." in finding["message"]
    assert all("Not arrived: 2." in result.stderr for result in results)


@slow
def test_nodes_start_in_any_order_and_may_start_again(three):
    early = three[2].start(command(three, 2))
    await_output(early, "nobody is listening")
    time.sleep(8)  # longer than any fault is given
    master = three[0].start(command(three, 0))
    await_output(master, "node rank 0,2")
    early.popen.send_signal(signal.SIGINT)
    assert "Traceback" not in early.wait().output
    await_output(master, "node rank 0 (node-0). Not arrived: 1-2")
    passed([process.wait() for process in [master, *(three[rank].start(command(three, rank)) for rank in (1, 2))]])


@slow
def test_node_0_dies_during_the_rendezvous(three):
    first, second = (three[rank].start(command(three, rank)) for rank in (0, 1))
    await_output(second, "Not arrived: 2")
    first.popen.kill()
    assert "lost it before the verdict" in fault([second.wait()], "master-unreachable")["message"]


def test_two_nodes_claim_rank_0(two):
    finding = fault(run_all(two, each={1: {"rank": 0}}), "duplicate-node-rank", ["node-0", "node-1"])
    assert "Nobody claims 1" in finding["message"]


@slow
def test_two_nodes_claim_rank_1(three):
    fault(run_all(three, each={2: {"rank": 1}}), "duplicate-node-rank", ["node-1", "node-2"])


@slow
@pytest.mark.parametrize("ranks", [(0, 0), (0, 1)])
def test_one_host_started_twice(two, ranks):
    processes = [two[0].start(command(two, rank)) for rank in ranks]
    finding = fault([process.wait() for process in processes], "duplicate-node-rank", ["node-0"])
    assert "started 2 times" in finding["message"]


def test_nodes_disagree_on_the_processes(two):
    finding = fault(run_all(two, each={1: {"procs": 2}}), "world-size-mismatch", ["node-1"])
    assert "1 on node-0; 2 on node-1" in finding["message"]


@slow
@pytest.mark.parametrize("each", [{0: {"nodes": 3}}, {1: {"rank": 2}}, {0: {"rank": 1}, 1: {"rank": 2}}])
def test_nodes_disagree_on_the_nodes_or_a_rank_is_out_of_range(two, each):
    fault(run_all(two, each=each), "world-size-mismatch", ["node-1"])


_UNAUTHENTICATED = f"""
import socket, time
def call(data=b""):
    sock = socket.create_connection(("10.77.0.1", {PORT}))
    try:
        sock.sendall(data)
    except OSError:
        pass
    return sock
def framed(data):
    return len(data).to_bytes(4) + data
held = [call() for _ in range(600)]
for _ in range(50):
    call().close()
for data in (b"GET / HTTP/1.1\\r\\n\\r\\n", b"\\xff" * 4 + b"x" * 3_000_000, framed(b"[" * 4000), framed(b"[]"),
             b"\\0\\0", framed(b"\\xff\\xfe"), framed(b'{{"proof": []}}'), framed(b'{{"proof": "\\\\ud800"}}')):
    held.append(call(data))
print("all sent", flush=True)
time.sleep(120)
"""


def test_unauthenticated_callers_neither_join_nor_crash_the_listener(three):
    coordinator = three[0].start(["sh", "-c", 'ulimit -n 500 && exec "$@"', "sh", *command(three, 0, nodes=2)])
    await_output(coordinator, "Not arrived: 1")
    await_output(three[2].start([sys.executable, "-c", _UNAUTHENTICATED]), "all sent")
    results = [three[1].start(command(three, 1, nodes=2)).wait(), coordinator.wait()]
    assert len(passed(results)["nodes"]) == 2


def test_a_node_without_the_secret_is_refused(three):
    secret = {"MNLAUNCH_SECRET": "correct horse"}
    coordinator = three[0].start(command(three, 0, nodes=2), secret)
    fault([three[2].start(command(three, 1, nodes=2)).wait()], "secret-mismatch", ["node-2"])
    results = [three[1].start(command(three, 1, nodes=2), secret).wait(), coordinator.wait()]
    passed(results)
    assert not any("horse" in result.output for result in results)


def test_only_allowed_variables_leave_a_node(two):
    env = {"HF_TOKEN": "tok-1", "NCCL_PLUGIN_TOKEN": "tok-2", "HOBBY": "tok-3", "NCCL_ALGO": "Ring"}
    env["MNLAUNCH_SECRET"] = "tok-5"
    results = run_all(two, each={0: {"flags": ["--set=env.MINE=tok-4"]}}, env=env)
    assert verdict(results)["nodes"][1]["env"]["NCCL_ALGO"] == "Ring"
    assert "env.MINE" in fault(results, "job-mismatch")["message"]
    assert "tok-" not in results[0].output


def test_runs_back_to_back_and_the_port_is_free_at_once(two):
    bind = f"{sys.executable} -c 'import socket; socket.create_server((\"\", {PORT}))'"
    script = ["sh", "-c", f'"$@" && "$@" && {bind}', "sh"]
    for result in run_all(two, each={0: {"wrap": script}, 1: {"wrap": script}}):
        assert (result.returncode, result.stdout.count('"ok": true')) == (0, 2), result.output


def test_kubernetes_variables_and_an_accelerate_config_need_no_flags(two, tmp_path):
    config = tmp_path / "accelerate.yaml"
    config.write_text("distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 4\nmachine_rank: 0\n")
    base = [*MNLAUNCH, "preflight", "--no-collective", "--json", "--timeout=60"]
    pet = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_ADDR": "node-0"}
    processes = [
        two[0].start(base, {**pet, "PET_NODE_RANK": "0"}),
        two[1].start([*base, f"--config_file={config}"], {"MASTER_ADDR": "node-0", "NODE_RANK": "1"}),
    ]
    layout = passed([one.wait() for one in processes])["layout"]
    assert layout == {"nodes": 2, "procs_per_node": 2, "tp": 1, "cp": 1, "dp": 4}


@slow
def test_node_0_behind_a_service_address(two):
    for host in two.hosts:
        rule = f"type nat hook output priority -100; ip daddr 10.77.8.8 dnat to {two[0].address};"
        host.run("nft", "-f", "-", input=f"table ip service {{\nchain out {{ {rule} }}\n}}\n")
    assert [node["address"] for node in report_of(run_all(two, master="10.77.8.8")[0])["nodes"]] == [
        "10.77.0.1",
        "10.77.0.2",
    ]
