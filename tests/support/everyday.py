"""One stock process on a model whose tokens or frozen layers a test has changed."""

import json

from tests.support.workload import GLOBAL_BATCH

TOKENS = ["<tool>", "</tool>"]
EVAL = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}


def train_stock(work, output, change_model=None, change_adapter=None, tokenizer=None):
    """One process of TRL's trainer, on a model that `change_model` has changed by hand. Returns the trainer."""
    from unittest import mock

    import transformers
    import trl

    from mnlaunch.verify import parity

    source = work.folder / "changed"
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model)
    if change_model:
        change_model(model)
    model.save_pretrained(source)
    (tokenizer or transformers.AutoTokenizer.from_pretrained(work.model)).save_pretrained(source)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    stock_config, stock_trainer = trl.get_peft_config, parity._decoder_trainer
    trainers = []

    def adapter(model_args):
        config = stock_config(model_args)
        if config and change_adapter:
            change_adapter(config)
        return config

    def trainer(*arguments):
        trainers.append(stock_trainer(*arguments))
        for name, parameter in trainers[0].model.named_parameters():
            parameter.requires_grad &= name not in frozen
        return trainers[0]

    with mock.patch.object(trl, "get_peft_config", adapter), mock.patch.object(parity, "_decoder_trainer", trainer):
        parity.train_stock(work.train | {"model_name_or_path": str(source)}, GLOBAL_BATCH, output, None, work.method)
    return trainers[0]


def assert_same(ours, stock):
    from mnlaunch.verify.parity import Differences

    differences = Differences.between(ours, stock)
    assert not differences.beyond_limits(), differences


def with_new_tokens(work):
    """Writes the tokens into every row, and returns what a stock process needs: a tokenizer, and two changes."""
    import torch
    import transformers

    for file in work.data.iterdir():
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        for row in rows:
            key = "chosen" if "chosen" in row else "text"
            row[key] = f" <tool> {row[key]} </tool>"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    earlier = len(tokenizer)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    is_tied = transformers.AutoConfig.from_pretrained(work.model).tie_word_embeddings

    @torch.no_grad()
    def resize(model):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[earlier:] = layer.weight[:earlier].mean(0).bfloat16().float()

    def save_embeddings(config):
        config.modules_to_save = ["embed_tokens", "lm_head"]
        config.ensure_weight_tying = is_tied

    return {"change_model": resize, "change_adapter": save_embeddings, "tokenizer": tokenizer}
