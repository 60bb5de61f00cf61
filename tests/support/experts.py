"""Tiny mixtures of experts, with 5 experts: at tp 4, three ranks hold only one."""

import pytest
import transformers as hf

from tests.support.families import CONFIGS as DENSE
from tests.support.families import LORA, UNEVEN
from tests.support.workload import Workload

# The coefficient is 100 times the usual one, so that a wrong auxiliary loss shows.
SIZES = {**UNEVEN, "num_local_experts": 5, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
CONFIGS = {
    # Its first layer is dense.
    "qwen3_moe": lambda **changes: hf.Qwen3MoeConfig(
        **SIZES
        | {"head_dim": 16, "moe_intermediate_size": 24, "num_hidden_layers": 3, "mlp_only_layers": [0]}
        | changes
    ),
    "mixtral": lambda **changes: hf.MixtralConfig(**SIZES | {"intermediate_size": 24} | changes),
    "gpt_oss": lambda **changes: hf.GptOssConfig(
        **SIZES | {"intermediate_size": 24, "head_dim": 8, "sliding_window": 8} | changes
    ),
}

# With a sigmoid router, a token may use 2 of 3 groups. At tp 2 the second group lies on both ranks.
_GROUPED = {**UNEVEN, "n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
_GROUPED |= {"moe_intermediate_size": 12, "first_k_dense_replace": 1, "num_hidden_layers": 3}
_LATENT = {"num_attention_heads": 5, "num_key_value_heads": 5, "q_lora_rank": 20, "kv_lora_rank": 14}
_LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 8}
_QWEN = {"num_experts": 5, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
_QWEN |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 27}


def _qwen3_5_moe_text(**changes):
    hybrid = {key: value for key, value in DENSE["qwen3_5_text"]().to_dict().items() if key.startswith("linear_")}
    layers = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    return hf.Qwen3_5MoeTextConfig(**UNEVEN | hybrid | layers | _QWEN | changes)


# The families with a shared expert, a sigmoid router, or an attention of their own.
FURTHER_CONFIGS = {
    "deepseek_v3": lambda **changes: hf.DeepseekV3Config(**_GROUPED | _LATENT | changes),
    "glm4_moe": lambda **changes: hf.Glm4MoeConfig(
        **_GROUPED | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2} | changes
    ),
    # Only its second layer has experts: the step leaves out the first and the third, and the list the fourth.
    "qwen2_moe": lambda **changes: hf.Qwen2MoeConfig(
        **UNEVEN | _QWEN | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]} | changes
    ),
    "qwen3_5_moe_text": _qwen3_5_moe_text,
    "qwen3_5_moe": lambda **changes: hf.Qwen3_5MoeConfig(
        text_config=_qwen3_5_moe_text(**changes),
        vision_config={"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "out_hidden_size": 48},
    ),
    "olmoe": lambda **changes: hf.OlmoeConfig(**SIZES | {"intermediate_size": 24} | changes),
}
ATTENTION_LORA = {**LORA, "lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
EXPERT_LORA = {**ATTENTION_LORA, "lora_target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def cases(representative, matrix):
    """The representative ones are slow tests, and the rest a sweep."""
    return [
        pytest.param(*case, marks=pytest.mark.slow if case in representative else pytest.mark.sweep)
        for case in dict.fromkeys([*representative, *matrix])
    ]


def workload_of(family, folder, config=None, micro=2, **train):
    """Its 21 rows end the epoch on 5: at dp 2, a short batch on one rank and none on the other."""
    make_config = (CONFIGS | FURTHER_CONFIGS)[family]
    return Workload(folder, make_config(**config or {}), "ids", 21, micro, **{"max_steps": 4, **train})


def starve(work, experts):
    """No token is routed to these experts: every token has a large first feature, which their logits subtract."""
    import torch

    model = hf.AutoModelForCausalLM.from_pretrained(work.model)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 30
        for name, parameter in model.named_parameters():
            if name.endswith(("mlp.gate.weight", "mlp.router.weight")):
                parameter[:, 0] = 0
                parameter[experts, 0] = -2
    model.save_pretrained(work.model)
