"""A TRL script as people write them, which knows nothing of mnlaunch."""

from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser

data_args, args, model_args = TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
trainer = SFTTrainer(
    model=model_args.model_name_or_path, args=args, train_dataset=load_dataset(data_args.dataset_name)["train"]
)
trainer.train()
trainer.save_model()
