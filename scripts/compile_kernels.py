"""Compiles every fused kernel for an H100 (sm_90) with no GPU, and fails if one spills registers or has 2-byte loads.

It needs a CUDA build of torch, whose Triton brings the assembler. `make test-versions` runs it beside the newest
torch. The kernels are traced on fake tensors, go through inductor and Triton as they would in training, and are never
loaded. So this shows that they compile, and how many registers they take. It says nothing of their results or speed.
"""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo.source import ConstantSource
from torch._inductor import compile_fx, config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from triton.backends.compiler import GPUTarget

import mnlaunch.training
from mnlaunch.compat.torch.compiler import inductor_options
from mnlaunch.training.model.kernels.compiler import Kernel


@dataclass(frozen=True)
class TensorSpec:
    """A tensor argument of a kernel."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16


# One rank of Llama 3.1 8B at tp 2, on 2048 tokens.
TOKENS = 2048
HIDDEN = TensorSpec((TOKENS, 4096))
SCALE = TensorSpec((4096,), torch.float32)
MLP = TensorSpec((TOKENS, 7168))
QUERY = TensorSpec((TOKENS, 16, 128))
KEY = TensorSpec((TOKENS, 4, 128))
ANGLES = TensorSpec((TOKENS, 128))
LOGITS = TensorSpec((TOKENS, 1024, 16))
TARGETS = TensorSpec((TOKENS,), torch.int32)
PER_TOKEN = TensorSpec((TOKENS,), torch.float32)
EPS = 1e-5
SOFTCAP = 30.0

# For each kernel, by its function's name, the arguments of each variant to compile.
VARIANTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "norm_forward": {
        "alone": (HIDDEN, None, SCALE, EPS),
        "with the residual": (HIDDEN, HIDDEN, SCALE, EPS),
    },
    "norm_backward": {
        "trained weight": (HIDDEN, HIDDEN, HIDDEN, SCALE, EPS, True),
        "frozen weight": (HIDDEN, HIDDEN, None, SCALE, EPS, False),
    },
    "gate_forward": {
        "silu": (MLP, MLP, "silu"),
        "gelu": (MLP, MLP, "gelu"),
    },
    "gate_backward": {
        "silu": (MLP, MLP, MLP, "silu"),
        "gelu": (MLP, MLP, MLP, "gelu"),
    },
    "rotate": {
        "forward": (QUERY, KEY, ANGLES, ANGLES, False),
        "backward": (QUERY, KEY, ANGLES, ANGLES, True),
    },
    "summarize_chunk": {
        "plain": (LOGITS, TARGETS, 1.0, None),
        "capped": (LOGITS, TARGETS, 1.0, SOFTCAP),
    },
    "logit_gradients": {
        "plain": (LOGITS, TARGETS, PER_TOKEN, PER_TOKEN, 1.0, None),
        "capped": (LOGITS, TARGETS, PER_TOKEN, PER_TOKEN, 1.0, SOFTCAP),
    },
}

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
# The functions that would ask the driver, and what each returns instead.
DRIVER_ANSWERS = {
    "torch.cuda._lazy_init": None,
    "torch.cuda._get_device_properties": H100,
    "torch.cuda.is_available": True,
    "torch.cuda.device_count": 1,
    "torch.cuda.current_device": 0,
    "torch._C._cuda_getDevice": 0,
    "torch.cuda._exchange_device": 0,
    "torch.cuda._maybe_exchange_device": 0,
    "torch.cuda.set_device": None,
    "torch.cuda.synchronize": None,
    "torch.cuda.get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "torch.cuda.set_rng_state": None,
    "torch.cuda.is_current_stream_capturing": False,
    "torch.accelerator.is_available": False,
    "torch.accelerator.current_accelerator": None,
    "torch._subclasses.fake_tensor.init_gpu_context": None,
    "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
}
# These parts of inductor would make real tensors on the device, or load a binary onto it.
WITHOUT_DEVICE = {
    "use_static_cuda_launcher": False,
    "fx_graph_cache": False,
    "pattern_matcher": False,
    "use_joint_graph_passes": False,
}


class FakeDriver:
    """Tells Triton which GPU to compile for."""

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, H100.warp_size)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)


@contextmanager
def fake_h100() -> Iterator[None]:
    """Inside, torch and Triton take this machine for one with an H100."""
    triton.runtime.driver.set_active(FakeDriver())
    torch._C._ensureCUDADeviceGuardSet()  # or indexing a fake tensor would select the device, in C++
    with ExitStack() as patches:
        for name, answer in DRIVER_ANSWERS.items():
            patches.enter_context(mock.patch(name, lambda *_, answer=answer, **__: answer, create=True))
        yield


@dataclass(frozen=True)
class Resources:
    """What one thread of a compiled kernel takes.

    Attributes:
        registers: At most 255.
        spilled_bytes: Its stack in local memory, where the assembler puts values that found no register.
        narrow_loads: How many of its loads fetch only 2 bytes, which wastes the memory's bandwidth.
    """

    registers: int
    spilled_bytes: int
    narrow_loads: int

    @classmethod
    def of(cls, cubin: bytes, ptx: str) -> "Resources":
        cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            usage = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True, timeout=60)
        [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
        return cls(int(registers), int(stack), len(re.findall(r"ld\.global\S*\.b16", ptx)))


def find_kernels() -> dict[str, Kernel]:
    """Every kernel that a module of mnlaunch.training defines, by its function's name."""
    kernels = {}
    for module in pkgutil.walk_packages(mnlaunch.training.__path__, "mnlaunch.training."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, Kernel):
                kernels[value.function.__name__] = value
    return kernels


def fake_inputs(kernel: Kernel, arguments: tuple[Any, ...]) -> tuple[list[torch.SymInt], list[torch.Tensor]]:
    """Returns a symbol for each size that varies between calls, and a fake CUDA tensor for each `TensorSpec`."""
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    symbols: list[torch.SymInt] = []  # symbols[n] is dimension n of every tensor in which that one varies
    tensors = []
    for position, spec in enumerate(arguments):
        if not isinstance(spec, TensorSpec):
            continue
        varying = kernel.varying[position] if position < len(kernel.varying) else 0
        for dim in range(len(symbols), varying):
            symbol = shapes.create_symbol(spec.shape[dim], ConstantSource(f"size{dim}"), DimDynamic.DYNAMIC)
            symbols.append(shapes.create_symintnode(symbol, hint=spec.shape[dim]))
        with mode:
            tensors.append(torch.empty(*symbols[:varying], *spec.shape[varying:], dtype=spec.dtype, device="cuda:0"))
    return symbols, tensors


def compile_variant(kernel: Kernel, arguments: tuple[Any, ...]) -> list[Resources]:
    """Returns the resources of each binary that inductor makes: one for each Triton kernel and launch configuration."""
    symbols, tensors = fake_inputs(kernel, arguments)
    binaries = []

    def flat_function(*inputs: Any) -> list[torch.Tensor]:
        """The kernel as inductor wants it: from the symbols and tensors to a list of tensors."""
        given = iter(inputs[len(symbols) :])
        results = kernel.function(*(next(given) if isinstance(each, TensorSpec) else each for each in arguments))
        if isinstance(results, torch.Tensor):
            return [results]
        return [result for result in results if result is not None]

    def compile_without_loading(autotuner: CachingAutotuner, *_: Any, **__: Any) -> None:
        for launch_config in autotuner.configs:
            compiled = autotuner._precompile_config(launch_config)
            binaries.append(Resources.of(compiled.kernel.asm["cubin"], compiled.kernel.asm["ptx"]))

    with (
        torch.no_grad(),
        config.patch(inductor_options() | WITHOUT_DEVICE),
        mock.patch.object(CachingAutotuner, "precompile", compile_without_loading),
    ):
        inputs = [*symbols, *tensors]
        graph = make_fx(flat_function, tracing_mode="symbolic")(*inputs)
        compile_fx.compile_fx(graph, inputs)
    if not binaries:
        raise RuntimeError(f"Inductor made no Triton kernel of {kernel.function.__name__}.")
    return binaries


def is_wasteful(label: str, kernel: Kernel, arguments: tuple[Any, ...]) -> bool:
    """Compiles one variant, prints its line of the report, and returns whether a binary spills or has 2-byte loads."""
    binaries = compile_variant(kernel, arguments)
    registers = max(binary.registers for binary in binaries)
    spilled = max(binary.spilled_bytes for binary in binaries)
    narrow_loads = max(binary.narrow_loads for binary in binaries)
    print(f"{label:36} {len(binaries):8} {registers:9} {spilled:13} {narrow_loads:12}", flush=True)
    return spilled > 0 or narrow_loads > 0


def _planted_spill(values: torch.Tensor) -> list[torch.Tensor]:
    """Many sums in one loop over a row. In fp64, their accumulators need more registers than a thread has."""
    return [(values + shift).square().sum(1) for shift in range(48)]


def main() -> None:
    kernels = find_kernels()
    if kernels.keys() != VARIANTS.keys():
        unmatched = ", ".join(sorted(kernels.keys() ^ VARIANTS.keys()))
        sys.exit(f"VARIANTS in scripts/compile_kernels.py must list exactly mnlaunch's kernels. Check: {unmatched}.")

    wasteful = []
    with tempfile.TemporaryDirectory() as cache, fake_h100():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        print(f"{'Kernel':36} Binaries Registers Spilled bytes 2-byte loads")
        for name, variants in VARIANTS.items():
            for variant, arguments in variants.items():
                label = f"{name}, {variant}"
                if is_wasteful(label, kernels[name], arguments):
                    wasteful.append(label)
        planted = Kernel(_planted_spill, (1,))
        if not is_wasteful("(a planted spill)", planted, (TensorSpec(HIDDEN.shape, torch.float64),)):
            sys.exit("The planted spill went unseen, so this check proves nothing on this release of torch.")
    if wasteful:
        sys.exit(f"These kernels spill registers or have 2-byte loads on sm_90: {'; '.join(wasteful)}.")


if __name__ == "__main__":
    main()
