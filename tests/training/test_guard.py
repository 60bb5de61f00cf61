"""The guard names the step and the rank, the debug switch the layer, and randomness follows the layout."""

import pytest
from transformers import GPT2Config

from mnlaunch.findings import Failure
from tests.support.workload import Workload


def with_fault(argv, fault, rank, step):
    import torch
    from transformers import TrainerCallback

    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    model, collate, mine = trainer.model, trainer.data_collator, trainer.mesh.rank == rank
    norm = model.model.layers[1].input_layernorm

    def due():
        return mine and trainer.state.global_step + 1 == step

    class Drift(TrainerCallback):
        def on_step_begin(self, *_, **__):
            if due():
                getattr(norm.weight, "ds_tensor", norm.weight).data[0] += 0.01

    def other_rows(rows):
        return collate(rows[:1] if due() else rows)

    factor = {"nan": torch.nan, "differs": 1.01}.get(fault)
    if factor:
        norm.register_forward_hook(lambda _, __, output: output * factor if due() else output)
    elif fault == "drift":
        trainer.add_callback(Drift)
    else:
        trainer.data_collator = other_rows
    trainer.train()


@pytest.mark.parametrize(
    ("fault", "rank", "tp", "stage", "debug", "verdict"),
    [
        ("nan", 2, 1, 3, "0", "non-finite-loss.*At step 3, the loss is nan on rank 2\\."),
        ("nan", 2, 2, 1, "0", "non-finite-loss.*At step 3, the loss is nan on rank 2, 3\\."),
        ("batch", 3, 2, 3, "0", "tp-batch-mismatch.*At step 3, rank 3 was fed another batch than rank 2"),
        ("drift", 3, 2, 3, "0", "replica-drift.*At step 4, model.layers.1.input_layernorm.weight .* ranks 2 to 3"),
        ("nan", 3, 2, 3, "1", "non-finite-layer.*At step 3, the output of model.layers.1.input_layernorm .* rank 3"),
        ("differs", 1, 2, 3, "1", "layer-mismatch.*At step 3, the output of model.layers.1.input_layernorm differs"),
    ],
    ids=["nan", "nan-under-tp", "batch", "drift", "debug-nan", "debug-differs"],
)
def test_every_rank_stops_with_the_same_verdict(pool, workload, tmp_path, fault, rank, tp, stage, debug, verdict):
    parallel, env = {"tp": tp, "zero_stage": stage}, {"MNLAUNCH_DEBUG_LAYERS": debug}
    job = workload.data_of_job(tmp_path, parallel=parallel, env=env, train={"save_steps": 2})
    with pytest.raises(Failure, match=f"(?s){verdict}"):
        pool.run(job, with_fault, fault=fault, rank=rank, step=3)
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]


def test_the_debug_switch_is_quiet_on_a_sound_run(pool, workload, tmp_path):
    parallel = {"tp": 2, "sequence_parallel": True}
    pool.run(workload.data_of_job(tmp_path, parallel=parallel, env={"MNLAUNCH_DEBUG_LAYERS": "1"}))
    workload.assert_matches(tmp_path / "out")


def noise_seen(argv):
    """The start of the first mask of each dropout, and of NEFTune's noise, which ends the embedding's hooks."""
    import torch

    from mnlaunch.training import sft

    trainer, seen = sft.prepare(argv), {}
    inner = trainer.model.base_model.model.transformer
    block = inner.h[1]
    places = {"embedding": inner.drop, "residual": block.attn.resid_dropout}
    places["lora"] = block.attn.c_attn.lora_dropout["default"]
    for name, module in places.items():

        def note(_, __, output, name=name):
            seen.setdefault(name, (output.flatten()[:24] == 0).tolist())

        module.register_forward_hook(note)
    dropout = torch.nn.functional.dropout

    def attention_dropout(weights, *args, **kwargs):
        if weights.ndim == 4:
            state = torch.get_rng_state()
            seen.setdefault("heads", (dropout(torch.ones(24), 0.5) == 0).tolist())
            torch.set_rng_state(state)
        return dropout(weights, *args, **kwargs)

    def note_neftune(_, __, output):
        seen.setdefault("neftune", (output - clean.pop()).flatten()[:24].round(decimals=3).tolist())

    clean = []
    inner.wte.register_forward_hook(lambda _, __, output: clean.append(output))
    step = trainer.training_step

    def first_step(*args):
        hook = inner.wte.register_forward_hook(note_neftune)
        loss = step(*args)
        hook.remove()
        return loss

    trainer.training_step, torch.nn.functional.dropout = first_step, attention_dropout
    try:
        trainer.train()
    finally:
        torch.nn.functional.dropout = dropout
    return seen


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_noise_agrees_where_activations_are_replicated(pool, tmp_path, sequence_parallel):
    # 3 heads at tp 2: the ranks draw unequal amounts inside attention, and must still agree after it.
    config = GPT2Config(n_embd=24, n_head=3, n_layer=2, vocab_size=101, resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5)
    lora = {"use_peft": True, "lora_dropout": 0.5, "lora_target_modules": ["c_attn"], "attn_implementation": "eager"}
    work = Workload(tmp_path, config, neftune_noise_alpha=5, max_steps=2, **lora)
    ranks = pool.run(work.data_of_job(tmp_path, parallel={"tp": 2, "sequence_parallel": sequence_parallel}), noise_seen)

    split = {"heads", "residual"} if sequence_parallel else {"heads"}
    assert set(ranks[0]) == {"embedding", "residual", "heads", "lora", "neftune"}
    for name in ranks[0]:
        assert (ranks[0][name] == ranks[1][name]) == (name not in split), name
        assert (ranks[2][name] == ranks[3][name]) == (name not in split), name
        assert ranks[0][name] != ranks[2][name], name


def most_held(argv):
    from mnlaunch.training import sft

    trainer, peak = sft.prepare(argv), [0]
    parameters = list(trainer.model.parameters())

    def look(*_):
        peak[0] = max(peak[0], sum(parameter.data.numel() for parameter in parameters))

    look()
    for module in trainer.model.modules():
        module.register_forward_hook(look)
    for parameter in parameters:
        parameter.register_hook(look)
    trainer.train()
    head = trainer.model.lm_head.weight
    return {"peak": peak[0], "head_rows": head.ds_shape[0]}


@pytest.mark.parametrize("tp", [1, 2])
def test_under_zero3_no_rank_holds_the_whole_model(pool, tmp_path, tp):
    from mnlaunch.verify import tiny
    from mnlaunch.verify.parity import read_weights

    work = Workload(tmp_path, tiny.llama(num_hidden_layers=6), max_steps=3)
    whole = sum(tensor.numel() for tensor in read_weights(work.model).values())
    job = work.data_of_job(tmp_path, parallel={"tp": tp}, env={"MNLAUNCH_ONCE_A_STEP": "off"})  # no memory to spare
    ranks = pool.run(job, most_held)
    assert max(rank["peak"] for rank in ranks) < 0.7 * whole
    assert [rank["head_rows"] for rank in ranks] == ([51, 50] * 2 if tp == 2 else [101] * 4)
