"""Answers a job's `sample_prompts` at each evaluation, with the model as it is then."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import BatchEncoding, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.artifacts import results
from mnlaunch.configs.files import write_file
from mnlaunch.data.context import context_of
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.option_types import as_list
from mnlaunch.training.monitoring import tracking

if TYPE_CHECKING:
    from mnlaunch.training.trainers.mixin import ParallelTrainer

_SHOWN = 200  # characters of an answer, on the console


class Samples(TrainerCallback):
    """Every rank generates all the answers, greedily, so the training's random numbers do not move.

    Args:
        as_chats: Whether a prompt is a user's turn for the chat template. Otherwise it is text to continue.
    """

    def __init__(self, trainer: "ParallelTrainer", prompts: Sequence[str], new_tokens: int, as_chats: bool) -> None:
        self._trainer = trainer
        self._prompts = list(prompts)
        self._as_chats = as_chats
        self._tokenizer: Any = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self._inputs = self._tokenized()  # now, so that a bad prompt costs no training
        self._new_tokens = self._within_context(new_tokens)
        self._answered_step: int | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The steps after a checkpoint are trained again, so their answers go."""
        self._answered_step = None
        file = Path(args.output_dir, results.SAMPLES)
        if not state.is_world_process_zero or not file.exists():
            return
        kept = []
        for line in file.read_text().splitlines(keepends=True):
            with suppress(ValueError):  # a crash has cut the line short
                if state.global_step and json.loads(line)["step"] <= state.global_step:
                    kept.append(line)
        write_file(file, "".join(kept))

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._answered_step == state.global_step:  # it is called for each evaluation set
            return
        self._answered_step = state.global_step
        samples = list(zip(self._prompts, self._answers(), strict=True))
        if not state.is_world_process_zero:
            return
        file = Path(args.output_dir, results.SAMPLES)
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as lines:
            for prompt, answer in samples:
                lines.write(json.dumps({"step": state.global_step, "prompt": prompt, "answer": answer}) + "\n")
                self._trainer.mesh.say(f"Sample at step {state.global_step}: {prompt!r:.60} -> {answer!r:.{_SHOWN}}")
        tracking.log_samples(self._trainer, samples)

    def _tokenized(self) -> BatchEncoding:
        inputs = self._tokenizer(
            [self._rendered(prompt) for prompt in self._prompts],
            add_special_tokens=not self._as_chats,  # a template writes its own
            padding=True,
            padding_side="right" if self._trainer.model.config.is_encoder_decoder else "left",
            return_tensors="pt",
            return_token_type_ids=False,
        )
        for prompt, mask in zip(self._prompts, inputs["attention_mask"], strict=True):
            if not mask.any():
                message = f"sample_prompts has {prompt!r:.80}, which makes no token."
                raise Failure(Finding("invalid-value", message, "remove it."))
        return inputs

    def _within_context(self, new_tokens: int) -> int:
        context = context_of(self._trainer.model.config)
        if context is None:
            return new_tokens
        longest = self._inputs["input_ids"].shape[1]
        if longest >= context.length:
            message = f"One of sample_prompts has {longest:,} tokens, and the model's context is {context.length:,}."
            raise Failure(Finding("invalid-value", message, "shorten it."))
        return min(new_tokens, context.length - longest)

    def _answers(self) -> list[str]:
        trainer = self._trainer
        model = trainer.model
        tokenizer = self._tokenizer
        is_decoder = not model.config.is_encoder_decoder
        inputs = self._inputs.to(trainer.mesh.device)
        keeper = trainer.model_keeper
        with keeper.sharded("sample_prompts"), keeper.running_forward(), torch.no_grad():
            tokens = model.generate(
                **inputs,
                max_new_tokens=self._new_tokens,
                do_sample=False,
                use_cache=True,
                pad_token_id=tokenizer.pad_token_id,
                synced_gpus=trainer.mesh.world_size > 1,  # rounding may end two ranks' answers at different tokens
            )
        first = inputs["input_ids"].shape[1] if is_decoder else 1
        stops = as_list(model.generation_config.eos_token_id)
        return [tokenizer.decode(_until_stop(answer, stops)) for answer in tokens[:, first:].tolist()]

    def _rendered(self, prompt: str) -> str:
        if not self._as_chats:
            return prompt
        processor = self._trainer.processing_class
        content = [{"type": "text", "text": prompt}] if hasattr(processor, "tokenizer") else prompt
        chat = [{"role": "user", "content": content}]
        return str(processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))


def _until_stop(tokens: list[int], stops: list[int]) -> list[int]:
    """An answer with the token that ends it, which shows that the model has learnt to stop, and without padding."""
    for index, token in enumerate(tokens):
        if token in stops:
            return tokens[: index + 1]
    return tokens
