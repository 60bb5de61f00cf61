"""Code that would reach for Triton or a CUDA binary, or that a CPU would need hours for."""

import functools
import sys
from types import ModuleType

import torch
from wrapt import register_post_import_hook

_PREFLIGHT_MATRICES = (2, 4096, 4096)


def install():
    _compile_without_inductor()
    _shrink_preflight_matrices()
    register_post_import_hook(_take_trl_triton_branch, "trl.trainer.utils")
    # Without its CUDA kernels, bitsandbytes uses its pure-torch ones, which run on any device.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("bitsandbytes.backends.cuda.ops")


def _compile_without_inductor():
    """Dynamo still traces, with its guards and recompilations. The traced graph then runs eagerly."""
    stock = torch.compile

    def run_graph(graph, _example_inputs):
        return graph.forward

    @functools.wraps(stock)
    def compile_with_dynamo(*args, **options):
        return stock(*args, **{**options, "backend": run_graph, "options": None, "mode": None})

    torch.compile = compile_with_dynamo


def _shrink_preflight_matrices():
    """Preflight times twenty products of them in fp16."""
    stock = torch.randint

    @functools.wraps(stock)
    def randint(*args, **options):
        if args[2:] == (_PREFLIGHT_MATRICES,):
            args = (*args[:2], (2, 32, 32))
        return stock(*args, **options)

    torch.randint = randint


def _take_trl_triton_branch(utils):
    """With Triton, TRL scores only the tokens that have a label. Its kernels themselves stay the eager ones."""
    utils._use_triton = lambda device: device.type == "cuda"
