"""The checks as pure functions, for what namespace hosts cannot show."""

import asyncio
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.cluster import nccl
from mnlaunch.cluster.gpus import Gpu
from mnlaunch.cluster.interfaces import Interface
from mnlaunch.cluster.limits import Limits
from mnlaunch.cluster.rdma import RdmaPort
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from
from mnlaunch.preflight import routes
from mnlaunch.preflight.checks import agreement, collective, hardware, interfaces, links, master, paths
from mnlaunch.preflight.collective import CollectiveRank, WorkerState
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.messages import Downloaded, Reached, RoutesFound
from mnlaunch.preflight.network import Network, pairs_to_probe, survey
from mnlaunch.preflight.report import describe
from mnlaunch.preflight.storage import Output, inputs_of

UP, DOWN = RdmaPort("mlx5_0", 1, "ACTIVE", "InfiniBand", "400 Gb/sec"), RdmaPort("mlx5_1", 1, "DOWN")
EFA = RdmaPort("rdmap79s0", 1, "ACTIVE", "Unspecified", "100 Gb/sec", "efa")
LOG = """\
gpu-1:812:812 [1] NCCL INFO NCCL version 2.27.3+cuda12.9
gpu-1:812:840 [1] NCCL INFO NET/IB : No device found.
gpu-1:812:840 [1] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.2<0>
gpu-1:812:840 [1] NCCL INFO Using network Socket
"""


def cluster(count, **common):
    def node(rank):
        own = (
            Interface("docker0", ("172.17.0.1/16",), mbps=400_000),
            Interface("eth0", (f"10.0.0.{rank + 1}/24",), mbps=1000),
            Interface("ib0", (f"10.{rank // 2 + 1}.0.{rank + 1}/24",), mbps=200_000),  # a subnet for each rack
        )
        gpus = tuple(Gpu(f"GPU-{rank}-{index}", "NVIDIA H100", 80 << 30, 0) for index in range(2))
        limits = Limits(64, 1 << 40, 1 << 36)
        facts = Facts(rank, f"gpu-{rank}", count, 2, limits, device="cuda", interfaces=own, gpus=gpus)
        return replace(facts, via=own[1].address, **common)

    return [node(rank) for rank in range(count)]


def said(findings):
    return [(finding.code, finding.severity, finding.nodes) for finding in findings]


@pytest.mark.parametrize(
    ("rates", "taken", "codes"),
    [
        ([6e8], "ib0", []),
        ([4e8, 1e9], "ib0", []),
        ([4e8, 0, 4e8, 1e9], "ib0", []),
        ([4e8] * 4, "eth0", ["slow-network"]),
    ],
)
def test_the_fastest_links_are_passed_over_only_if_they_lose_every_round(rates, taken, codes):
    nodes, left = cluster(2), list(rates)

    async def ask(requests, reply):
        if reply is Reached:
            return {rank: Reached([""] * len(request.targets)) for rank, request in requests.items()}
        if reply is RoutesFound:
            return {rank: RoutesFound([""] * len(request.peers)) for rank, request in requests.items()}
        on_ib0 = requests[0].target.address == "10.1.0.2"
        return dict.fromkeys(requests, Downloaded(left.pop(0) if on_ib0 else 1e9))

    options = SimpleNamespace(all_pairs=False, launching=True)
    network = asyncio.run(survey(SimpleNamespace(ask=ask), nodes, options))
    assert [one.name for one in network.plan] == [taken] * 2 and not left
    assert [finding.code for finding in network.findings if finding.severity != "info"] == codes


@given(st.integers(2, 600))
def test_partners_grow_as_log_n_and_cover_every_pair_of_a_small_job(count):
    pairs = set(pairs_to_probe(count))
    assert all(source != to and (to, source) in pairs for source, to in pairs)
    assert len(pairs) == count * (count - 1) if count <= 32 else len(pairs) <= count * 2 * math.ceil(math.log2(count))


def test_all_pairs_on_request():
    assert len(pairs_to_probe(40, all_pairs=True)) == 40 * 39


@given(st.data(), st.integers(5, 130))
def test_bad_nodes_are_isolated_and_no_good_one_is_blamed(data, count):
    ways = data.draw(st.dictionaries(st.integers(0, count - 1), st.sampled_from(["in", "out", "in out"]), max_size=2))
    tried = pairs_to_probe(count)
    failed = {(source, to) for source, to in tried if "in" in ways.get(to, "") or "out" in ways.get(source, "")}
    blame = links.isolate(failed, tried)
    assert (sorted(blame.unreachable + blame.no_egress), blame.links) == (sorted(ways), [])


def test_auto_ranks_a_routed_fast_network_first_and_never_a_bridge():
    assert [{one.name for one in plan} for plan in routes.plans(cluster(4))] == [{"ib0"}, {"eth0"}]


def test_a_users_variable_is_never_replaced():
    (node,) = cluster(1, env={"NCCL_SOCKET_IFNAME": "ib"}, interface="eth0")
    assert routes.environment(node, node.interfaces[1]) == {"GLOO_SOCKET_IFNAME": "eth0"}
    assert said(interfaces.check_settings([node])) == [("env-mismatch", "warning", ("gpu-0",))]


@pytest.mark.parametrize("env", [{"NCCL_SOCKET_IFNAME": "ens"}, {"GLOO_SOCKET_IFNAME": "eth0,ib"}])
def test_a_variable_that_selects_nothing(env):
    nodes = cluster(2, env=env, device="cuda" if "NCCL_SOCKET_IFNAME" in env else "cpu")
    assert said(interfaces.check_settings(nodes)) == [("interface-missing", "error", ("gpu-0", "gpu-1"))]


def link_findings(nodes):
    """With eth0 as the plan, on a cluster where nothing else can be reached."""
    outcomes = [{one.address: "" if one.name == "eth0" else "no route" for one in node.interfaces} for node in nodes]
    probes = links.Probes({(source, to): outcomes[to] for source, to in pairs_to_probe(len(nodes))})
    return said(links.check_links(nodes, tuple(node.interfaces[1] for node in nodes), probes))


@pytest.mark.parametrize("stale", ["ens5", "^docker0,lo", "=eth0", "docker0"])
def test_gloos_interface_stops_only_a_job_that_uses_gloo(stale):
    for device, beside_nccl, stops in [("cuda", False, False), ("cuda", True, True), ("cpu", False, True)]:
        nodes = cluster(2, env={"GLOO_SOCKET_IFNAME": stale}, device=device, gloo_beside_nccl=beside_nccl)
        severities = {severity for _, severity, _ in said(interfaces.check_settings(nodes)) + link_findings(nodes)}
        assert ("error" in severities) == stops


@pytest.mark.parametrize(
    ("facts", "env", "passes"),
    [
        ({}, {}, False),
        ({"rdma": (UP,)}, {}, True),
        ({"rdma": (UP,)}, {"NCCL_NET": "Socket"}, False),
        ({"rdma": (EFA,)}, {}, False),
        ({"rdma": (EFA,), "net_plugin": "libnccl-net.so"}, {"NCCL_IB_DISABLE": "1"}, True),
        ({"net_plugin": "libnccl-net.so"}, {}, True),
        ({"net_plugin": "libnccl-net.so"}, {"NCCL_NET": "socket"}, False),
    ],
)
def test_nccls_later_interfaces_matter_only_when_it_sends_over_sockets(facts, env, passes):
    nodes = cluster(2, env={"NCCL_SOCKET_IFNAME": "^docker", **env}, **facts)
    assert link_findings(nodes) == ([] if passes else [("interface-unreachable", "error", ("gpu-0", "gpu-1"))])


def test_a_plugin_that_left_nccl_on_unreachable_sockets_is_named():
    nodes = cluster(2, env={"NCCL_SOCKET_IFNAME": "^docker"}, net_plugin="libnccl-net.so")
    states = [WorkerState(transport="Socket", ranks={rank: CollectiveRank("world")}) for rank in range(2)]
    assert "every interface in NCCL_SOCKET_IFNAME" in collective.check_collective(nodes, states, 120)[0].fix


@pytest.mark.parametrize(("plugin", "advice"), [("", "through aws-ofi-nccl"), ("libnccl-net.so", "fi_info -p efa")])
def test_efa_needs_its_plugin_and_not_libibverbs(plugin, advice):
    nodes = cluster(2, rdma=(EFA,), net_plugin=plugin, env={"NCCL_IB_DISABLE": "1", "NCCL_IB_HCA": "mlx5"})
    (finding,) = hardware.check_transport(nodes, ["Socket"] * 2)
    assert advice in finding.fix and "libibverbs" not in finding.fix
    assert hardware.check_hardware(nodes) == []


def test_a_missing_compiler_is_an_error_only_where_triton_is_sure_to_run():
    nodes = cluster(3, triton_lacks=("gcc or clang",))
    nodes[1], nodes[2] = replace(nodes[1], runs_triton=True), replace(nodes[2], triton_lacks=())
    expected = [("compiler-missing", "warning", ("gpu-0",)), ("compiler-missing", "error", ("gpu-1",))]
    assert said(hardware.check_hardware(nodes)) == expected


@pytest.mark.parametrize(
    ("sections", "train", "severities"),
    [({}, {}, ["error"]), ({}, {"use_peft": "true"}, []), ({"script": __file__}, {}, ["warning"])],
)
def test_the_disk_must_hold_what_is_trained(tmp_path, sections, train, severities):
    shutil.copy(Path(__file__).parents[1] / "planning/configs/llama-70b.json", tmp_path / "config.json")
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(141 * 10**9)
    train = {"model_name_or_path": str(tmp_path), "dataset_name": "data.jsonl", **train}
    nodes = cluster(1, inputs=inputs_of(job_from({"train": train, **sections})))
    assert [one.severity for one in paths.check_output(nodes, [Output("/out", free_bytes=50 << 30)])] == severities


def test_a_hung_mount_is_not_a_missing_path():
    assert said(paths.check_inputs(cluster(1, inputs=None))) == [("storage-hung", "error", ("gpu-0",))]


def test_a_failure_over_gloo_on_gpus_is_not_blamed_on_nccl():
    states = [WorkerState(ranks={0: CollectiveRank("done")}), WorkerState(ranks={1: CollectiveRank("gloo", "no")})]
    (finding,) = collective.check_collective(cluster(2, gloo_beside_nccl=True), states, 0)
    assert "over gloo" in finding.message and "GLOO_*" in finding.fix


def test_a_crash_in_the_workers_own_code_blames_no_node():
    crashed = CollectiveRank("world", "AttributeError: module 'torch.distributed' has no attribute 'all_gather_single'")
    states = [
        WorkerState(ranks={0: CollectiveRank("world", "Connection closed by peer")}),
        WorkerState(ranks={1: crashed}),
    ]
    for device in ("cpu", "cuda"):
        (finding,) = collective.check_collective(cluster(2, device=device, versions={"torch": "2.99.0"}), states, 0)
        assert finding.nodes == () and "torch 2.99.0" in finding.message and "all_gather_single" in finding.message
        assert not re.search("GLOO|NCCL|dmesg", finding.fix)


def test_mixed_address_families():
    nodes = cluster(3)
    nodes[2] = replace(nodes[2], interfaces=(Interface("eth0", ("fd00::3/64",)),), via="fd00::3")
    assert said(interfaces.check_families(nodes, routes.plans(nodes)[0])) == [
        ("interface-unreachable", "error", ("gpu-2",))
    ]


@pytest.mark.parametrize(
    "text", ["me@node-0", "node-0:29500", "10.0.0.256", "0.0.0.0", "$MASTER_ADDR", "a b", "fe80::1", ""]
)
def test_malformed_master_addresses(text):
    assert master.malformed(text).code == "master-address-invalid"


@pytest.mark.parametrize("text", ["node-0", "job-master-0.job.svc.cluster.local.", "gpu_1", "10.0.0.1", "fd00::1"])
def test_well_formed_master_addresses(text):
    assert master.malformed(text) is None


def test_a_password_in_the_master_address_is_not_printed():
    assert "hunter2" not in str(master.malformed("ssh://me:hunter2@node-0"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"versions": {"python": "3.12.1"}}, [("version-mismatch", "error")]),
        ({"versions": {"python": "3.11.9"}}, [("version-mismatch", "warning")]),
        ({"versions": {"python": "3.11.7", "nccl": "2.27.3"}}, [("version-mismatch", "error")]),
        ({"env": {"NCCL_IB_DISABLE": "1"}}, [("env-mismatch", "error")]),
        ({"env": {"NCCL_SOCKET_MAGIC": "0x7"}}, [("env-mismatch", "error")]),
        ({"env": {"NCCL_OOB_NET_ENABLE": "1"}}, [("env-mismatch", "error")]),
        ({"env": {"OFI_NCCL_PROTOCOL": "RDMA"}}, [("env-mismatch", "error")]),
        ({"env": {"NCCL_SOCKET_NTHREADS": "4", "NCCL_CROSS_NIC": "1"}}, [("env-mismatch", "warning")]),
        ({"env": {"NCCL_OOB_NET_IFNAME": "mlx5_1", "NCCL_MNNVL_CLIQUE_ID": "2"}}, []),
        ({"env": {"NCCL_IB_TIMEOUT": "22"}}, [("env-mismatch", "warning")]),
        ({"env": {"NCCL_IB_DISABLE": "0", "NCCL_IB_HCA": "mlx5_3", "NCCL_DEBUG": "INFO"}}, []),
    ],
)
def test_what_must_agree(change, expected):
    nodes = cluster(3, versions={"python": "3.11.7"})
    nodes[1] = replace(nodes[1], **change)
    assert said(agreement.check_agreement(nodes)) == [(*each, ("gpu-1",)) for each in expected]


def test_nccl_reads_names_in_any_letter_case():
    nodes = cluster(2, env={"NCCL_ALGO": "Tree"})
    assert agreement.check_agreement([nodes[0], replace(nodes[1], env={"NCCL_ALGO": "TREE"})]) == []


def test_a_spare_rdma_port_is_a_note_and_a_lost_one_a_warning():
    nodes = cluster(2, rdma=(UP, DOWN))
    assert said(hardware.check_hardware(nodes)) == [("host-limit", "info", ("gpu-0", "gpu-1"))]
    nodes[0] = replace(nodes[0], rdma=(UP, replace(DOWN, state="ACTIVE")))
    assert said(hardware.check_hardware(nodes)) == [("host-limit", "warning", ("gpu-1",))]


def test_limits_that_are_certain_to_fail_are_errors():
    nodes = cluster(2, limits=Limits(64, 1 << 40, 1 << 20))
    assert said(hardware.check_hardware(nodes)) == [("host-limit", "error", ("gpu-0", "gpu-1"))]


def test_two_containers_on_the_same_gpus():
    nodes = cluster(2, gpus=cluster(1)[0].gpus)
    assert said(hardware.check_hardware(nodes)) == [("gpu-unavailable", "error", ("gpu-0", "gpu-1"))]


@pytest.mark.parametrize(
    ("change", "allowed"),
    [
        ({}, True),
        ({"test_shares_gpu": False}, False),
        ({"env": {}}, False),
        ({"env": {"NCCL_HOSTID": "host-0"}}, False),
        ({"procs": 2}, False),
    ],
)
def test_one_rank_nodes_may_share_a_gpu_in_tests_only(change, allowed):
    busy = (Gpu("GPU-0", "NVIDIA H100", 80 << 30, 79 << 30), Gpu("GPU-1", "NVIDIA H100"))
    nodes = cluster(2, gpus=busy, procs=1, test_shares_gpu=True)
    nodes = [replace(node, env={"NCCL_HOSTID": f"host-{node.rank}"}) for node in nodes]
    nodes[1] = replace(nodes[1], **change)
    errors = [] if allowed else [("gpu-unavailable", "error", ("gpu-0", "gpu-1"))] * 2
    assert said(hardware.check_hardware(nodes)) == errors


def test_machines_may_not_have_one_nccl_hostid():
    nodes = [replace(node, machine=node.name, env={"NCCL_HOSTID": str(node.rank % 2)}) for node in cluster(3)]
    assert said(agreement.check_agreement(nodes)) == [("env-mismatch", "error", ("gpu-0", "gpu-2"))]
    assert agreement.check_agreement(nodes[:2]) == []
    assert agreement.check_agreement([replace(node, machine="one") for node in nodes]) == []


def test_a_driver_that_hangs_is_named():
    nodes = cluster(2)
    nodes[1] = replace(nodes[1], gpus=(Gpu("unknown-0", "GPU", fault="The NVIDIA driver did not answer in 60 s."),))
    (finding,) = hardware.check_hardware(nodes)
    assert (finding.nodes, finding.message) == (("gpu-1",), "The NVIDIA driver did not answer in 60 s.")


def test_sockets_beside_working_rdma():
    transport, version = nccl.read_log(LOG)
    assert (transport, version) == ("Socket", "2.27.3")
    assert said(hardware.check_transport(cluster(2, rdma=(UP,)), ["IB", transport])) == [
        ("rdma-unused", "warning", ("gpu-1",))
    ]
    assert hardware.check_transport(cluster(2, rdma=(DOWN,)), [transport] * 2) == []
    (disabled,) = hardware.check_transport(cluster(2, rdma=(UP,), env={"NCCL_IB_DISABLE": "1"}), [transport] * 2)
    assert disabled.fix == "unset NCCL_IB_DISABLE."


def test_the_rank_at_fault_is_named_and_not_those_that_lost_it():
    reset, fell = (
        CollectiveRank("dp", "NCCL error: remote process exited"),
        CollectiveRank("dp", "CUDA error: ECC error"),
    )
    states = [WorkerState(ranks={0: reset, 1: CollectiveRank("dp")}), WorkerState(ranks={2: reset, 3: fell})]
    (finding,) = collective.check_collective(cluster(2), states, 0)
    assert finding.message == "Rank 3 on gpu-1, in the collectives over the DP groups: CUDA error: ECC error"


def test_another_nccl_is_loaded_than_is_installed():
    states = [WorkerState(ready=True, nccl_version=version) for version in ("2.27.3", "2.21.5", "2.27.3")]
    assert said(collective.check_collective(cluster(3), states, 0)) == [("version-mismatch", "error", ("gpu-1",))]


def test_the_report_of_128_gpu_nodes_is_one_screen():
    nodes = cluster(128, rdma=(UP,), versions={"torch": "2.13.0"})
    network = Network(routes.plans(nodes)[0], pairs=len(pairs_to_probe(128)), speeds=[2e9] * 128)
    worker = WorkerState(
        transport="IB", ranks={0: CollectiveRank("done", speeds={"world": 4e10, "tp": 3e11, "dp": 2e10})}
    )
    report = describe([], nodes, Layout(128, 2, tp=2), network, [worker] * 128)
    text = report.summary()
    assert len(text.splitlines()) < 12 and max(map(len, text.splitlines())) <= 120
    for part in ("0-127", "2 x NVIDIA H100, 80.0 GiB", "1 of 1 up", "nccl over IB", "tp 300.00 GB/s", "1664 of 16256"):
        assert part in text
    assert report.to_dict()["nodes"][127]["device_bytes"] == 80 << 30


def test_a_sick_or_slow_gpu_is_blamed_with_its_node():
    nodes = [replace(node, device="cuda", procs=1, gpus=(Gpu(f"GPU-{node.rank}", "H100"),)) for node in cluster(4)]
    nodes[2] = replace(nodes[2], gpus=(Gpu("GPU-2", "H100", remap_pending=True),))
    nodes[3] = replace(nodes[3], gpus=(Gpu("GPU-3", "A10"),))
    (sick,) = (finding for finding in hardware.check_hardware(nodes) if finding.code == "gpu-unhealthy")
    assert (sick.severity, sick.nodes) == ("error", (nodes[2].name,))
    (slow,) = hardware.check_products(nodes, {0: 700e12, 1: 350e12, 2: 690e12, 3: 100e12})
    assert slow.nodes == (nodes[1].name,) and "at 350 TFLOP/s; the median of its model is 690" in slow.message


def test_a_wrong_product_is_the_gpus_fault(monkeypatch):
    import torch

    from mnlaunch.preflight.worker import WrongResult, check_product

    def one_entry_off(left, right):
        product = torch.matmul(left, right)
        product[3, 5] += 1
        return product

    assert check_product(torch.device("cpu")) > 0
    monkeypatch.setattr(torch.Tensor, "__matmul__", one_entry_off)
    with pytest.raises(WrongResult) as wrong:
        check_product(torch.device("cpu"))
    nodes = cluster(2, device="cuda")
    states = [
        WorkerState(ranks={0: CollectiveRank("rendezvous")}),
        WorkerState(ranks={1: CollectiveRank("product", str(wrong.value))}),
    ]
    (finding,) = collective.check_collective(nodes, states, 1)
    assert (finding.code, finding.nodes) == ("gpu-unhealthy", (nodes[1].name,)) and "matrix product" in finding.message
