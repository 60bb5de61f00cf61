"""Every signature can be reached, and the scan stays small on any input."""

import json
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.explain.catalogue import Pattern, catalogue
from mnlaunch.explain.origin import spans
from mnlaunch.explain.ranking import ranked
from mnlaunch.explain.scan import Scan
from mnlaunch.explain.verdict import diagnose
from mnlaunch.supervision import faults

ROOT = Path(__file__).parents[2]
LOGS = Path(__file__).parent / "logs"

# Model-written, for the signatures that no file under logs/ has.
LINES = {
    "rank-crashed": "E0321 02:07:39.3 411 api.py:1002] failed (exitcode: -11) local_rank: 0",
    "preempted": "slurmstepd: error: *** JOB 9 ON gpu-1 CANCELLED AT 2026-03-21T02:07:39 DUE TO PREEMPTION ***",
    "node-failed": "srun: error: Node failure on gpu-2",
    "launcher-missing": "ModuleNotFoundError: No module named 'mpi4py'",
    "peer-blocked": "RuntimeError: Gloo connectFullMesh failed with [pair.h:311] Connect timeout [none]",
    "net-plugin-failed": "open:459 NCCL WARN NET/OFI Couldn't open AV. RC: -22, ERROR: Invalid argument",
    "nvls-failed": "gpu-1:700:731 [2] transport/nvls.cc:244 NCCL WARN Cuda failure 1 'invalid argument'",
    "nccl-failed": "Last error: Proxy append out of bounds\n",
    "gpu-fault": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    "cuda-version": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "config-conflict": "ValueError: ... the following DeepSpeed config values that mismatch TrainingArguments",
    "op-build-failed": "RuntimeError: Error building extension 'cpu_adam'",
    "module-missing": "ModuleNotFoundError: No module named 'flash_attn'",
    "hub-access": "OSError: You are trying to access a gated repo.",
    "dtensor-mixed": "RuntimeError: aten.add.Tensor: got mixed torch.Tensor and DTensor, need to convert all",
    "index-out-of-range": "IndexError: Target 40000 is out of bounds.",
    "tp-unsupported": "AssertionError: AutoTP not supported for model. Please use kernel injection",
    "loss-scale-exhausted": "Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
    "nan-loss": "step 3 loss: NaN",
    "cuda-error": "RuntimeError: CUDA error: an illegal memory access was encountered",
    "peer-lost": "ConnectionResetError: [Errno 104] Connection reset by peer",
    "stopped": "torch.distributed.elastic.multiprocessing.api.SignalException: Process 41 got signal: 15",
    "open-files-limit": "OSError: [Errno 24] Too many open files",
    "process-limit": "RuntimeError: can't start new thread",
    "stale-file-handle": "OSError: [Errno 116] Stale file handle",
    "checkpoint-race": "OSError: [Errno 39] Directory not empty: 'a/tmp-checkpoint-2' -> 'a/checkpoint-2'",
    "cache-race": "FileNotFoundError: [Errno 2] No such file or directory: '/h/.triton/cache/k.json'",
    "file-lock-failed": "OSError: [Errno 37] No locks available",
    "storage-failed": "OSError: [Errno 5] Input/output error",
    "sbatch-refused": "sbatch: error: Batch job submission failed: Invalid account",
    "terminal-closed": "W1201 10:00:00.0 41 api.py:7] Received 1 death signal, shutting down workers",
    "ssh-failed": "elm1: Host key verification failed.",
    "hostfile-invalid": "ValueError: Hostfile contains a bad entry: elm1, unable to proceed",
    "memlock-limit": "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
    "fabric-manager-down": "RuntimeError: cudaGetDeviceCount(): Error 802: system not yet initialized",
    "gpu-p2p-failed": "NCCL WARN Cuda failure 'peer access is not supported between these two devices'",
    "nccl-topology": "graph/topo.h:230 NCCL WARN Could not find NET with id 0",
    "nccl-rank-clash": "NCCL WARN Bootstrap Root : rank 3 of 16 ranks has already checked in",
    "nccl-version": "NCCL WARN Mismatched NCCL version detected : rank 0 version 1 rank 1 version 2",
    "binary-mismatch": "ImportError: /e/flash_attn_2_cuda.so: undefined symbol: _ZN3c10",
    "flag-unknown": "fit.py: error: unrecognized arguments: --local-rank=1",
    "precision-unsupported": "ValueError: Attempting to unscale FP16 gradients.",
    "hub-rate-limit": "HfHubHTTPError: 429 Client Error: Too Many Requests for url",
    "hub-unreachable": "OSError: We couldn't connect to 'https://hub.example' to load the files",
    "model-files-missing": "OSError: out does not appear to have a file named config.json.",
    "file-corrupt": "SafetensorError: Error while deserializing header: HeaderTooLarge",
    "dataset-invalid": "pyarrow.lib.ArrowInvalid: JSON parse error: Invalid value. in row 0",
    "resume-world-size": "ZeRORuntimeException: The checkpoint being loaded used a DP world size of 4",
    "resume-weights-only": "_pickle.UnpicklingError: Weights only load failed.",
    "resume-incomplete": "ValueError: Can't find a valid checkpoint at out/checkpoint-2",
    "zero3-device-map": "ValueError: DeepSpeed Zero-3 is not compatible with passing a `device_map`.",
    "device-map-distributed": "ValueError: You can't train a model that has been loaded with `device_map='auto'`",
    "zero3-recompute": "recomputed metadata: {'shape': torch.Size([0]), 'dtype': torch.bfloat16}",
    "zero3-trace": "RuntimeError: still have inflight params [{'id': 7}]",
    "zero-incompatible": "AssertionError: no_sync context manager is incompatible with ZeRO stage 2",
    "ddp-unused-parameters": "RuntimeError: Expected to mark a variable ready only once.",
    "no-trainable-parameters": "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn",
    "device-mismatch": "RuntimeError: Expected all tensors to be on the same device, but found two",
    "dtype-mismatch": "RuntimeError: mat1 and mat2 must have the same dtype",
    "fsdp-wrap-failed": "Exception: Could not find the transformer layer class to wrap in the model.",
    "resume-mismatch": "RuntimeError: Error(s) in loading state_dict for Net:",
    "recompute-mismatch": "CheckpointError: Recomputed values for the following tensors have different metadata",
    "version-mismatch": "ImportError: cannot import name 'log' from 'torch.distributed'",
    "shape-mismatch": "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
    "path-missing": "FileNotFoundError: [Errno 2] No such file or directory: 'a.json'",
    "permission-denied": "PermissionError: [Errno 13] Permission denied: '/data'",
    "command-missing": "elm1: bash: line 1: torchrun: command not found",
    "worker-died": "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly",
    "process-group-twice": "ValueError: trying to initialize the default process group twice!",
    "worker-start-failed": "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    "tracker-failed": "wandb.errors.UsageError: api_key not configured (no-tty).",
    "lora-target-missing": "ValueError: Target modules {'q'} not found in the base model.",
    "nvme-offload-failed": "python: csrc/aio/h.cpp:7: void stop(): Assertion `0 == pending' failed.",
    "autograd-misuse": "RuntimeError: Trying to backward through the graph a second time",
    "zero-failed": '  File "/e/deepspeed/runtime/zero/stage3.py", line 7, in step\nKeyError: 7',
    "fsdp-failed": "AssertionError: Expects `BACKWARD_PRE` but got HandleTrainingState.FORWARD",
    "compile-failed": "torch._dynamo.exc.InternalTorchDynamoError: no source",
    "rank-failed": "srun: error: gpu-1: task 0: Exited with exit code 1",
}


# Model-written too: on each line a code, and one more wording that must get it.
WORDINGS = [line.split(" ", 1) for line in Path(__file__).with_name("wordings.txt").read_text().splitlines()]


def test_other_wordings_get_their_signatures():
    found = [(diagnose(text.replace("\\n", "\n")), text) for _, text in WORDINGS]
    assert [[signature.code if signature else "unknown-error", text] for signature, text in found] == WORDINGS


@pytest.mark.parametrize("code", LINES)
def test_a_line_gets_its_signature(code):
    assert diagnose(LINES[code]).code == code
    assert diagnose(LINES[code].lower()).code == code


def test_every_signature_has_a_test_and_a_row_in_the_docs():
    codes = [signature.code for signature in catalogue().signatures]
    assert set(codes) <= {*LINES, *dict(WORDINGS), *(path.name.split(".")[0] for path in LOGS.glob("*/*.log"))}
    page = (ROOT / "docs" / "findings.md").read_text()
    assert [code for code in codes if f"`{code}`" not in page] == []


def test_an_index_error_outside_a_device_mesh_is_unknown():
    text = (LOGS / "recorded" / "device-mesh-mismatch.index.node-0.log").read_text()
    assert diagnose(text.replace("mesh", "data")) is None


def summary(pieces):
    scan = Scan()
    scan.read(pieces)
    return [(event.signature.code, event.line, event.origin.ranks) for event in ranked(scan)]


NCCL_ERROR = """\
[rank5]: torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error
[rank5]: ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
[rank5]: Last error:
[rank51]: step 7
[rank5]: {}
"""
# Model-written, in the wordings of NCCL 2.4 to 2.30 and of aws-ofi-nccl.
REASONS = [
    (
        "rdma-failed",
        "NET/IB: Got completion from peer 192.0.2.8<401> with status=12 opcode=0 vendor_err=129 hca mlx5_0",
    ),
    ("rdma-failed", "NET/IBP:Got completion from peer 192.0.2.8<401> with status=12 opcode=0 len=0 vendor err 129"),
    ("rdma-failed", "NET/IB : mlx5_2:1 async fatal event on QP (0x7f10): local catastrophic"),
    ("interface-unreachable", "ncclOsSocketPollConnect: connect to 192.0.2.8<401> returned No route to host"),
    ("interface-unreachable", "socketStartConnect: Connect to 169.254.7.2<51022> failed : connection abort"),
    ("interface-unreachable", "Call to connect failed : Connection timed out"),
    ("peer-blocked", "ncclOsSocketPollConnect: connect to 192.0.2.8<401> returned Connection refused, error"),
    ("interface-missing", "Call to bind failed : Cannot assign requested address"),
    ("interface-missing", "Socket creation failed : Address family not supported by protocol"),
    ("net-plugin-failed", "NET/OFI Request 0x7f10 completed with error. RC: 103. Error: 4126 (Unresponsive receiver)"),
    ("gpu-unavailable", "Multiple Ranks are using the same GPU/Partition."),
    ("gpu-out-of-memory", "Cuda failure 2 'out of memory'"),
]


@pytest.mark.parametrize(("code", "reason"), REASONS)
def test_nccls_reason_is_read_after_last_error_and_as_a_warning(code, reason):
    assert diagnose(NCCL_ERROR.format(reason)).code == code
    assert diagnose(NCCL_ERROR.format(reason).replace("[rank51]: step 7\n", "").replace("[rank5]: ", "")).code == code
    assert diagnose(f"gpu-1:70:71 [0] misc/socket.cc:58 NCCL WARN {reason}").code == code


@given(st.integers(0, 400))
def test_an_unknown_reason_is_quoted_wherever_the_stream_is_cut(cut):
    data = NCCL_ERROR.format("Group creation failed: 8 instead of 4").encode()
    scan = Scan()
    scan.read([data[:cut], data[cut:]])
    first, *others = ranked(scan)
    assert (first.signature.code, first.line, first.origin.ranks) == ("nccl-failed", 5, {5})
    assert first.text.endswith("instead of 4")
    assert [event.signature.code for event in others] == ["nccl-error"]


def test_the_supervisor_takes_nccls_reason_for_the_cause():
    trace = NCCL_ERROR.format(REASONS[0][1]).replace("[rank51]: step 7\n", "").replace("[rank5]: ", "")
    fault = faults.raised(5, trace, "train.py:20", trace, "rank-5.log")
    assert fault.code == "rdma-failed" and "vendor_err=129" in fault.detail


def test_a_lost_peer_and_a_plugin_that_steps_aside_are_not_causes():
    assert diagnose(NCCL_ERROR.format("socketProgress: Connection closed by remote peer gpu-2<401>")).consequence
    harmless = "NCCL WARN NET/OFI aws-ofi-nccl initialization failed\n"
    assert diagnose(harmless + LINES["gpu-fault"]).code == "gpu-fault"


@given(st.lists(st.integers(0, 6000), max_size=20))
def test_where_the_stream_is_cut_into_pieces_does_not_matter(cuts):
    data = (LOGS / "recorded" / "shared-memory-full.node-0.log").read_bytes()
    edges = [0, *sorted(cuts), len(data)]
    assert summary(data[start:end] for start, end in pairwise(edges)) == summary([data])


@given(st.lists(st.sampled_from([b"Error: ", b"[rank1]: ", b"\n", b"\r", b"\x1b[", "✗ abc".encode()]) | st.binary()))
def test_an_error_is_found_at_its_line_after_any_bytes(pieces):
    noise = b"".join(pieces) + b"\n\n"
    error = b"OSError: [Errno 28] No space left on device\n"
    (alone,) = summary([error])
    found = {code: line for code, line, _ in summary([*pieces, b"\n\n" + error])}
    assert found[alone[0]] == noise.count(b"\n") + 1


@given(st.data(), st.sampled_from(["ab?c|d", "(ab|c)+d", "a(b|)c", "a(?!b)c*", "ab|ac", "a{0,2}(bc|d)"]))
def test_the_substring_test_never_hides_a_match(data, source):
    text = data.draw(st.from_regex(source, alphabet="abcdAB"))
    assert bool(Pattern(source).search(text)) == bool(re.search(source, text))
    assert Pattern(source.upper(), lowered=True).search(text.lower()) or not re.search(source, text.lower())


@given(st.sets(st.integers(0, 30)))
def test_spans_name_exactly_the_ranks(ranks):
    parts = [list(map(int, part.split("-"))) for part in spans(ranks).split(", ") if part]
    assert {rank for part in parts for rank in range(part[0], part[-1] + 1)} == ranks


@pytest.mark.slow
def test_streams_in_little_memory():
    command = [sys.executable, ROOT / "benchmarks" / "explain.py", "--megabytes", "96", "--json"]
    for row in json.loads(subprocess.run(command, capture_output=True, check=True, timeout=600).stdout):
        assert row["code"] == "gpu-out-of-memory", row
        assert row["peak_megabytes"] < 200, row
