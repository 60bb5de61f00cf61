"""Trains small models on two namespace hosts, and sets what was measured beside what `plan` estimates.

python -m tests.support.real_runs [CASE...] prints the table in docs/benchmarks.md.
"""

import contextlib
import functools
import json
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import find_config, read_config
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.planning import memory, traffic
from mnlaunch.planning.hardware import CPU
from mnlaunch.planning.room import room_for
from mnlaunch.planning.setup import TrainingSetup
from tests.support.pool import Pool
from tests.support.workload import merged

LENGTH, VOCABULARY = 64, 2001
_LLAMA = {"hidden_size": 192, "intermediate_size": 520, "num_hidden_layers": 4, "num_attention_heads": 6}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 2, "num_experts_per_tok": 2}
_GROUPED |= {"moe_intermediate_size": 96, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
MODELS = {
    "llama": {**_LLAMA, "num_key_value_heads": 3},
    "mistral": {**_LLAMA, "intermediate_size": 512, "num_key_value_heads": 2, "hidden_size": 384},
    "qwen3": {**_LLAMA, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 192, "n_layer": 3, "n_head": 6, "n_positions": 128},
    "t5": {"d_model": 128, "d_ff": 512, "d_kv": 32, "num_heads": 4, "num_layers": 2},
    "qwen3_moe": {**_LLAMA, **_EXPERTS, "num_key_value_heads": 2, "head_dim": 32},
    "deepseek_v3": {**_LLAMA, **_GROUPED, **_LATENT, "num_key_value_heads": 6},
    "qwen3_5_moe_text": {**_LLAMA, **_EXPERTS, **_HYBRID, "shared_expert_intermediate_size": 96},
    "gemma3": {
        "text_config": {**_LLAMA, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": VOCABULARY},
        "vision_config": {**_LLAMA, "image_size": 32, "patch_size": 8},
        "mm_tokens_per_image": 4,
    },
}
_BF16, _SPLIT = {"precision": "bf16"}, {"parallel": {"sequence_parallel": True}}
_FSDP2 = {"parallel": {"engine": "fsdp2"}}
_DPO = {"method": "dpo"}
_RECOMPUTE = {"train": {"activation_checkpointing": True}}
_LORA = {"train": {"use_peft": True, "lora_r": 32, "lora_target_modules": ["all-linear"]}}

# The model, tp, ZeRO stage, micro batch, and further settings. All have 2 x 2 ranks and a global batch of 8.
CASES = {
    "dp 4, ZeRO-0": ("llama", 1, 0, 1, {}),
    "dp 4, ZeRO-1, bf16": ("llama", 1, 1, 1, _BF16),
    "dp 4, ZeRO-2, checkpointing": ("llama", 1, 2, 1, _RECOMPUTE),
    "dp 4, ZeRO-3": ("llama", 1, 3, 1, {}),
    "dp 4, ZeRO-3, no micro": ("llama", 1, 3, None, {}),
    "tp 2, ZeRO-0, bf16": ("llama", 2, 0, 4, _BF16),
    "tp 2, ZeRO-1, SP": ("llama", 2, 1, 2, _SPLIT),
    "tp 2, ZeRO-3": ("llama", 2, 3, 2, {}),
    "tp 4, ZeRO-0, checkpointing": ("llama", 4, 0, 4, _RECOMPUTE),
    "tp 2, ZeRO-3, LoRA": ("llama", 2, 3, 4, _LORA),
    "Mistral, tp 2, ZeRO-3, QLoRA": ("mistral", 2, 3, 4, {"train": {**_LORA["train"], "load_in_4bit": True}}),
    "cp 4, ZeRO-3": ("llama", 1, 3, 1, {"parallel": {"cp": 4}}),
    "tp 2, cp 2, ZeRO-1, SP": ("mistral", 2, 1, 1, {"parallel": {"cp": 2, "sequence_parallel": True}}),
    "DPO, dp 4, ZeRO-2, bf16": ("llama", 1, 2, 1, {**_DPO, **_BF16}),
    "DPO, tp 2, ZeRO-3, LoRA": ("llama", 2, 3, 2, {**_DPO, **_LORA}),
    "DPO, tp 2, ZeRO-3, synced": ("llama", 2, 3, 2, {**_DPO, "train": {"sync_ref_model": True}}),
    "Qwen3, tp 4, ZeRO-2, SP": ("qwen3", 4, 2, 4, _SPLIT),
    "GPT-2, tp 2, ZeRO-2": ("gpt2", 2, 2, 2, {}),
    "FSDP2, dp 4, stage 3": ("llama", 1, 3, 1, _FSDP2),
    "FSDP2, tp 2, stage 2, bf16": ("llama", 2, 2, 2, _FSDP2 | _BF16),
    "FSDP2, shard_nodes 1, checkpointing": (
        "llama",
        1,
        3,
        1,
        merged(_FSDP2 | _RECOMPUTE, {"parallel": {"shard_nodes": 1}}),
    ),
    "FSDP2, tp 2, LoRA, bf16": ("llama", 2, 3, 4, _FSDP2 | _LORA | _BF16),
    "FSDP2, T5, tp 2, stage 3": ("t5", 2, 3, 4, _FSDP2),
    "T5, tp 2, ZeRO-3": ("t5", 2, 3, 4, {}),
    "Qwen3-MoE, tp 2, ZeRO-3, SP": ("qwen3_moe", 2, 3, 2, _SPLIT),
    "Gemma 3 with its tower, tp 2, ZeRO-3": ("gemma3", 2, 3, 4, {}),
    "DeepSeek-V3, tp 2, ZeRO-3, SP": ("deepseek_v3", 2, 3, 2, _SPLIT),
    "DeepSeek-V3, FSDP2, tp 2, bf16": ("deepseek_v3", 2, 3, 2, _FSDP2 | _BF16),
    "Qwen3.5-MoE, tp 2, ZeRO-3": ("qwen3_5_moe_text", 2, 3, 2, {}),
}

# Of this one, only the model states are held to their limit: the experts' adapters save more activations.
EXPERT_LORA = ("qwen3_moe", 2, 1, 2, {"train": {**_LORA["train"], "lora_dropout": 0}})


@dataclass
class Run:
    setup: TrainingSetup
    ranks: list  # what each rank measured

    def most(self, *keys):
        return max(sum(rank[key] for key in keys) for rank in self.ranks)

    def per_step(self, column):
        """For each rank: 0, the bytes that its host sent; 1, the seconds; 2, its processor seconds."""
        return [statistics.median(step[column] for step in rank["steps"]) for rank in self.ranks]

    def pairs(self):
        """Each term, as (estimated, measured)."""
        estimate = memory.device_memory(self.setup)
        unreduced = 0 if self.setup.fsdp2 else memory.unreduced_gradients(self.setup)  # its probe sees only shards
        gradients = estimate.gradients + unreduced
        if self.setup.stage == 2:  # it holds both only inside the last backward pass, where the probe does not look
            gradients = max(estimate.gradients, unreduced)
        states = estimate.weights + gradients + estimate.optimizer
        files = Path(self.setup.job.output_dir).glob("checkpoint-*/**/*")
        return {
            "states": (states, self.most("weights", "gradients", "optimizer")),
            "activations": (estimate.activations, self.most("activations")),
            "traffic": (traffic.between_nodes(self.setup), statistics.mean(self.per_step(0))),
            "checkpoint": (memory.checkpoint_bytes(self.setup), sum(f.stat().st_size for f in files if f.is_file())),
        }


def write_rows(path, length, vocabulary):
    """Token ids, all of the full length, which is what the estimates assume."""
    rng = random.Random(0)
    rows = [[rng.randrange(5, vocabulary) for _ in range(length)] for _ in range(64)]
    path.write_text("".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows))
    words = [[f" w{token}" for token in row] for row in rows]  # a tiny model's, for DPO
    pairs = [{"prompt": row[0], "chosen": "".join(row[2:]), "rejected": "".join(row[:1:-1])} for row in words]
    path.with_name("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def measured(pool, folder, model, *changes):
    """Four steps on `folder`/rows.jsonl. `changes` are laid over the job."""
    from tests.support.probe import measure

    train = {"model_name_or_path": str(model), "dataset_name": str(folder / "rows.jsonl"), "max_length": LENGTH}
    train |= {"max_steps": 4, "activation_checkpointing": False, "output_dir": tempfile.mkdtemp(dir=folder)}
    data = {"cluster": {"device": "cpu"}, "precision": "fp32", "batch": {"global": 8}, "train": train}
    data = functools.reduce(merged, changes, data)
    if data.get("method") == "dpo":
        data["train"]["dataset_name"] = str(folder / "pairs.jsonl")
    job = job_from(data)
    setup = TrainingSetup(
        job, layout_of(job, 2, 2), shape_of(read_config(find_config(job, download=False))), cuda=False
    )
    room = room_for(setup, CPU.device_bytes)
    return Run(room.spent_in(setup), pool.run(data, measure, timeout=600))


def run_case(pool, folder, case):
    from transformers import AutoConfig

    from mnlaunch.verify.tiny import write_model

    family, tp, stage, micro, more = case
    if not (folder / family).exists():
        write_model(AutoConfig.for_model(family, vocab_size=VOCABULARY, **MODELS[family]), folder / family)
        write_rows(folder / "rows.jsonl", LENGTH, VOCABULARY)
    layout = {"parallel": {"tp": tp, "zero_stage": stage}, "batch": {"micro": micro}}
    return measured(pool, folder, folder / family, layout, more)


@contextlib.contextmanager
def own_pool():
    with tempfile.TemporaryDirectory() as scratch:
        pool = Pool(Path(scratch))
        try:
            yield pool, Path(scratch)
        finally:
            pool.stop()


if __name__ == "__main__":
    print("| Layout | Model states | Saved activations | Traffic | Checkpoint |\n|---|---|---|---|---|")
    with own_pool() as (ranks, scratch):
        for case in sys.argv[1:] or CASES:
            pairs = run_case(ranks, scratch, CASES[case]).pairs().values()
            print(
                f"| {case} |", *(f"{real / 1e6:.1f} ({guess / real - 1:+.1%}) |" for guess, real in pairs), flush=True
            )
