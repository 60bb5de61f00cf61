"""Any rank of any layout finds its numbers in a checkpoint's shards."""

from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from mnlaunch.artifacts.manifest import manifest_of
from mnlaunch.job.layout import shares
from mnlaunch.training.checkpoint.resuming import place_in_stream
from mnlaunch.training.engines.deepspeed.saved_state import SavedState, zero3_fragments
from mnlaunch.training.model.tensor_parallel.splits import Split

CHECKPOINT = Path(__file__).parents[1] / "released/0fc37e3/out/checkpoint-3"  # tp 2 x dp 2, ZeRO-3, fp32
MANIFEST = manifest_of(CHECKPOINT)


@cache
def saved():
    return SavedState(CHECKPOINT, MANIFEST), load_file(CHECKPOINT / "model.safetensors")


@given(st.sampled_from(MANIFEST.parameters), st.integers(1, 5), st.integers(1, 7), st.integers(0, 1), st.booleans())
def test_each_rank_reads_its_own_chunk(name, tp, dp, dim, fused):
    state, weights = saved()
    whole, dim = weights[name], dim % weights[name].ndim
    sections = 2 if fused and whole.shape[dim] % 2 == 0 else 1
    split = Split(dim, shares(whole.shape[dim] // sections, tp), sections)
    assert state.fits(name, whole.shape) and not state.fits(name, (whole.shape[0] + 1, *whole.shape[1:]))
    for tp_rank in range(tp):
        part = torch.nn.Parameter(split.take(whole, tp_rank))
        part.tp_split = split if tp > 1 else None
        fragments = zero3_fragments([{name: part.numel()}], dp)[name]
        assert torch.cat([state.read(name, "fp32", part, tp_rank, each) for each in fragments]).equal(part.flatten())


@pytest.mark.parametrize("max_steps", [7, 1000, 3_000_000])
@given(st.integers(0, 50), st.integers(1, 7), st.integers(1, 9), st.integers(0, 8))
def test_the_place_in_a_stream(tmp_path_factory, max_steps, passes, steps, accumulation, short_by):
    batches = steps * accumulation - short_by % accumulation
    folder = tmp_path_factory.getbasetemp()
    epoch = passes + batches / (max_steps * accumulation)
    (folder / "trainer_state.json").write_text(f'{{"epoch": {epoch}, "max_steps": {max_steps}}}')
    assert place_in_stream(folder) == (passes, steps)
