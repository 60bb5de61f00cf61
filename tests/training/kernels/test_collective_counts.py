"""What TP's collectives do in one micro-batch, counted on rank 0 of torch's fake process group."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaForCausalLM

from mnlaunch.job.layout import Layout
from mnlaunch.training import loss
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel import collectives
from mnlaunch.training.model.tensor_parallel.parallelize import parallelize
from mnlaunch.verify import tiny

LAYERS = 2


class Operators(TorchDispatchMode):
    """Those that TP's own files run, in order."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        frame = sys._getframe(1)
        while "/torch/" in frame.f_code.co_filename and "autograd/graph" not in frame.f_code.co_filename:
            frame = frame.f_back
        if Path(frame.f_code.co_filename).name in ("collectives.py", "overlap.py", "splits.py"):
            self.seen.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield Mesh(torch.device("cpu"), Layout(1, 2, 2), groups={"tp": dist.group.WORLD})
    dist.destroy_process_group()


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_nothing_is_copied_and_each_backward_sum_spans_a_product(mesh, monkeypatch, sequence_parallel):
    operators, start_sum = Operators(), collectives.start_sum

    def noted_sum(*arguments):
        wait = start_sum(*arguments)
        operators.seen.append("start")
        return lambda: (operators.seen.append("wait"), wait())[1]

    monkeypatch.setattr(collectives, "start_sum", noted_sum)
    monkeypatch.setattr(loss, "maybe_gather_lm_head_ctx", lambda *_: torch.no_grad())
    model = LlamaForCausalLM(tiny.llama(num_hidden_layers=LAYERS)).train()
    parallelize(model, mesh, sequence_parallel)
    for parameter in model.parameters():  # as an engine does
        parameter.data = parameter.data.contiguous()
    ids = torch.arange(5, 23).view(2, 9)  # rows of an odd length
    with operators:
        hidden = model.model(ids, use_cache=False).last_hidden_state
        loss.token_scores(hidden.flatten(0, 1), model.lm_head.weight, None, ids.flatten()).log_probs.sum().backward()

    counts = Counter(operators.seen)
    copies = {name: counts[name] for name in ("clone", "cat", "stack", "copy_", "constant_pad_nd") if counts[name]}
    # The first layer's own tokens are copied, so that the whole embedding can be freed.
    assert copies == ({"clone": 1} if sequence_parallel else {})
    # A sum forward and one backward for each TP block, and one each for the embedding and the head.
    sums, norm_gradients = 4 * LAYERS + 2, 2 * LAYERS * sequence_parallel
    assert counts["allreduce_"] + counts["_reduce_scatter_base_"] == sums + norm_gradients
    order = " ".join(name for name in operators.seen if name in ("start", "mm", "wait"))
    assert order.count("start mm wait") == 2 * LAYERS
