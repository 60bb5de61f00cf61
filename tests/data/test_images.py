"""Rows with images: the spellings that are read, the tokens that they get, and what is refused."""

import base64
import io
import json
import os
import random

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.data import image_files
from mnlaunch.data.cells import BadRow
from mnlaunch.data.image_files import open_image
from mnlaunch.data.preview import sample_findings
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from mnlaunch.validation.validate import job_findings
from mnlaunch.verify.images import picture
from tests.support import images
from tests.support.data import assistant, chat, user, write_rows
from tests.support.images import png

FAMILIES = ("gemma3", "qwen3_5")
RED, BLUE = png("red", (16, 16)), png("blue", (32, 16))
ANSWER = assistant("Red, then blue.")
BARE = {"type": "image"}
BOTH = ["img/red.png", "img/blue.png"]


def text(words):
    return {"type": "text", "text": words}


def asking(content, **columns):
    return {"messages": [user(content), ANSWER], **columns}


def encoded(content):
    return base64.b64encode(content).decode()


@pytest.fixture(scope="module")
def vision_models(tmp_path_factory):
    return {family: str(images.write_model(family, tmp_path_factory.mktemp(family))) for family in FAMILIES}


@pytest.fixture
def pictured(data, vision_models):
    """The `data` fixture, with two images beside its rows."""
    data.models = data.models | vision_models
    (data.folder / "img").mkdir()
    (data.folder / "img/red.png").write_bytes(RED)
    (data.folder / "img/blue.png").write_bytes(BLUE)
    return data


def rows_of(pictured, rows=None, model="qwen3_5", **train):
    result = pictured.preview(rows, model, **train)
    assert [finding for finding in result.findings if finding.severity == "error"] == []
    return result.splits["train"].rows.to_list()


def seen(row):
    return row["input_ids"], row["labels"], row["image_ids"]


def test_every_spelling_gives_the_same_tokens_and_images(pictured):
    question = text("Colours?")
    data_url = {"url": f"data:image/png;base64,{encoded(RED)}", "detail": "high"}
    anthropic = {"type": "base64", "media_type": "image/png", "data": encoded(BLUE)}
    conversations = [{"from": "human", "value": "<image><image>Colours?"}, {"from": "gpt", "value": ANSWER["content"]}]
    rows = [
        asking("Colours?", images=BOTH),
        asking("Colours?", image=json.dumps(BOTH), image_path="where/it/came/from.png"),
        asking("<image><image>Colours?", images=["img\\red.png", f"file://{pictured.folder}/img/blue.png"]),
        asking("<|vision_start|><|image_pad|><|vision_end|>" * 2 + "Colours?", images=BOTH),
        asking([BARE, BARE, question], images=[encoded(RED), {"path": BOTH[1], "bytes": None}]),
        asking([BARE | {"index": 1, "text": None}, BARE | {"index": 0}, question], images=BOTH[::-1]),
        asking([BARE | {"image": BOTH[0]}, {"image": BOTH[1]}, question]),
        asking([BARE | {"path": BOTH[0]}, BARE, question], image=BOTH[1]),
        asking([{"type": "image_url", "image_url": data_url}, BARE | {"source": anthropic}, question]),
        {"conversations": conversations, "images": BOTH},
    ]
    first, *others = map(seen, rows_of(pictured, rows))
    assert len(first[2]) == 2
    assert others == [first] * 9


@pytest.mark.slow
def test_embedded_images_mix_with_files_in_other_folders_and_with_text(pictured):
    folder = pictured.folder
    features = datasets.Features(
        question=datasets.Value("string"), answer=datasets.Value("string"), image=datasets.Image()
    )
    asked = {"question": "Colour?", "answer": "Red."}
    embedded = [asked | {"image": {"bytes": RED, "path": "lost.png"}}, asked | {"image": None}]
    datasets.Dataset.from_list(embedded, features).to_parquet(folder / "embedded.parquet")
    (folder / "table.csv").write_text("question,answer,image\nColour?,Red.,img/red.png\nColour?,Red.,\n")
    sources = [
        str(folder / "embedded.parquet"),
        str(folder / "table.csv"),
        write_rows(folder / "img/metadata.jsonl", [asked | {"file_name": "red.png"}]),
        write_rows(folder / "text.jsonl", [asked]),
    ]
    mixed = list(map(seen, rows_of(pictured, datasets=sources)))
    with_image, without = map(seen, rows_of(pictured, dataset_name=sources[0]))
    assert (len(with_image[2]), without[2]) == (1, [])
    assert mixed == [with_image, without, with_image, without, with_image, without]

    elsewhere = rows_of(pictured, [asked | {"image": "red.png"}], dataset_image_folder=str(folder / "img"))
    assert seen(elsewhere[0]) == with_image


@pytest.mark.sample(2)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_batch_is_stock_trls_but_that_no_token_of_an_image_is_trained(pictured, family, assistant_only):
    from trl.chat_template_utils import get_training_chat_template
    from trl.trainer import sft_trainer

    from mnlaunch.compat.transformers import processors
    from mnlaunch.data.image_tokens import ImageInputs
    from mnlaunch.data.model import Model
    from mnlaunch.training.images.collator import ImageCollator

    turns = [user([text("First\n"), BARE, text("and"), BARE]), ANSWER, user([BARE, text("This?")]), assistant("Red.")]
    rows = [{"messages": turns, "images": [*BOTH, BOTH[0]]}, chat(1) | {"images": []}, asking("Hi", images=BOTH[1:])]
    model = Model.load(pictured.models[family], {}, {})
    inputs = ImageInputs(model.processor, model.config)
    collate = ImageCollator(sft_trainer.DataCollatorForLanguageModeling(model.tokenizer.pad_token_id), inputs)
    ours = collate(rows_of(pictured, rows, family, assistant_only_loss=assistant_only))

    processor = processors.load(pictured.models[family])
    template = get_training_chat_template(processor) if assistant_only else None
    stock_collator = sft_trainer.DataCollatorForVisionLanguageModeling(
        processor, assistant_only_loss=assistant_only, chat_template=template
    )
    stock = stock_collator([row | {"images": [Image.open(pictured.folder / f) for f in row["images"]]} for row in rows])
    image_ids = [model.config.image_token_id, *(getattr(model.config, key) for key in inputs.vision.marker_keys)]
    stock["labels"][torch.isin(stock["input_ids"], torch.tensor(image_ids))] = -100
    assert ours.keys() == stock.keys()
    assert [name for name in stock if not stock[name].equal(ours[name])] == []


def test_plain_text_takes_images_at_its_placeholders(pictured):
    result = pictured.preview([{"text": "<image>A red square.", "image": BOTH[0]}], "gemma3")
    shown = [(span.text, span.trained) for span in result.rows[0].spans]
    assert shown[-2] == ("\n\n<start_of_image><image_soft_token> x 4<end_of_image>", False)
    assert shown[-1] == ("\n\nA red square.<end_of_turn>", True)


def test_no_max_length_cuts_through_an_image(pictured):
    from mnlaunch.data.fitting import Fitting
    from mnlaunch.data.image_tokens import ImageRowTokenizer
    from mnlaunch.data.model import Model
    from mnlaunch.data.preview import options_of

    model = Model.load(pictured.models["qwen3_5"], {}, {})
    options = options_of(job_from({"train": pictured.train([], "qwen3_5", dataset_image_folder=str(pictured.folder))}))
    tokenize = ImageRowTokenizer(model, options)
    full = tokenize(asking("a<image><image>b<image>", images=[*BOTH, BOTH[0]]))
    for limit in range(1, len(full.input_ids) + 1):
        kept = Fitting.of(options | {"max_length": limit}, False, model.config).cut(full)
        assert limit - 10 < len(kept.input_ids) <= limit
        assert kept.input_ids.count(model.config.image_token_id) == sum([4, 8, 4][: len(kept.images)])
        assert kept.input_ids.count(model.config.vision_start_token_id) == len(kept.images)
        assert kept.input_ids.count(model.config.vision_end_token_id) == len(kept.images)


@pytest.mark.slow
def test_the_command_counts_images_and_their_tokens(pictured):
    rows = [asking("Colours?", images=BOTH), chat(1), asking("Colour?", images=BOTH[1:])]

    def counts(**train):
        result = CliRunner().invoke(app, ["data", pictured.job_file(rows, "qwen3_5", **train), "--json"])
        figures = json.loads(result.stdout)["splits"]["train"]
        return figures["images"], figures["image_tokens"]

    assert counts() == (3, 4 + 8 + 8 + 3 * 2)
    (pictured.folder / "img/blue.png").write_bytes(png("blue", (64, 64)))  # the cache must notice
    assert counts() == (3, 4 + 64 + 64 + 3 * 2)
    assert counts(image_max_pixels=32 * 32) == (3, 4 + 16 + 16 + 3 * 2)


def test_rows_that_differ_only_in_their_images_do_not_overlap(pictured):
    write_rows(pictured.folder / "set/train.jsonl", [asking("What?", image="../img/red.png")])
    write_rows(pictured.folder / "set/test.jsonl", [asking("What?", image="../img/blue.png")])
    assert pictured.findings(None, "gemma3", dataset_name=str(pictured.folder / "set"), eval_strategy="epoch") == {}


BAD_ROWS = [
    (asking("?", image="img/green.png"), "img/green.png cannot be read: No such file"),
    (asking("?", image="https://images.invalid/a.png?token=secret"), "a URL (https), and nothing is fetched"),
    (asking("?", image="img"), "is not a file"),
    (asking("?", image="pipe.png"), "is not a file"),
    (asking("?", image="rows.jsonl"), "is in none of the formats"),
    (asking("?", image=encoded(BLUE[:-30])), "is damaged"),
    (asking("?", image="data:image/png;base64,#"), "not valid base64"),
    (asking("?", image=7), "it has 7 for an image"),
    (asking("?", image=encoded(png(size=(900, 1)))), "processor refuses an image that it holds, of 900 x 1"),
    (asking("<image>?", images=BOTH), "2 images for 1 placeholder"),
    (asking([BARE, text("?")]), "0 images for 1 placeholder"),
    (asking([BARE | {"index": 1}], image=BOTH[0]), "`index`"),
    (asking([BARE | {"image": BOTH[0], "max_pixels": 9}]), "the key max_pixels"),
    (asking([BARE, {"type": "video", "video": "a.mp4"}], image=BOTH[0]), "sound or video"),
    (asking("?", image=BOTH[0], images=BOTH), "two columns"),
    (asking("?", images=BOTH * 501), "limit of 1,000 images"),
    (asking("<|image_pad|>?"), "where it has no image"),
    (asking("<image> <|image_pad|>?", image=BOTH[0]), "where it has no image"),
]


def test_each_bad_row_is_named_with_its_cause_and_can_be_skipped(pictured):
    os.mkfifo(pictured.folder / "pipe.png")
    rows = [asking("?", image=BOTH[0]), *(row for row, _ in BAD_ROWS)]
    result = pictured.preview(rows, "qwen3_5")
    assert {(finding.code, finding.severity) for finding in result.findings} == {("data-invalid", "error")}
    assert [finding.line for finding in result.findings[:3]] == [2, 3, 4]
    report = result.splits["train"].report
    assert report.bad_rows == list(range(1, len(rows)))
    for (_, expected), reason in zip(BAD_ROWS, report.bad_reasons, strict=True):
        assert expected in reason
    assert "secret" not in str(result.findings)
    assert len(rows_of(pictured, rows, dataset_skip_invalid=len(BAD_ROWS))) == 1


def test_a_placeholder_needs_an_image_only_among_rows_with_images(pictured):
    about_svg = asking("What is <image> in SVG?")
    assert pictured.findings([about_svg], "gemma3") == {}
    rows = [asking("?", image=BOTH[0]), about_svg]
    assert pictured.findings(rows, "gemma3")["data-image-missing"].severity == "error"
    assert len(rows_of(pictured, rows, "gemma3", dataset_accept=["data-image-missing"])) == 2


def test_an_embedded_column_that_names_a_url_is_not_fetched(pictured):
    features = datasets.Features(text=datasets.Value("string"), image=datasets.Image())
    columns = {"text": ["<image>Red."], "image": [{"bytes": None, "path": "nowhere://images.invalid/a.png"}]}
    pq.write_table(pa.table(columns, features.arrow_schema), pictured.folder / "rows.parquet")
    train = pictured.train(None, "gemma3", dataset_name=str(pictured.folder / "rows.parquet"))
    assert "nothing is fetched" in sample_findings(job_from({"train": train}))[0].message
    findings = pictured.findings(None, "gemma3", dataset_name=train["dataset_name"])
    assert "nothing is fetched" in findings["data-invalid"].message


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("model", "sections", "train", "code", "cause"),
    [
        ("marked", {}, {}, "images-unsupported", "type is llama"),
        ("gemma3", {"method": "dpo"}, {}, "images-unsupported", "only SFT"),
        ("gemma3", {}, {"packing": True}, "images-unsupported", "packing"),
        ("gemma3", {}, {"padding_free": True}, "images-unsupported", "padding_free"),
        ("gemma3", {}, {"dataset_streaming": True, "max_steps": 1}, "images-unsupported", "stream"),
        ("gemma3", {}, {"truncation_mode": "keep_end", "max_length": 9}, "images-unsupported", "keep_end"),
        ("gemma3", {}, {"attn_implementation": "flash_attention_2"}, "images-unsupported", "flash"),
        ("gemma3", {}, {"image_max_pixels": 4096}, "contradiction", "the same size"),
        ("qwen3_5", {}, {"image_max_pixels": 512}, "invalid-value", "512"),
        ("gemma3", {"parallel": {"cp": 2}}, {}, "cp-unsupported", "images"),
    ],
)
def test_what_cannot_take_images_is_refused_before_the_queue(pictured, model, sections, train, code, cause):
    row = (
        {"prompt": [user("?")], "chosen": [ANSWER], "rejected": [assistant("No.")]} if "method" in sections else chat(1)
    )
    train = pictured.train([row | {"image": BOTH[0]}], model, **train)
    with pytest.raises(Failure) as by_rows:
        sample_findings(job_from({**sections, "train": train}))
    by_option = job_findings(job_from({**sections, "train": train | {"freeze_vision_tower": True}}))
    for findings in (by_rows.value.findings, by_option):
        assert any(finding.code == code and cause in finding.message for finding in findings)


def test_a_tower_that_lora_cannot_reach_is_not_said_to_be_trained(pictured):
    def codes(*targets):
        train = pictured.train([], "qwen3_5", use_peft=True, freeze_vision_tower=False, lora_target_modules=[*targets])
        return [finding.code for finding in job_findings(job_from({"train": train}))]

    assert (codes("q_proj"), codes("q_proj", "qkv"), codes("all-linear")) == (["contradiction"], [], [])


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_an_image_is_opened_upright_and_in_the_colours_that_a_viewer_shows():
    wide = Image.new("RGB", (4, 2), "blue")
    wide.putpixel((0, 0), (255, 0, 0))
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise
    upright = open_image(saved(wide, exif=exif), "it")
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), (255, 0, 0))

    colours = [
        (saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (2, 2), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("LA", (2, 2), (7, 255))), (7, 7, 7)),
        (saved(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (saved(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
        (saved(Image.fromarray(np.full((2, 2), 0x8000, np.uint16))), (128, 128, 128)),
    ]
    for content, colour in colours:
        assert open_image(content, "it").getpixel((0, 0)) == colour


def test_an_image_past_the_limits_or_of_an_unclear_kind_is_refused(monkeypatch):
    frames = [Image.new("RGB", (2, 2), colour) for colour in ("red", "blue")]
    with pytest.raises(BadRow, match="several frames"):
        open_image(saved(frames[0], "GIF", save_all=True, append_images=frames[1:]), "it")
    with pytest.raises(BadRow, match="32-bit"):
        open_image(saved(Image.new("F", (2, 2)), "TIFF"), "it")
    with pytest.raises(BadRow, match="limit of 80,000,000 pixels"):
        open_image(b"P5 9000 9000 255 ", "it")
    with pytest.raises(BadRow, match="limit of 80,000,000 pixels"):
        open_image(b"P5 90000 90000 255 ", "it")
    monkeypatch.setattr(image_files, "MAX_BYTES", 10)
    with pytest.raises(BadRow, match="MiB"):
        image_files.read_content(image_files.ImageSource(content=RED))


def test_a_damaged_image_opens_or_is_a_bad_row():
    rng = random.Random(0)
    image = picture("red", rng)
    refused = 0
    for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP") * 30:
        content = bytearray(saved(image, kind))
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            assert open_image(bytes(content[: rng.randint(len(content) // 2, 2 * len(content))]), "it").mode == "RGB"
        except BadRow:
            refused += 1
    assert 0 < refused < 150


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_that_changes_during_a_run_stops_it(pictured, workers):
    from mnlaunch.training.images.collator import ImageCollator

    rows = rows_of(pictured, [asking("?", image=BOTH[0])])
    (pictured.folder / BOTH[0]).write_bytes(png("green"))
    with pytest.raises(Failure) as stopped:
        list(torch.utils.data.DataLoader(rows, collate_fn=ImageCollator(lambda _: {}, None), num_workers=workers))
    (finding,) = stopped.value.findings
    assert finding.message.startswith("A row can no longer be trained on: its image ")
    assert finding.message.endswith("img/red.png has changed since the run began.")
