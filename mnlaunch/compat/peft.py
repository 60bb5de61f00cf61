"""Patches of PEFT."""

from torch import Tensor

from mnlaunch.compat.targets import Target

_COLLECT_TOKENS = Target(
    "peft.tuners.trainable_tokens.layer:TrainableTokensLayer._collect_token_weights", "weight rows embed_dim"
)


def train_new_tokens_on_cpu() -> None:
    """Lets an adapter have embeddings for new tokens under ZeRO-3. PEFT asks for a CUDA device to pass them on."""
    from peft.utils.integrations import gather_params_ctx

    def collect(_layer: object, weight: Tensor, rows: list[int], _width: int) -> Tensor:
        with gather_params_ctx([weight], modifier_rank=None):
            return weight[rows].clone()

    _COLLECT_TOKENS.replace(collect)
