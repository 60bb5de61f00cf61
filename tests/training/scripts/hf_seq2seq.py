"""A T5 script as people write them."""

from datasets import load_dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

parser = HfArgumentParser(Seq2SeqTrainingArguments)
parser.add_argument("--model_name_or_path")
parser.add_argument("--dataset_name")
args, paths = parser.parse_args_into_dataclasses()
model = AutoModelForSeq2SeqLM.from_pretrained(paths.model_name_or_path)
tokenizer = AutoTokenizer.from_pretrained(paths.model_name_or_path)
rows = load_dataset(paths.dataset_name)["train"]
rows = rows.map(lambda row: tokenizer(row["prompt"], text_target=row["completion"]))
trainer = Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tokenizer, model), rows)
trainer.train()
trainer.save_model()
