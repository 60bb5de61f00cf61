"""Which tokens of a conversation are trained, with templates that do not mark the assistant's turns."""

import random

import pytest
from tokenizers import processors
from transformers import AutoConfig, AutoTokenizer

from mnlaunch.data.model import Model
from mnlaunch.data.pairs import tokenizer_of
from mnlaunch.data.tokenizing import IGNORED
from tests.support.data import MARKED_TEMPLATE, TOOL_TEMPLATE, TOOLS, assistant, call, user

ASSISTANT = {"assistant_only_loss": True}
FIRST_RULES = {"dataset_rules": 1}
SYSTEM = {"role": "system", "content": "Be brief."}
TWO_TURNS = [SYSTEM, user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]


def template(turn, prompt="<|start|>assistant:", loop="m in messages"):
    return f"{{% for {loop} %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


TURN = "<|start|>{{ m.role }}:{{ m.content }}<|end|>"
PLAIN = template(TURN)
OTHER_TURNS = "m in messages if m.role != 'system'"
LAST_USER = "m.role == 'user' and loop.revindex <= 2"
MOVES_SYSTEM = template(
    TURN.replace(":", f":{{% if {LAST_USER} %}}{{{{ messages[0].content }}}}{{% endif %}}"),
    loop=OTHER_TURNS,
)
TEMPLATES = {
    "opens a thinking block": template(TURN, "<|start|>assistant:<think>"),
    "moves the system text": MOVES_SYSTEM,
    "appends the system text": template(
        TURN.replace("<|end|>", f"{{% if {LAST_USER} %}} {{{{ messages[0].content }}}}{{% endif %}}<|end|>"),
        loop=OTHER_TURNS,
    ),
    "counts the messages": "{{ messages | length }}" + PLAIN,
    "ends turns outside its marks": template(
        "<|start|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}<|end|>"
    ),
    "leaves the last turn open": template(TURN.replace("<|end|>", "{% if not loop.last %}<|end|>{% endif %}")),
}


@pytest.fixture
def tokenizing(chat_models):
    """Makes a row tokenizer for a template. `frame` is what the tokenizer puts around a text."""

    def make(source, frame=None, **options):
        tokenizer = AutoTokenizer.from_pretrained(chat_models["base"], bos_token="<|start|>")
        tokenizer.chat_template = source
        if frame:
            special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<|start|>", "<|end|>")]
            tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=special)
        return tokenizer_of(Model("m", AutoConfig.from_pretrained(chat_models["base"]), tokenizer), options)

    return make


def shown(tokenize, row):
    """The row's text, with its trained parts in brackets."""
    tokens = tokenize(row)
    assert [fault.what for fault in tokens.faults] == []
    decode = tokenize.model.tokenizer.decode
    pairs = zip(tokens.input_ids, tokens.labels, strict=True)
    words = [decode([token]) if label == IGNORED else f"⟦{decode([token])}⟧" for token, label in pairs]
    return "".join(words).replace("⟧⟦", "")


def trained(tokenize, row):
    return [part.partition("⟧")[0] for part in shown(tokenize, row).split("⟦")[1:]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_trained_with_its_end_and_nothing_else(tokenizing, name):
    assert trained(tokenizing(TEMPLATES[name], **ASSISTANT), {"messages": TWO_TURNS}) == ["A1<|end|>", "A2<|end|>"]


def test_a_completion_starts_at_its_first_answer_when_the_system_text_moves(tokenizing):
    text = shown(tokenizing(MOVES_SYSTEM), {"prompt": TWO_TURNS[:2], "completion": TWO_TURNS[2:]})
    assert text.startswith("<|start|>user:Q1<|end|><|start|>assistant:⟦A1")


def test_random_conversations_get_the_mask_of_the_marked_template(tokenizing):
    marked, unmarked = tokenizing(MARKED_TEMPLATE, **ASSISTANT), tokenizing(TOOL_TEMPLATE, **ASSISTANT)
    words = ["", " ", "\n", "a", "assistant", "<|end|>", "<think>", "</think>", "<b", "é", '"', "~^0.0^~", "/think"]
    chance = random.Random(0)

    def text():
        return "".join(chance.choices(words, k=chance.randrange(4)))

    for _ in range(150):
        messages = [user(text())]
        for _ in range(chance.randrange(1, 7)):
            result = {"role": "tool", "content": text()}
            messages += chance.choice([[user(text())], [assistant(text())], [call({"a": text()}), result]])
        row = {"messages": messages, "tools": TOOLS}
        assert unmarked(row).labels == marked(row).labels, messages


@pytest.mark.parametrize("source", [MARKED_TEMPLATE, TOOL_TEMPLATE], ids=["marked", "unmarked"])
def test_the_text_that_is_rendered_grows_linearly_with_the_turns(tokenizing, source, monkeypatch):
    def rendered_messages(turns):
        tokenize = tokenizing(source, **ASSISTANT)
        tokenizer = tokenize.model.tokenizer
        counts = []
        render = tokenizer.apply_chat_template

        def counting(messages, **options):
            counts.append(len(messages))
            return render(messages, **options)

        monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
        messages = []
        for number in range(turns):
            messages += [user(f"Q{number}"), call({"a": number}), {"role": "tool", "content": "R"}, assistant("A")]
        assert len(trained(tokenize, {"messages": messages})) == 2 * turns
        return sum(counts)

    assert rendered_messages(80) <= 4 * rendered_messages(20)


@pytest.mark.parametrize("source", [MARKED_TEMPLATE, TOOL_TEMPLATE], ids=["marked", "unmarked"])
def test_a_turn_of_weight_zero_is_masked(tokenizing, source):
    row = {"messages": [user("Q1") | {"weight": 0}, assistant("Bad") | {"weight": 0}, user("Q2"), assistant("A2")]}
    assert trained(tokenizing(source, **ASSISTANT), row) == ["A2<|end|>\n"]
    assert trained(tokenizing(source), row) == ["<|start|>user\nQ2<|end|>\n<|start|>assistant\nA2<|end|>\n"]
    as_before = tokenizing(source, **ASSISTANT, **FIRST_RULES)(row)
    unmarked_row = {"messages": [user("Q1"), assistant("Bad"), user("Q2"), assistant("A2")]}
    assert as_before.labels == tokenizing(source, **ASSISTANT)(unmarked_row).labels
    assert [fault.code for fault in as_before.faults] == ["data-weight-ignored"]


def test_a_pair_cannot_mask_a_part_of_an_answer(tokenizing):
    row = {"prompt": [user("Q")], "chosen": [assistant("A") | {"weight": 0}], "rejected": [assistant("B")]}
    assert [fault.code for fault in tokenizing(PLAIN, method="dpo")(row).faults] == ["data-invalid"]


@pytest.mark.parametrize("ids", [(None, None), ("call_first-one", "call_second-one")])
def test_call_ids_are_made_up_for_a_template_that_needs_them(tokenizing, ids):
    source = template(
        "{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}{{ c.id }}{{ c.function | tojson }}"
        "{% endfor %}<|end|>"
    )
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}} for _ in ids]
    results = [{"role": "tool", "content": "=first"}, {"role": "tool", "content": "=second"}]
    if ids[0]:  # these answer in the other order
        calls = [each | {"id": name} for each, name in zip(calls, ids, strict=True)]
        results = [each | {"tool_call_id": name} for each, name in zip(results, ids, strict=True)][::-1]
    messages = [user("Q"), {"role": "assistant", "tool_calls": calls}, *results, assistant("A")]
    text = shown(tokenizing(source), {"messages": messages})
    assert "call00000=first" in text
    assert "call00001=second" in text


def test_arguments_are_json_for_a_template_that_prints_them_as_they_are(tokenizing):
    source = template(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}<|end|>"
    )
    assert 'add{"a": true}' in shown(tokenizing(source), {"messages": [user("Q"), call({"a": True})]})


@pytest.mark.parametrize(
    ("source", "row", "piece", "severity"),
    [
        (PLAIN, {"messages": [user("Q"), assistant("A")], "tools": TOOLS}, "`tools`", "error"),
        (PLAIN, {"messages": [user("Q"), assistant("A") | {"thinking": "Hm"}]}, "reasoning", "error"),
        (PLAIN, {"messages": [user("Q"), assistant("A") | {"aside": "It flows past the town"}]}, "`aside`", "error"),
        (PLAIN, {"messages": [user("Q") | {"lang": "de-CH"}, assistant("A")]}, "`lang`", "info"),
        (
            PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
            {"messages": [user("Q"), assistant("<think>Hm</think>A")]},
            "reasoning",
            "error",
        ),
        (
            PLAIN.replace("m.content", "m.content.split('###')[0]"),
            {"messages": [user("Q ### and more"), assistant("A")]},
            "role user",
            "error",
        ),
    ],
    ids=lambda value: value if value in ("error", "info") else "",
)
def test_what_the_rendering_lacks_is_named(tokenizing, source, row, piece, severity):
    (fault,) = tokenizing(source)(row).faults
    assert (fault.code, fault.severity, piece in fault.what) == ("data-template-drops", severity, True)
    assert "error" not in [fault.severity for fault in tokenizing(source, **FIRST_RULES)(row).faults]


def test_quoting_and_an_empty_thinking_block_lose_nothing(tokenizing):
    source = PLAIN.replace("m.content", "m.content.split('</think>')[-1] | tojson")
    assert not tokenizing(source)({"messages": [user('Say\n"é"'), assistant("<think>\n</think>A")]}).faults


def test_a_result_that_would_be_printed_as_python_is_refused(tokenizing):
    row = {"messages": [user("Q"), {"role": "tool", "content": {"river": "Aare"}}, assistant("A")]}
    assert [fault.code for fault in tokenizing(PLAIN)(row).faults] == ["data-invalid"]


@pytest.mark.parametrize("frame", ["<|start|> $A", "<|start|> $A <|end|>"])
@pytest.mark.parametrize("text", ["A", "<|start|>A", "A<|end|>", "<|start|>A<|end|>\n"])
def test_text_has_one_start_and_one_end(tokenizing, frame, text):
    assert shown(tokenizing(PLAIN, frame), {"text": text}).replace("\n", "") == "⟦<|start|>A<|end|>⟧"


def test_the_first_rules_keep_the_second_start_and_end(tokenizing):
    text = shown(tokenizing(PLAIN, "<|start|> $A", **FIRST_RULES), {"text": "<|start|>A<|end|>\n"})
    assert text == "⟦<|start|><|start|>A<|end|>\n<|end|>⟧"


def test_padding_under_an_attention_mask_is_removed(tokenizing):
    row = {"input_ids": [0, 5, 6, 7, 0], "labels": [0, IGNORED, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}
    tokens = tokenizing(PLAIN)(row)
    assert (tokens.input_ids, tokens.labels) == ([5, 6, 7], [IGNORED, 6, 7])
    assert tokenizing(PLAIN, **FIRST_RULES)(row).input_ids == row["input_ids"]
    for mask in ([1, 1], [1, 1, 2, 2, 0]):
        assert [fault.code for fault in tokenizing(PLAIN)(row | {"attention_mask": mask}).faults] == ["data-invalid"]


@pytest.mark.parametrize("labels", [{}, {"labels": [5, 6, 7, 8]}])
@pytest.mark.parametrize("name", ["completion_mask", "loss_mask"])
def test_the_mask_of_a_tokenized_row_is_obeyed(tokenizing, name, labels):
    row = {"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1], **labels}
    assert tokenizing(PLAIN)(row).labels == [IGNORED, IGNORED, 7, 8]
    assert tokenizing(PLAIN, **FIRST_RULES)(row).labels == [5, 6, 7, 8]


def test_the_first_rules_ignore_a_weight_that_is_refused_today(tokenizing):
    row = {"messages": [user("Q"), assistant("A") | {"weight": 0.5}]}
    assert [fault.code for fault in tokenizing(PLAIN)(row).faults] == ["data-invalid"]
    assert shown(tokenizing(PLAIN, **FIRST_RULES), row) == "⟦<|start|>user:Q<|end|><|start|>assistant:A<|end|>⟧"


def test_a_masked_turn_takes_the_line_break_after_it_along(tokenizing):
    turn = (
        "<|start|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
        "{{ '' if loop.last else '\\n' }}{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    )
    row = {"messages": [user("Q1"), assistant("Bad") | {"weight": 0}, user("Q2"), assistant("A2")]}
    assert shown(tokenizing(template(turn), **ASSISTANT), row).partition("⟦")[2] == "A2<|end|>⟧"


def test_the_size_limit_holds_for_the_rendering(tokenizing):
    row = {"messages": [user("Q"), assistant("A")] * 30}
    [fault] = tokenizing(template(TURN + "{{ '-' * 100000 }}"))(row).faults
    assert "limit of 4 MiB" in fault.what


def test_an_answer_that_has_its_end_token_gets_no_second(tokenizing):
    row = {"question": "Q", "answer": "A<|end|>\n"}
    assert shown(tokenizing(PLAIN), row) == "<|start|>user:Q<|end|><|start|>assistant:⟦A<|end|>⟧"


def test_a_rendered_question_is_not_rendered_again(tokenizing):
    [fault] = tokenizing(PLAIN)({"prompt": "<|start|>user:Q<|end|><|start|>assistant:", "response": "A"}).faults
    assert "through the chat template already" in fault.what
