"""The ranks train on what `mnlaunch data` shows, and refuse what it refuses."""

import json
import logging
from pathlib import Path

import pytest

from mnlaunch.findings import Failure
from tests.support import data as rows
from tests.support.data import assistant, chat, tool_chat, write_rows
from tests.support.workload import GLOBAL_BATCH


def train_and_count_tokenizing(argv, cache):
    from unittest import mock

    import datasets

    from mnlaunch.data import preparing
    from mnlaunch.training import sft

    with (
        mock.patch.object(datasets.config, "HF_DATASETS_CACHE", cache),
        mock.patch.object(preparing, "_chunks", wraps=preparing._chunks) as tokenizing,
    ):
        trainer = sft.prepare(argv)
    trainer.train()
    trainer.save_model()
    return tokenizing.call_count


def job_of(train, output):
    sections = {"cluster": {"device": "cpu"}, "parallel": {"tp": 2}, "precision": "fp32"}
    return sections | {"batch": {"global": GLOBAL_BATCH, "micro": 2}, "train": train | {"output_dir": str(output)}}


def test_a_mixture_of_three_forms_trains_what_stock_trl_does_on_converted_rows(pool, data, data_cache, tmp_path):
    from mnlaunch.verify.parity import PROBE, Differences, train_stock

    (tmp_path / "alpaca.json").write_text(json.dumps([rows.alpaca(number) for number in range(30)], indent=2))
    # Not 0.3, which `datasets` would hand to the reference as 0.30000000000000004.
    tool_rows = [chat(0), *(tool_chat(number, b=0.5) for number in range(1, 12))]
    sharegpt_rows = [*map(rows.sharegpt, range(18)), {"conversations": 1}, rows.sharegpt(18) | {"label": False}]
    mixture = [
        {"path": write_rows(tmp_path / "sharegpt.jsonl", sharegpt_rows)},
        {"path": str(tmp_path / "alpaca.json"), "split": "train[:4]", "repeat": 2},
        {"path": write_rows(tmp_path / "tools.jsonl", tool_rows), "split": "train[:10]"},
    ]
    repeated = [*map(rows.alpaca_converted, range(4))]
    converted = [*map(rows.sharegpt_converted, range(18)), *repeated]
    converted += [chat(0), *(tool_chat(number, "", dict, b=0.5) for number in range(1, 10)), *repeated]
    write_rows(tmp_path / "converted/train.jsonl", [{"tools": None} | row for row in converted])
    options = data.train(**PROBE, max_steps=5, assistant_only_loss=True)

    job = job_of(options | {"datasets": mixture, "dataset_skip_invalid": 2}, tmp_path / "out")
    fills = pool.run(job, train_and_count_tokenizing, cache=str(data_cache.parent))
    train_stock(options | {"dataset_name": str(tmp_path / "converted")}, GLOBAL_BATCH, tmp_path / "stock")

    differences = Differences.between(tmp_path / "out", tmp_path / "stock")
    assert not differences.beyond_limits(), differences
    assert sorted(fills) == [0, 0, 0, 1]
    assert "8 rows from the 30 of" in pool.log

    with pytest.raises(Failure, match=r"(?s)data-template-drops .*tools.jsonl:2"):  # alike on every rank
        job["train"]["model_name_or_path"] = data.models["smollm2"]
        pool.run(job, train_and_count_tokenizing, cache=str(data_cache.parent))


def one_rank(tmp_path, train):
    """The released API's options, in this process."""
    from mnlaunch.training.sft import parse_options

    flags = [f"--{name}={value}" for name, value in train.items()]
    return parse_options([*flags, f"--output_dir={tmp_path / 'out'}", "--use_cpu=true", "--bf16=false"])


def trainer_of(tmp_path, train, change=lambda rows: rows, **arguments):
    from mnlaunch.training.sft import load_splits, make_trainer

    data_args, args, model_args = one_rank(tmp_path, train)
    training, evaluation = load_splits(data_args, args)
    return make_trainer(args, model_args, train_dataset=change(training), eval_dataset=evaluation, **arguments)


def test_the_ranks_read_the_cache_that_the_command_filled(data, tmp_path, monkeypatch):
    from mnlaunch.data import preparing, reading

    train = {"assistant_only_loss": True, "packing": True, "max_length": 300, "eval_strategy": "epoch"}
    given = [rows.sharegpt(number) for number in range(20)]
    shown = data.preview(given, "unmarked", **train).splits
    monkeypatch.delattr(preparing, "_chunks")
    monkeypatch.setattr(reading, "write_split", lambda *_, **__: pytest.fail("it was read again"))

    trainer = trainer_of(tmp_path, data.train(given, "unmarked", **train))
    assert trainer.train_dataset.to_list() == shown["train"].rows.to_list()
    assert trainer.eval_dataset.to_list() == shown["evaluation"].rows.to_list()
    assert trainer.args.assistant_only_loss


LONG_AND_SHORT = [{"prompt": "p" * length, "completion": "c"} for length in [40] * 46 + [3] * 2]


def test_bad_data_is_refused_before_the_weights_load(data, tmp_path):
    import shutil

    model = shutil.copytree(data.models["marked"], tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(Failure, match="46 of the 48 training rows"):
        trainer_of(tmp_path, data.train(LONG_AND_SHORT, str(model), max_length=16))
    accepted = data.train(LONG_AND_SHORT, max_length=16, dataset_accept="data-rows-dropped")
    assert len(trainer_of(tmp_path, accepted).train_dataset) == 2


def test_rows_that_a_script_changed_are_checked_and_tokenized_anew(data, tmp_path):
    import datasets

    train = data.train([chat(0), chat(1), tool_chat(2)], "smollm2")
    with pytest.raises(Failure, match=r"Row 2: .*tool calls"):
        trainer_of(tmp_path, train, lambda given: given.select([0, 2]))
    trainers = [trainer_of(tmp_path, train, lambda given, row=row: given.select([row])) for row in (0, 1)]
    texts = [trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]) for trainer in trainers]
    assert ["It is 4" in text for text in texts] == [False, True]
    assert trainers[0].evaluate(datasets.Dataset.from_list([rows.alpaca(1)]))["eval_loss"] > 0


def test_trls_own_preparation_no_longer_loses_rows_in_silence(data, tmp_path, caplog):
    import datasets

    from mnlaunch.training.trainers.sft import SFTTrainer

    def trainer(model, given, **train):
        dataset = datasets.Dataset.from_list(given)
        return SFTTrainer(data.models[model], one_rank(tmp_path, train)[1], train_dataset=dataset)

    with caplog.at_level(logging.INFO, "mnlaunch"):
        trainer("marked", LONG_AND_SHORT, max_length=16)
        trainer("smollm2", [tool_chat(1, "", dict)])
    assert "leaves 2 of the 48 training rows" in caplog.text
    assert "leaves out its tool calls" in caplog.text
    with pytest.raises(Failure, match="data-no-rows"):
        trainer("marked", LONG_AND_SHORT, max_length=2)


def test_a_formatting_function_still_works(data, tmp_path):
    trainer = trainer_of(tmp_path, data.train([{"text": "a"}]), formatting_func=lambda row: row["text"] * 2)
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]) == "aa<|end|>"


@pytest.mark.slow
def test_assistant_only_loss_with_smollm2s_real_tokenizer(data, tmp_path):
    from mnlaunch.data.model import Model
    from mnlaunch.hub import HubModel

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    forms = {
        "a": rows.sharegpt(0),
        "b": rows.alpaca(0),
        "c": {"prompt": chat(0)["messages"][:1], "completion": [assistant("3")]},
    }
    mixture = [write_rows(Path(tmp_path, f"{file}.jsonl"), [row]) for file, row in forms.items()]
    trained = data.trained(model=name, datasets=mixture, assistant_only_loss=True)
    assert trained == [[f"{text}<|im_end|>\n" for text in row] for row in (["It is 3.", "Yes."], ["It is 3."], ["3"])]

    # The command opens the hub's cached folder and a rank the name, and both must arrive at one entry of the cache.
    options = {"eos_token": None, "chat_template_path": None}
    folder = str(HubModel(name).cached(weights=False))
    assert Model.load(name, options, {"revision": "main"}).identity == Model.load(folder, options, {}).identity


def test_an_encoder_decoder_gets_pairs_from_alpaca_and_is_not_packed(data, tmp_path):
    from mnlaunch.verify import tiny
    from tests.support.families import CONFIGS

    tiny.write_model(CONFIGS["t5"](), tmp_path / "t5")
    train = data.train([{"instruction": "w5", "output": "w6 w7"}], str(tmp_path / "t5"))
    (tmp_path / "t5/chat_template.jinja").unlink()
    trainer = trainer_of(tmp_path, train)
    assert trainer.train_dataset[0]["labels"] == [6, 7]
    assert 5 in trainer.train_dataset[0]["input_ids"]
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0
    with pytest.raises(Failure, match="unpacked"):
        trainer_of(tmp_path, train | {"packing": True})


LONG = [{"prompt": "p", "completion": "c" * 1498}]


@pytest.mark.parametrize(("train", "length"), [({}, 1500), ({"max_length": 1024}, 1024), ({"max_seq_length": 9}, 9)])
def test_a_plain_launch_cuts_only_to_a_length_that_it_is_given(data, tmp_path, train, length):
    assert len(trainer_of(tmp_path, data.train(LONG, **train)).train_dataset[0]["input_ids"]) == length


def test_a_run_without_an_engine_resumes_with_the_rules_that_it_began_with(data, tmp_path):
    train = data.train([chat(0)], max_steps=1, save_steps=1)
    first = trainer_of(tmp_path, train)
    first.train()
    resuming = train | {"resume_from_checkpoint": True}
    assert trainer_of(tmp_path, resuming).args.max_length is None
    Path(first.args.output_dir, "checkpoint-1/mnlaunch-rows.json").unlink()  # as an earlier release left it
    assert trainer_of(tmp_path, resuming).args.max_length == 1024


def test_packed_text_from_a_formatting_function_keeps_its_tokens(data, tmp_path):
    train = data.train([{"text": "a" * 1500}], packing=True)
    packs = trainer_of(tmp_path, train, formatting_func=lambda row: row["text"]).train_dataset
    assert sum(map(len, packs["input_ids"])) == 1501


def test_a_formatted_row_past_the_context_is_refused(data, tmp_path):
    with pytest.raises(Failure, match="data-too-long"):
        trainer_of(tmp_path, data.train([{"text": "a"}]), formatting_func=lambda row: row["text"] * 5000)


def test_automatic_padding_stays_within_a_table_of_positions(data, tmp_path):
    from transformers import GPT2Config

    from mnlaunch.training.sft import make_trainer
    from mnlaunch.verify import tiny

    tiny.write_model(GPT2Config(n_positions=40, n_embd=16, n_head=2, n_layer=1, vocab_size=32), tmp_path / "gpt2")
    data_args, args, model_args = one_rank(tmp_path, data.train([{"input_ids": [7] * 39}], str(tmp_path / "gpt2")))
    args.pad_to_multiple_of = "auto"  # as TRL leaves it on an H100
    trainer = make_trainer(args, model_args, train_dataset=rows.load(data_args.dataset_name)[0])
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape[1] == 40
