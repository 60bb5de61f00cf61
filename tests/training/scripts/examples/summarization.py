"""After transformers' run_summarization.py, with beams."""

import numpy as np
from example_setup import report, start
from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

name, args, data, tokenizer = start(Seq2SeqTrainingArguments)
args.predict_with_generate = True
model = AutoModelForSeq2SeqLM.from_pretrained(name)


def tokenize(rows):
    return tokenizer(rows["prompt"], text_target=rows["completion"], max_length=32, truncation=True)


def lengths(prediction):
    tokens = np.where(prediction.predictions != -100, prediction.predictions, tokenizer.pad_token_id)
    return {"gen_len": float(np.count_nonzero(tokens, axis=1).mean()), "checksum": int(tokens.sum())}


data = data.map(tokenize, batched=True, remove_columns=["prompt", "completion"])
trainer = Seq2SeqTrainer(
    model=model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    data_collator=DataCollatorForSeq2Seq(tokenizer, model=model, label_pad_token_id=-100),
    compute_metrics=lengths,
)
trainer.train()
trainer.save_model()
trainer.evaluate(max_length=6, num_beams=2)
results = trainer.predict(data["test"], metric_key_prefix="predict", max_length=6)
report(trainer, checksum=results.metrics["predict_checksum"], loss=results.metrics["predict_loss"])
