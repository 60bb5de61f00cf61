"""A model that was trained on images is exported with its processor, and then answers about a new image."""

import json
import random

import pytest
import transformers as hf

from mnlaunch.compat.transformers import processors
from mnlaunch.verify.images import picture
from tests.support import images
from tests.support.data import assistant, chat, user, write_rows
from tests.support.exports import export

COLOURS = ("red", "blue")
LORA = {"use_peft": True, "lora_target_modules": ["all-linear"], "lora_dropout": 0.0}


def write_questions(folder, rng):
    """As LLaMA-Factory has them, with some rows of text among them."""
    rows = [chat(0), chat(4)]
    for number, colour in enumerate(COLOURS * 11):
        picture(colour, rng).save(folder / f"{number}.jpg")
        rows.append({"messages": [user("<image>Colour?"), assistant(colour)], "images": [f"{number}.jpg"]})
    return write_rows(folder / "train.jsonl", rows)


@pytest.mark.parametrize(
    ("family", "train"),
    [
        pytest.param("gemma3", {}, id="gemma3"),
        pytest.param("qwen3_5", {"image_max_pixels": 1024, **LORA}, id="qwen3_5-lora", marks=pytest.mark.sweep),
    ],
)
def test_the_export_answers_about_an_image(pool, tmp_path, family, train):
    rng = random.Random(1)
    train = train | {
        "model_name_or_path": str(images.write_model(family, tmp_path / "base")),
        "dataset_name": write_questions(tmp_path, rng),
        "output_dir": str(tmp_path / "out"),
        "assistant_only_loss": True,
        "learning_rate": 5e-3,
        "max_steps": 40,
        "activation_checkpointing": False,
    }
    sections = {"cluster": {"device": "cpu"}, "precision": "fp32", "batch": {"global": 8, "micro": 2}}
    pool.run({**sections, "train": train})
    export(tmp_path / "out", "--out", tmp_path / "export")

    processor = processors.load(str(tmp_path / "export"))
    model, info = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(info.values()), info
    for colour in COLOURS:
        question = user([{"type": "image", "image": picture(colour, rng)}, {"type": "text", "text": "Colour?"}])
        inputs = processor.apply_chat_template(
            [question], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        answer = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(answer, skip_special_tokens=True) == colour

    if family == "qwen3_5":
        before, after = (
            json.loads((tmp_path / name / "processor_config.json").read_text()) for name in ("base", "export")
        )
        assert after["image_processor"]["size"]["longest_edge"] == 1024
        assert after["video_processor"].items() >= before["video_processor"].items()
