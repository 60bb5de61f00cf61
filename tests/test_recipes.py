"""The jobs of the tutorial and the recipes, as they stand on their pages, are valid and really train.

Only their size changes: a tiny model takes the real one's place, on the pool's four ranks, for two steps.
"""

import contextlib
import json
import math

import pytest
import yaml
from PIL import Image
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.job.document import LOADER
from tests.support.manual import DOCS, ROOT, blocks
from tests.support.scripts import as_script

PAGES = [DOCS / "tutorial.md", *sorted(DOCS.glob("recipes/*.md"))]
IMPORTED = DOCS / "recipes/moving-over.md"
STEPS = 2
REPEATS = 32
MOST_ROWS_IN_A_STEP = 16
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def jobs_on(page):
    """The page's whole jobs. Any other block of YAML is a part of one."""
    if page == IMPORTED:
        return blocks(page, "yaml")[:1]
    return [text for text in blocks(page, "yaml") if text.startswith("name:")]


CASES = [
    pytest.param(page, text, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, text in enumerate(jobs_on(page), start=1)
]


def mnlaunch(*words):
    result = CliRunner().invoke(app, list(words))
    assert result.exit_code == 0, result.output


def write_job(page, text, folder):
    """Saves what a reader would: the job, and the page's script and rows under the names that the job gives them."""
    (folder / "sft").symlink_to(ROOT / "sft")
    if page == IMPORTED:
        (folder / "axolotl.yml").write_text(text)
        with contextlib.chdir(folder):
            mnlaunch("init", "job.yaml", "--from", "axolotl.yml")
    else:
        (folder / "job.yaml").write_text(text)

    job = yaml.load((folder / "job.yaml").read_text(), LOADER)
    for script in blocks(page, "python"):
        (folder / job["script"]).write_text(script)
    for rows in blocks(page, "json"):
        write_data(rows, folder / job["train"]["dataset_name"])
    return job


def write_data(rows, file):
    """Repeats the rows into a file, with a picture for each that they name."""
    file.parent.mkdir()
    file.write_text(rows * REPEATS)
    for row in rows.splitlines():
        for name in json.loads(row).get("images", []):
            picture = file.parent / name
            picture.parent.mkdir(exist_ok=True)
            Image.new("RGB", (40, 30), "blue").save(picture)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_recipe_opens_with_its_job(page):
    assert blocks(page, "yaml", "sh", "console", "json", "python", "text")[0] == jobs_on(page)[0]


@pytest.mark.parametrize(("page", "text"), CASES)
def test_the_job_passes_check_at_its_own_size(page, text, tmp_path, monkeypatch):
    write_job(page, text, tmp_path)
    monkeypatch.chdir(tmp_path)
    mnlaunch("check", "job.yaml")


def write_model(folder, chat):
    """A tiny Llama with a token for each byte. Unless it is for `chat`, it has no template and none of its tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed

    from mnlaunch.verify import tiny

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")
    if chat:
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
        tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)

    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = tiny.llama(vocab_size=len(tokenizer), max_position_embeddings=1 << 20, initializer_range=0.02, **ids)
    set_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """The tiny model that stands for each model of the recipes."""
    from tests.support import images

    vision = str(images.write_model("gemma3", tmp_path_factory.mktemp("vision")))
    base = write_model(tmp_path_factory.mktemp("base"), chat=False)
    chat = write_model(tmp_path_factory.mktemp("chat"), chat=True)
    return {
        "meta-llama/Llama-3.1-8B": base,
        "Qwen/Qwen3-4B-Instruct-2507": chat,
        "google/gemma-3-12b-it": vision,
        "meta-llama/Llama-3.1-8B-Instruct": chat,
        "HuggingFaceTB/SmolLM2-135M-Instruct": chat,
    }


def shrunken(job, folder, tiny_models):
    """The job for the pool, whose ranks work in the repository's root."""
    train = {}
    for name, value in job["train"].items():
        if isinstance(value, str) and (folder / value).exists():
            value = str(folder / value)
        train[name] = tiny_models.get(str(value), value)
    train |= {"output_dir": str(folder / "out"), "max_steps": STEPS, "logging_steps": 1}

    batch = job["batch"] | {"global": min(job["batch"]["global"], MOST_ROWS_IN_A_STEP)}
    small = job | {"cluster": {"device": "cpu"}, "batch": batch, "train": train}
    if job.get("script", "").endswith(".py"):
        small["script"] = str(folder / job["script"])
    return small


@pytest.mark.parametrize(("page", "text"), CASES)
def test_the_job_trains(page, text, pool, tiny_models, tmp_path):
    from safetensors.torch import load_file

    job = shrunken(write_job(page, text, tmp_path), tmp_path, tiny_models)
    if "script" in job:
        pool.run(job, as_script, path=job["script"])
    else:
        pool.run(job)

    out = tmp_path / "out"
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert all(math.isfinite(step["loss"]) for step in steps)
    assert any(step["grad_norm"] > 0 for step in steps)
    (weights,) = out.glob("*.safetensors")
    assert all(tensor.numel() and tensor.isfinite().all() for tensor in load_file(weights).values())
