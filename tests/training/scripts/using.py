"""Uses its model before, during and after training, as `kind` says. What it sees goes to seen-RANK.safetensors."""

import copy
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import transformers as hf
import trl
from safetensors.torch import save_file


@dataclass
class Setup:
    model_name_or_path: str
    dataset_name: str
    kind: str


setup, args = hf.HfArgumentParser((Setup, trl.SFTConfig)).parse_args_into_dataclasses()
out = Path(args.output_dir)
rank = int(os.environ.get("RANK", "0"))
tokenizer = hf.AutoTokenizer.from_pretrained(setup.model_name_or_path)
rows = datasets.load_dataset(setup.dataset_name)["train"]
LORA = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
seen = {}


def load(folder=setup.model_name_or_path):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def new_trainer(model, **more):
    return trl.SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer, **more)


def see(name, value):
    seen[name] = torch.as_tensor(value).detach().float().cpu().clone()


def norms(model):
    return torch.stack([parameter.norm() for parameter in model.parameters()])


def generate(model, prompt=(11, 12, 13)):
    ids = torch.tensor([prompt], device=model.device)
    was_training = model.training
    tokens = model.eval().generate(input_ids=ids, max_new_tokens=4, do_sample=False)
    model.train(was_training)
    return tokens


class Looking(hf.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        step = state.global_step
        see(f"tokens-{step}", generate(model))
        if step == 1:
            see("logits", model(input_ids=torch.tensor([[5, 6]], device=model.device)).logits)
            see("count-in-callback", sum(parameter.numel() for parameter in model.parameters()))
            see("head", model.get_output_embeddings().weight.data.abs().mean())
        if step == 2 and rank == 0:
            model.save_pretrained(out / "in-callback")
            see("own-tokens", generate(model, (20, 21)))


class OnRankZero(hf.TrainerCallback):
    def on_log(self, args, state, control, model, **_):
        see(f"norms-{state.global_step}", norms(model))


def reads(model=None):
    """Nothing changes the model, so the second training goes on with the first one's optimizer."""
    model = model or load()
    trainer = new_trainer(model, callbacks=[Looking(), OnRankZero()] if rank == 0 else [Looking()])
    see("count", sum(parameter.numel() for parameter in model.parameters()))
    see("tokens-before", generate(model))
    trainer.train()
    if rank == 0:
        model.save_pretrained(out / "by-rank-0")
        see("tokens-after", generate(model))
    trainer.accelerator.wait_for_everyone()
    see("loss", trainer.evaluate()["eval_loss"])
    trainer.callback_handler.callbacks = [each for each in trainer.callback_handler.callbacks if is_stock(each)]
    trainer.train()
    see("copy", norms(copy.deepcopy(model)))
    see("loss-again", trainer.evaluate()["eval_loss"])
    if rank == 0:
        trainer.save_model(str(out / "at-the-end"))


def is_stock(callback):
    return not isinstance(callback, Looking | OnRankZero)


def reads_lora():
    reads(peft.get_peft_model(load(), peft.LoraConfig(**LORA)))


def build():
    config = hf.AutoConfig.from_pretrained(setup.model_name_or_path)
    return hf.AutoModelForCausalLM.from_config(config)


def reads_built():
    """A small model starts from the random weights of one process."""
    model = build()
    model.model.norm.weight.data.mul_(0.5)
    new_trainer(model).train()
    see("norms", norms(model))
    see("tokens", generate(model))


def reads_large():
    """ZeRO-3 shards a large model that is built from a config while it is made."""
    model = build()
    see("shape", model.get_input_embeddings().weight.shape)
    see("count", sum(parameter.numel() for parameter in model.parameters()))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-5)
    trainer = new_trainer(model, optimizers=(optimizer, None))
    model.load_state_dict(load().state_dict())
    trainer.train()
    see("tokens", generate(model))
    if rank == 0:
        copied = build()
        copied.load_state_dict(model.state_dict())
        copied.save_pretrained(out / "copied")


def saves_before_gathering():
    """Rank 0 needs the others while they wait for it in accelerate's calls."""
    trainer = new_trainer(load())
    trainer.train()
    if rank == 0:
        trainer.model.save_pretrained(out / "first")
    see("gathered", trainer.accelerator.gather(torch.ones(1, device=args.device)).mean())
    trainer.evaluate()
    if rank == 0:
        see("norms", norms(trainer.model))
        trainer.get_eval_dataloader()
    see("loss", trainer.evaluate()["eval_loss"])


def hooks_a_layer():
    model = load()
    model.model.norm.register_forward_hook(lambda _module, _inputs, outputs: outputs.flip(-1))
    trainer = new_trainer(model)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _module, _inputs, outputs: outputs.tanh())
    trainer.train()
    see("norms", norms(model))


def edits():
    model = load()
    trainer = new_trainer(model)
    model.model.norm.weight.data.mul_(0.5)
    model.model.layers[0].mlp.requires_grad_(False)
    trainer.optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-3, eps=1e-5)
    trainer.train()
    trainer.save_model(str(out / "first"))
    see("reloaded", generate(load(out / "first")))

    if rank == 0:
        model.lm_head.weight.data[:10] = 0
    see("loss", trainer.evaluate()["eval_loss"])
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 3, mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[size:] = model.model.embed_tokens.weight[size:] = 0.01
    trainer = new_trainer(model)
    trainer.train()
    see("norms", norms(model.cpu()))
    text = hf.pipeline("text-generation", model, tokenizer=tokenizer, device=args.device)(
        "w11 w12", max_new_tokens=3, do_sample=False
    )
    see("pipeline", tokenizer(text[0]["generated_text"]).input_ids)
    model.save_pretrained(out / "second")
    see("is-half", next(model.half().parameters()).dtype == torch.float16)


def merges():
    """SFT with an adapter, and then DPO of the merged model against a copy of it."""
    trainer = new_trainer(setup.model_name_or_path, peft_config=peft.LoraConfig(**LORA))
    trainer.train()
    trainer.model = merged = trainer.model.merge_and_unload()
    trainer.save_model(str(out / "merged"))
    pairs = rows.map(
        lambda row: {"prompt": "w11 ", "chosen": row["text"], "rejected": "w12 w13"}, remove_columns="text"
    )
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_steps", "learning_rate")
    names += ("adam_epsilon", "use_cpu", "bf16", "report_to", "save_strategy", "save_steps")
    config = trl.DPOConfig(str(out), **{name: getattr(args, name) for name in names})
    reference = load(out / "merged")
    merged.requires_grad_(True)
    trl.DPOTrainer(merged, reference, config, train_dataset=pairs, processing_class=tokenizer).train()
    see("reference", generate(reference))
    if rank == 0:
        merged.save_pretrained(out / "aligned")


def merges_alone():
    trainer = new_trainer(peft.get_peft_model(load(), peft.LoraConfig(**LORA)))
    trainer.train()
    trainer.save_model(str(out / "adapter"))
    if trainer.is_world_process_zero():
        trainer.model.merge_and_unload().save_pretrained(out / "merged")
        peft.PeftModel.from_pretrained(load(), out / "adapter").merge_and_unload().save_pretrained(out / "reloaded")


def pickles():
    """Through transformers' own Trainer: TRL leaves a function on the model that cannot be pickled."""
    model = load()
    tokens = rows.map(lambda row: tokenizer(row["text"]), remove_columns="text")
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    args.activation_checkpointing = False  # the same goes for its hook
    hf.Trainer(model, args, collator, tokens).train()
    if rank == 0:
        torch.save(model, out / "model.pt")
        assert b"mnlaunch" not in (out / "model.pt").read_bytes()
        see("norms", norms(torch.load(out / "model.pt", weights_only=False)))


def mapping_of(tensor):
    """The inode of the file that a tensor is mapped from, and the kB of that mapping which are this rank's own."""
    for block in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        addresses, _mode, _offset, _device, inode = block.split()[:5]
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return int(inode), int(re.search(r"Anonymous: +(\d+)", block)[1])
    raise LookupError


def gathered_files():
    return {line for line in Path("/proc/self/maps").read_text().splitlines() if ".weights-" in line}


def memory():
    earlier = gathered_files()  # a test's ranks have run other scripts
    model = peft.get_peft_model(load(), peft.LoraConfig(**LORA))
    trainer = new_trainer(model)
    trainer.train()
    model.print_trainable_parameters()
    trainer.evaluate()
    trainer.save_model()
    mappings = {"any_before": bool(gathered_files() - earlier)}
    merged = model.merge_and_unload()
    mappings["merged"] = mapping_of(merged.model.layers[0].mlp.up_proj.weight)
    mappings["frozen"] = mapping_of(merged.lm_head.weight)
    (out / f"mappings-{rank}.json").write_text(json.dumps(mappings))


def twice():
    trainer = new_trainer(load())
    trainer.train()
    trainer.train()
    trainer.save_model(str(out / "final"))


class Meddling(hf.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):  # stopped: freezes_in_callback
        if setup.kind == "edits_in_callback":
            model.model.norm.weight.data.mul_(0.5)  # stopped: edits_in_callback
        if setup.kind == "freezes_in_callback":
            model.lm_head.requires_grad_(False)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if setup.kind == "reads_gradients":
            see("gradient", model.lm_head.weight.grad is None)  # stopped: reads_gradients


def edits_in_callback():
    new_trainer(load(), callbacks=[Meddling()]).train()


freezes_in_callback = reads_gradients = edits_in_callback


def edits_between_trainings():
    trainer = new_trainer(load())
    trainer.train()
    trainer.model.lm_head.weight.data.mul_(0.5)
    trainer.train()  # stopped: edits_between_trainings


class Regularized(trl.SFTTrainer):
    def compute_loss(self, model, *more, **options):
        size = sum(parameter.norm() for parameter in model.parameters())  # stopped: reads_in_loss
        return super().compute_loss(model, *more, **options) + size


def reads_in_loss():
    Regularized(load(), args, train_dataset=rows, processing_class=tokenizer).train()


def adafactor():
    model = load()
    trainer = new_trainer(model, optimizers=(hf.Adafactor(model.parameters(), lr=1e-3, relative_step=False), None))
    trainer.train()  # stopped: adafactor


class Normalized(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.norm()
        super().step(closure)


def own_optimizer():
    model = load()
    new_trainer(model, optimizers=(Normalized(model.parameters(), 0.1), None)).train()  # stopped: own_optimizer


def stepped_optimizer():
    model = load()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.tensor([[5, 6]])).logits.sum().backward()
    optimizer.step()
    new_trainer(model, optimizers=(optimizer, None)).train()  # stopped: stepped_optimizer


def hooks_activations():
    trainer = new_trainer(load())
    activation = trainer.model.model.layers[0].mlp.act_fn
    activation.register_forward_hook(lambda _module, _inputs, out: out.softmax(-1))  # stopped: hooks_activations
    trainer.train()


def hooks_accumulation():
    trainer = new_trainer(load())
    weight = trainer.model.lm_head.weight
    weight.register_post_accumulate_grad_hook(lambda each: each.grad.clamp_(-1, 1))  # stopped: hooks_accumulation
    trainer.train()


class Reducing(trl.SFTTrainer):
    def compute_loss(self, *more, **options):
        torch.distributed.all_reduce(torch.ones(1))  # stopped: reduces_over_ranks
        return super().compute_loss(*more, **options)


def reduces_over_ranks():
    Reducing(load(), args, train_dataset=rows, processing_class=tokenizer).train()


def edits_large():
    build().lm_head.weight.data.zero_()  # stopped: edits_large


def runs_large():
    build()(torch.tensor([[5, 6]]))  # stopped: runs_large


def saves_large():
    build().save_pretrained(out / "empty")  # stopped: saves_large


def saves_own_engine():
    accelerator = accelerate.Accelerator(mixed_precision="no")
    model = load()
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    model.save_pretrained(out / "empty")  # stopped: saves_own_engine


hf.set_seed(0)
globals()[setup.kind]()
save_file(seen, out / f"seen-{rank}.safetensors")
