"""Times the split head's loss, forward and backward, against its three matrix products, on one device.

The sizes are those of one TP rank. The default is Llama 3.1 8B at tp 8 on a GPU, and SmolLM2-135M at tp 2 on a CPU.
"""

import argparse
import math
import time

import torch

from mnlaunch.training.loss import token_scores
from mnlaunch.training.model.kernels.compiler import Kernel

# Tokens, hidden size and vocabulary.
SIZES = {"cuda": (4096, 4096, 16032), "cpu": (512, 576, 24576)}


def seconds(function, device):
    """The time of one call, until the device has finished it."""
    synchronize = getattr(torch, device).synchronize
    synchronize()
    began = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - began


def measure(tokens, width, vocabulary, device, dtype, rounds):
    """Each contender's best time. They take turns, so that a drift in the machine's speed meets all alike."""
    hidden = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
    weight = (torch.randn(vocabulary, width, device=device, dtype=dtype) * width**-0.5).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)

    @torch.no_grad()
    def products():
        logits = hidden @ weight.t()
        return logits @ weight, logits.t() @ hidden

    def uncompiled():
        return torch.autograd.grad(token_scores(hidden, weight, None, targets).log_probs.sum(), (hidden, weight))

    def fused():
        with Kernel.on_trial():
            return uncompiled()

    contenders = {"three products": products, "fused": fused, "uncompiled": uncompiled}
    for function in contenders.values():  # warms up, and compiles
        function()
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, function in contenders.items():
            best[name] = min(best[name], seconds(function, device))
    return best


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=3, action="append", metavar=("TOKENS", "HIDDEN", "VOCABULARY"))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    for sizes in options.sizes or [SIZES[device]]:
        print(f"{device}, {dtype}: {sizes[0]} tokens, hidden size {sizes[1]}, vocabulary {sizes[2]}")
        best = measure(*sizes, device, dtype, options.rounds)
        for name, spent in best.items():
            print(f"  {name:15} {spent * 1000:8.1f} ms  {spent / best['three products']:.2f}x")


if __name__ == "__main__":
    main()
