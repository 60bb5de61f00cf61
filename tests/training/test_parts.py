"""The arithmetic under the trainer, in one process."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.job.layout import Layout, shares
from mnlaunch.training import loss
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.training.monitoring.metrics import lines_of
from mnlaunch.training.sampler import ShardedBatchSampler, ShardedStream


@given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 3), st.integers(0, 1))
def test_the_parts_of_a_split_join_to_the_whole(size, ranks, sections, dim):
    whole = torch.arange(size * sections * 3).view(3, -1).transpose(1, dim)
    split = Split(dim, shares(size, ranks), sections)
    assert max(split.sizes) - min(split.sizes) <= 1
    assert split.join([split.take(whole, rank) for rank in range(ranks)]).equal(whole)


@given(st.integers(1, 12), st.integers(1, 8), st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_each_rank_gets_its_heads_of_every_fused_tensor(heads, ranks, head_sizes):
    counts = shares(heads, ranks)
    head_of_feature = torch.cat([torch.arange(heads).repeat_interleave(size) for size in head_sizes])
    split = Split.of_widths(0, [[count * size for count in counts] for size in head_sizes])
    parts = [split.take(head_of_feature, rank) for rank in range(ranks)]
    assert [set(part.tolist()) for part in parts] == [set(own.tolist()) for own in torch.arange(heads).split(counts)]
    assert [len(part) for part in parts] == [size * split.sections for size in split.sizes]
    assert split.join(parts).equal(head_of_feature)


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(1, 2))
def test_each_step_gets_the_rows_of_one_process(rows, micro, dp, accumulation, tp):
    meshes = [Mesh(torch.device("cpu"), Layout(dp, tp, tp), rank) for rank in range(tp * dp)]
    samplers = [ShardedBatchSampler(range(rows), micro, mesh.batch, 0, 1, exact=False) for mesh in meshes]
    shards = [list(sampler) for sampler in samplers]
    assert {len(batches) for batches in shards} == {len(samplers[0])}
    assert all(batches == shards[rank - rank % tp] for rank, batches in enumerate(shards))
    size = micro * dp * accumulation
    for step, start in enumerate(range(0, rows, size)):
        passes = [batch for batches in shards[::tp] for batch in batches[step * accumulation :][:accumulation]]
        assert sorted(row for batch in passes for row in batch if row >= 0) == list(range(rows))[start : start + size]


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 4))
def test_an_exact_sampler_gives_the_batches_of_one_process(rows, micro, dp):
    meshes = [Mesh(torch.device("cpu"), Layout(dp, 1, 1), rank) for rank in range(dp)]
    samplers = [ShardedBatchSampler(range(rows), micro, mesh.batch, 0, 1, exact=True) for mesh in meshes]
    passes = [batch for batches in zip(*samplers, strict=True) for batch in batches]
    expected = [list(range(rows))[start : start + micro] for start in range(0, rows, micro)]
    assert passes == expected + [[~(index % rows)] for index in range(-len(expected) % dp)]
    assert len(passes) == len(samplers[0]) * dp


@pytest.mark.parametrize(("scale", "softcap", "biased"), [(1.0, None, False), (0.5, 2.0, True)])
def test_chunked_scores_and_gradients_are_those_of_the_full_logits(monkeypatch, scale, softcap, biased):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in ((9, 6), (777, 6), (777,)))
    logits = (hidden @ weight.t() + bias * biased) * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    targets = torch.cat([logits[:3].argmax(1), torch.tensor([0, 255, 256, 511, 512, 776])])
    expected = logits.log_softmax(1).gather(1, targets[:, None])[:, 0]

    scores = loss.token_scores(hidden, weight, bias if biased else None, targets, scale, softcap)

    log_probs, entropy, log_sum_sq_probs, mean_logits, is_top1 = scores
    torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=logits).entropy())
    torch.testing.assert_close(log_sum_sq_probs, logits.softmax(1).square().sum(1).log())
    torch.testing.assert_close(mean_logits, logits.mean(1))
    assert is_top1.equal(logits.argmax(1) == targets)
    leaves, upstream = [hidden, weight, bias][: 2 + biased], torch.randn(9)
    expected_entropy = torch.distributions.Categorical(logits=logits).entropy()
    for pair in (
        (log_probs, expected),
        (entropy, expected_entropy),
        (log_probs - entropy, expected - expected_entropy),
    ):
        torch.testing.assert_close(*(torch.autograd.grad(each, leaves, upstream, retain_graph=True) for each in pair))


def test_scores_under_autocast_are_those_of_16_bit_factors(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)
    leaves = [torch.randn(*shape, requires_grad=True) for shape in ((9, 6), (777, 6), (777,))]
    targets = torch.arange(9) * 80
    with torch.autocast("cpu", torch.bfloat16):
        ours = loss.token_scores(*leaves, targets).log_probs
    expected = loss.token_scores(*(leaf.bfloat16() for leaf in leaves), targets).log_probs

    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), leaves)) for each in (ours, expected)))


def test_a_batch_without_labels_has_no_gradient():
    hidden, weight = torch.zeros(0, 6, requires_grad=True), torch.randn(300, 6, requires_grad=True)
    loss.token_scores(hidden, weight, None, torch.zeros(0, dtype=torch.long))[0].sum().backward()
    assert not weight.grad.any()


def test_metrics_have_one_line_a_step():
    history = [{"step": 0, "eval_loss": 5}, {"step": 2, "loss": 4}, {"step": 2, "eval_loss": 3, "epoch": 1}]
    lines = lines_of([*history, {"step": 2, "train_runtime": 9}])
    assert json.dumps(lines) == '[{"step": 2, "loss": 4, "grad_norm": null, "initial_eval_loss": 5, "eval_loss": 3}]'


def test_mapped_weights_are_not_copied(tmp_path):
    import psutil
    import transformers

    from mnlaunch.training.model.loading import load_mapped, skeleton_of

    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 8}
    config = transformers.Gemma2Config(**sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    options = {"dtype": torch.float32}

    model = load_mapped(str(tmp_path), options, skeleton_of(config, options))

    maps = [entry.addr for entry in psutil.Process().memory_maps(grouped=False) if str(tmp_path) in entry.path]
    spans = [range(*(int(end, 16) for end in span.split("-"))) for span in maps]
    assert all(any(parameter.data_ptr() in span for span in spans) for parameter in model.parameters())
    assert model.model.embed_tokens.embed_scale.item() == pytest.approx(24**0.5, rel=1e-6)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_checkpointing_recomputes_a_layer_with_the_same_dropout_masks(monkeypatch, sequence_parallel):
    """One rank's part of the model, without its peer: the collectives pass their input on."""
    import peft
    import transformers

    from mnlaunch.training.model.tensor_parallel import collectives
    from mnlaunch.training.model.tensor_parallel.parallelize import parallelize
    from mnlaunch.verify import tiny

    for name in ("enter", "leave", "scatter", "gather", "all_reduce"):
        monkeypatch.setattr(collectives, name, lambda tensor, *_, **__: tensor)

    def gradients(checkpointing):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(tiny.llama(attention_dropout=0.5))
        lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
        adapted = peft.get_peft_model(model, lora).train()
        parallelize(adapted, Mesh(torch.device("cpu"), Layout(1, 2, 2)), sequence_parallel)
        if checkpointing:
            model.activation_checkpointing_enable()
        model.model(torch.arange(5, 23).view(2, 9), use_cache=False).last_hidden_state.sum().backward()
        return [parameter.grad for parameter in adapted.parameters() if parameter.requires_grad]

    torch.testing.assert_close(gradients(True), gradients(False))


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 4), st.sampled_from([None, 0, 1, 3]), st.booleans())
def test_a_stream_is_dealt_like_a_table(rows, micro, dp, dropped_rounds, exact):
    multiple = 1 if dropped_rounds is None else micro * max(dp * dropped_rounds, 1)
    for rank in range(dp):
        axis = Mesh(torch.device("cpu"), Layout(dp, 1, 1), rank).batch
        stream = ShardedStream(range(rows), micro, axis, multiple, exact)
        batches = list(ShardedBatchSampler(range(rows), micro, axis, 0, multiple, exact))
        expected = [row if row >= 0 else "padding" for batch in batches for row in batch]
        assert [row if isinstance(row, int) else "padding" for row in stream] == expected
        assert len(stream) == len(batches) * micro
