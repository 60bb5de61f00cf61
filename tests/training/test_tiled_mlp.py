"""A tiled MLP, and checkpointing of every n-th layer, change the memory and nothing else."""

from unittest import mock

import pytest
import torch
import transformers

from mnlaunch.findings import Failure
from mnlaunch.training.model import tiled_mlp
from mnlaunch.verify import tiny
from mnlaunch.verify.parity import Differences
from tests.support.families import ALL_LINEAR, workload_of
from tests.support.workload import Workload

EVERY_SECOND = {"activation_checkpointing_kwargs": {"every_n_layers": 2}}
SPLIT = {"tp": 2, "sequence_parallel": True}


def gradients_and_saved_bytes(tiles, length):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(tiny.llama(intermediate_size=512)).double()
    tiled_mlp.tile_mlps(model, tiles)
    ids, saved = torch.randint(5, 101, (2, length)), {}

    def pack(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model(ids, labels=ids).loss
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}, sum(saved.values())


@pytest.mark.parametrize(("tiles", "length"), [(4, 16), (4, 13), (8, 3)])
def test_tiles_give_the_same_gradients_and_keep_no_inner_activations(tiles, length):
    whole, whole_bytes = gradients_and_saved_bytes(1, length)
    tiled, tiled_bytes = gradients_and_saved_bytes(tiles, length)

    torch.testing.assert_close(tiled, whole)
    layers, tokens, inner_tensors = 2, 2 * length, 4
    assert whole_bytes - tiled_bytes == layers * tokens * inner_tensors * 512 * 8


def test_a_model_that_is_not_known_is_refused():
    with pytest.raises(Failure, match="mlp_tiles to 1"):
        tiled_mlp.tile_mlps(torch.nn.Linear(2, 2), 2)


@pytest.mark.parametrize(
    ("family", "parallel", "options"),
    [
        ("llama", {"tp": 1, "mlp_tiles": 8}, {"eval_strategy": "steps", "eval_steps": 3}),
        ("llama", {"tp": 2, "zero_stage": 2, "mlp_tiles": 3}, {"activation_checkpointing": False}),
        ("llama", {**SPLIT, "engine": "fsdp2", "mlp_tiles": 3}, EVERY_SECOND),
        ("t5", {"tp": 2, "mlp_tiles": 2}, EVERY_SECOND),
        ("llama", {"tp": 1, "mlp_tiles": 3}, ALL_LINEAR | EVERY_SECOND),
        ("gpt2-small-vocabulary", {**SPLIT, "mlp_tiles": 3}, {"packing": True, "max_length": 31}),
        ("mistral", {**SPLIT, "mlp_tiles": 4}, ALL_LINEAR | EVERY_SECOND),
        ("llama", {**SPLIT, "mlp_tiles": 3}, EVERY_SECOND),
    ],
    ids=["zero-3", "zero-2", "fsdp2", "t5", "zero-3-lora", "gpt2", "sequence-lora", "sequence"],
)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_tiles_match_one_process(pool, tmp_path, family, parallel, options):
    work = workload_of(family, tmp_path, **options)
    pool.run(work.data_of_job(tmp_path, parallel=parallel, batch={"micro": parallel["tp"]}))
    work.assert_matches(tmp_path / "out")


def train_without_recomputing(argv):
    from mnlaunch.training import sft

    with mock.patch.object(tiled_mlp, "checkpoint", lambda run, tile, **_: run(tile)):
        trainer = sft.prepare([*argv, "--activation_checkpointing=false"])
        trainer.train()
        trainer.save_model()


@pytest.mark.slow
def test_recomputed_tiles_and_layers_draw_the_same_dropout_masks(pool, tmp_path):
    options = {**ALL_LINEAR, **EVERY_SECOND, "lora_dropout": 0.3, "max_steps": 3}
    work = Workload(tmp_path, tiny.llama(attention_dropout=0.3), **options)
    parallel = {**SPLIT, "mlp_tiles": 3}
    pool.run(work.data_of_job(tmp_path / "recomputed", parallel=parallel))
    pool.run(work.data_of_job(tmp_path / "kept", parallel=parallel), train_without_recomputing)

    assert not Differences.between(tmp_path / "recomputed/out", tmp_path / "kept/out").beyond_limits()
