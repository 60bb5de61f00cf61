"""After TRL's guide to SFT: a formatting function, and one evaluation for each of two data sets."""

from example_setup import report, start
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)
args.completion_only_loss = False
data = data.rename_columns({"prompt": "question", "completion": "answer"})
trainer = SFTTrainer(
    name,
    args,
    train_dataset=data["train"],
    eval_dataset={"seen": data["train"].select(range(5)), "unseen": data["test"]},
    formatting_func=lambda row: f"w10 {row['question']} w11 {row['answer']}",
)
before = trainer.evaluate()
trainer.train()
trainer.evaluate()
trainer.save_model()
report(trainer, before=[before["eval_seen_loss"], before["eval_unseen_loss"]])
