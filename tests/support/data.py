"""A tiny chat model whose tokenizer loses no text, model-written rows in each form, and ways to prepare them."""

import json
from pathlib import Path

import pytest
import yaml

# ChatML with tools, and with no marks around the assistant's text.
TOOL_TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\nOPEN{{ m.content + '' }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|end|>{{ '\\n' }}CLOSE{% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
_BODY = TOOL_TEMPLATE[TOOL_TEMPLATE.index("OPEN") + 4 : TOOL_TEMPLATE.index("CLOSE")]
MARKED_TEMPLATE = TOOL_TEMPLATE.replace(
    f"OPEN{_BODY}CLOSE",
    f"{{% if m.role == 'assistant' %}}{{% generation %}}{_BODY}{{% endgeneration %}}{{% else %}}{_BODY}{{% endif %}}",
)
TOOL_TEMPLATE = TOOL_TEMPLATE.replace("OPEN", "").replace("CLOSE", "")
_LIKE_SMOLLM2 = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def call(arguments, **message):
    return {
        "role": "assistant",
        **message,
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": arguments}}],
    }


def chat(number):
    return {
        "messages": [user(f"What is {number} plus 3?"), assistant(f"It is {number + 3}." + " Indeed." * (number % 4))]
    }


def tool_chat(number, content=None, spell=json.dumps, b=0.3):
    """As OpenAI's API has it, unless told otherwise. The calls have unlike arguments."""
    arguments = {"a": number, "b": b} if number % 2 else {"sum": f"{number}+3"}
    question, answer = chat(number)["messages"]
    result = {"role": "tool", "content": str(number + 3)}
    return {"messages": [question, call(spell(arguments), content=content), result, answer], "tools": TOOLS}


def sharegpt(number):
    question, answer = (message["content"] for message in chat(number)["messages"])
    turns = [("system", "Be brief."), ("human", question), ("gpt", answer), ("human", "Sure?"), ("gpt", "Yes.")]
    return {"id": number, "conversations": [{"from": who, "value": text} for who, text in turns]}


def sharegpt_converted(number):
    return {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *chat(number)["messages"],
            user("Sure?"),
            assistant("Yes."),
        ]
    }


def alpaca(number):
    return {"instruction": "Add 3.", "input": str(number) if number % 3 else "", "output": f"It is {number + 3}."}


def alpaca_converted(number):
    return {"messages": [user(f"Add 3.\n\n{number}" if number % 3 else "Add 3."), assistant(f"It is {number + 3}.")]}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_chat_model(folder, template):
    """Each byte is a token, and so is each special word."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from mnlaunch.verify import tiny

    words = ["<pad>", "<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tiny.write_model(tiny.llama(vocab_size=len(words)), folder)
    (folder / "chat_template.jinja").unlink()
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(words[:3])
    special = {"pad_token": "<pad>", "eos_token": "<|end|>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    from trl import chat_template_utils

    smollm2 = getattr(chat_template_utils, "smollm2_chat_template", _LIKE_SMOLLM2)  # TRL 1.17 has no copy
    templates = {"marked": MARKED_TEMPLATE, "unmarked": TOOL_TEMPLATE, "smollm2": smollm2, "base": None}
    folder = tmp_path_factory.mktemp("chat-models")
    return {name: write_chat_model(folder / name, template) for name, template in templates.items()}


@pytest.fixture
def data_cache(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache/mnlaunch"


class Data:
    """Jobs on rows in a test's folder."""

    def __init__(self, folder, models):
        self.folder, self.models = folder, models

    def train(self, rows=None, model="marked", **train):
        source = {"dataset_name": write_rows(self.folder / "rows.jsonl", rows)} if rows is not None else {}
        return {"model_name_or_path": self.models.get(model, model), **source, **train}

    def job_file(self, rows=None, model="marked", **train):
        path = Path(self.folder, "job.yaml")
        path.write_text(yaml.safe_dump({"batch": {"global": 4}, "train": self.train(rows, model, **train)}))
        return str(path)

    def preview(self, rows=None, model="marked", **train):
        from mnlaunch.data.preview import preview
        from mnlaunch.job.load import job_from

        return preview(job_from({"train": self.train(rows, model, **train)}), 3)

    def trained(self, rows=None, model="marked", **train):
        """The trained text of the first, middle and last row, where nothing was found."""
        result = self.preview(rows, model, **train)
        assert not result.findings
        return [[span.text for span in row.spans if span.trained] for row in result.rows]

    def findings(self, rows=None, model="marked", **train):
        return {finding.code: finding for finding in self.preview(rows, model, **train).findings}


@pytest.fixture
def data(tmp_path, chat_models, data_cache):
    return Data(tmp_path, chat_models)


def load(path=None, evaluates=False, seed=0, **options):
    """What the released `load_splits` gives a script."""
    from types import SimpleNamespace

    from mnlaunch.data.splits import load_splits

    defaults = {"dataset_config": None, "dataset_train_split": "train", "dataset_test_split": "test"}
    data_args = SimpleNamespace(dataset_name=path and str(path), **defaults | {"dataset_streaming": False} | options)
    args = {"eval_strategy": "no", "eval_on_start": evaluates, "dataset_text_field": "text", "seed": seed}
    return load_splits(data_args, SimpleNamespace(**args, process_index=0))
