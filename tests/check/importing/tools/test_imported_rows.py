"""An imported job trains the text that the old tool trained. The expected texts follow those tools' source."""

from pathlib import Path

import pytest

from mnlaunch.data.preview import preview
from mnlaunch.findings import Failure
from tests.support.data import load, write_rows
from tests.support.imports import imported, write_axolotl, write_llama_factory

pytestmark = pytest.mark.slow

ALPACA = [{"instruction": "Add {3}.", "input": "4", "output": "7", "notes": "These words are no part of the row."}]
TURNS = [("customer", "Hi"), ("clerk", "Hello"), ("customer", "Bye"), ("clerk", "So long")]
TALK = [{"talk": [{"who": who, "said": text} for who, text in TURNS]}]


def first_row(file):
    """The first row as text, with what is trained in brackets."""
    result = preview(imported(file).job, 1)
    assert [finding for finding in result.findings if finding.severity == "error"] == []
    row = result.rows[0]
    spans = [*row.spans, *(row.rejected or [])]
    return "".join(f"[{span.text}]" if span.trained else span.text for span in spans)


@pytest.fixture
def axolotl(data):
    def rendered(rows, dataset, **keys):
        write_rows(Path("rows.jsonl"), rows)
        datasets = [{"path": "rows.jsonl", **dataset}]
        return first_row(write_axolotl(base_model=data.models["marked"], datasets=datasets, **keys))

    return rendered


@pytest.fixture
def llama_factory(data):
    def rendered(rows, description, **keys):
        write_rows(Path("data/rows.jsonl"), rows)
        info = {"rows": {"file_name": "rows.jsonl", **description}}
        return first_row(write_llama_factory(info, model_name_or_path=data.models["marked"], **keys))

    return rendered


def test_alpacas_prompt_does_not_go_through_the_chat_template(axolotl):
    text = axolotl(ALPACA, {"type": "alpaca"})
    assert text.startswith("Below is an instruction that describes a task, paired with an input")
    assert text.endswith("request.\n\n### Instruction:\nAdd {3}.\n\n### Input:\n4\n\n### Response:\n[7<|end|>]")
    text = axolotl([{"instruction": "Go.", "output": "7"}], {"type": "alpaca"}, train_on_inputs=True)
    assert text.startswith("B[elow is an instruction that describes a task. Write")  # nothing predicts the first
    assert text.endswith("### Instruction:\nGo.\n\n### Response:\n7<|end|>]")


def test_a_prompt_of_ones_own(axolotl):
    own = {"system_prompt": "Be {brief}. ", "field_instruction": "q", "field_output": "a"}
    own |= {"format": "<{instruction}|{input}>", "no_input_format": "<{instruction}>"}
    assert axolotl([{"q": "Why?", "a": "So."}], {"type": own}) == "Be {brief}. <Why?>[So.<|end|>]"
    row = {"q": "Why?", "a": "So.", "input": "x", "system": "S"}
    assert axolotl([row], {"type": own}) == "S<Why?|x>[So.<|end|>]"


def test_conversations_with_other_keys_and_roles(axolotl):
    dataset = {
        "type": "chat_template",
        "field_messages": "talk",
        "roles": {"user": ["customer"], "assistant": ["clerk"]},
    }
    dataset["message_property_mappings"] = {"role": "who", "content": "said"}
    assert axolotl(TALK, dataset, chat_template="chatml") == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[Hello<|im_end|>]\n"
        "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n[So long<|im_end|>]\n"
    )


def test_axolotls_pairs(axolotl):
    pair = {"question": "Why?", "chosen": "So.", "rejected": "No."}
    prompt = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    text = axolotl([pair], {"type": "chatml.intel"}, rl="dpo")
    assert text == f"{prompt}[So.<|im_end|><|end|>]{prompt}[No.<|im_end|><|end|>]"

    row = {"talk": [{"role": "user", "content": "Why?"}], "good": {"role": "assistant", "content": "So."}, "bad": "No."}
    dataset = {
        "type": "chat_template.default",
        "field_messages": "talk",
        "field_chosen": "good",
        "field_rejected": "bad",
    }
    prompt = "<|start|>user\nWhy?<|end|>\n<|start|>assistant\n"
    assert axolotl([row], dataset, rl="dpo") == f"{prompt}[So.<|end|>\n]{prompt}[No.<|end|>\n]"


def test_llama_factory_joins_with_one_line_break_and_trains_the_history(llama_factory):
    assert llama_factory(ALPACA, {}, template="default") == "Human: Add {3}.\n4<|end|>\nAssistant:[7<|end|>]\n"
    rows = [{"q": "Bye", "a": "So long", "past": [["Hi", "Hello"]], "input": "Unread, as `columns` lacks it."}]
    description = {"columns": {"prompt": "q", "response": "a", "history": "past"}}
    text = "Human: Hi<|end|>\nAssistant:[Hello<|end|>]\nHuman: Bye<|end|>\nAssistant:[So long<|end|>]\n"
    assert llama_factory(rows, description, template="default") == text
    masked = text.replace("[Hello<|end|>]", "Hello<|end|>")
    assert llama_factory(rows, description, template="default", mask_history=True) == masked


def test_sharegpt_with_other_tags_and_a_default_system_message(llama_factory):
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "customer", "assistant_tag": "clerk"}
    description = {"formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags}
    turns = "USER: Hi ASSISTANT:[Hello<|end|>]USER: Bye ASSISTANT:[So long<|end|>]"
    assert llama_factory(TALK, description, template="vicuna").endswith(f"the user's questions.{turns}")
    keys = {"template": "vicuna", "default_system": "Be kind to all who come here."}
    assert llama_factory(TALK, description, **keys) == f"Be kind to all who come here.{turns}"
    with_system = [{"talk": [{"who": "system", "said": "Own."}, *TALK[0]["talk"]]}]
    assert llama_factory(with_system, description, **keys) == f"Own.{turns}"


def test_evaluation_sets_and_row_limits(data):
    for name in ("a", "b", "c"):
        write_rows(Path(f"data/{name}.jsonl"), [{"body": f"{name}{number}"} for number in range(3)])
    info = {name: {"file_name": f"{name}.jsonl", "columns": {"prompt": "body"}} for name in "abc"}
    job = imported(write_llama_factory(info, stage="pt", dataset="a, b", eval_dataset="c", max_samples=2)).job
    splits = load(evaluates=True, datasets=job.train["datasets"])
    assert [[row["text"] for row in rows] for rows in splits] == [["a0", "a1", "b0", "b1"], ["c0", "c1"]]


def test_a_format_that_names_no_column_is_an_error(data):
    write_rows(Path("rows.jsonl"), ALPACA)
    with pytest.raises(Failure, match="it has no question, which `format` names"):
        load(datasets=[{"path": "rows.jsonl", "format": {"text": ["{input} {x}", "{question}"]}}])
