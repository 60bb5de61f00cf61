"""Private names of the trainers that learn from stored preferences: DPO, KTO and the reward model's."""

from mnlaunch.compat.targets import Target

_DPO = "trl.trainer.dpo_trainer:DPOTrainer"
_KTO = "trl.trainer.kto_trainer:KTOTrainer"
_REWARD = "trl.trainer.reward_trainer:RewardTrainer"

for _trainer in (_DPO, _KTO):
    Target(f"{_trainer}.__init__", uses="ref_model hash_module _prepare_dataset _precompute_ref_logps aux_loss_enabled")
    Target(f"{_trainer}._precompute_ref_logps", "dataset name batch_size")
    Target(f"{_trainer}.compute_loss", uses="_compute_loss")
    Target(f"{_trainer}._compute_loss", uses="ref_model gather_for_metrics _metrics _total_train_tokens")
    Target(f"{_trainer}.compute_ref_log_probs", "model inputs")
    Target(f"{_trainer}.log", uses="_metrics")
Target(f"{_DPO}._prepare_dataset", "dataset processing_class args dataset_name")
Target(f"{_REWARD}.compute_loss", uses="_metrics _total_train_tokens min_reward max_reward")
