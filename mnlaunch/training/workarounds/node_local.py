"""DeepSpeed looks for other ranks' checkpoint files even where it reads none, which fails on node-local storage."""

from typing import Any

from mnlaunch.training.mesh import Mesh


def apply(engine: Any, mesh: Mesh, first_rank_on_storage: int) -> None:
    """Each storage gets the files that its ranks read, and each rank looks for its own files alone."""
    if not engine.zero_optimization_partition_weights():
        engine.save_non_zero_checkpoint = mesh.rank - first_rank_on_storage < mesh.tp

    def own_optimizer_file(folder: str, tag: str, bf16_mode: bool) -> list[str]:
        return [engine._get_rank_zero_ckpt_name(folder, tag, mesh.tp_rank, mesh.dp_rank, bf16_mode)] * mesh.dp

    engine._get_all_ckpt_names = lambda folder, tag: [engine._get_ckpt_name(folder, tag)] * mesh.tp
    engine._get_all_zero_checkpoint_names = own_optimizer_file
