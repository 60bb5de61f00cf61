"""Rows of OpenAI's, ShareGPT's and Alpaca's forms become TRL's."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mnlaunch.data.accounting import account_for
from mnlaunch.data.cells import BadRow, parsed
from mnlaunch.data.formats import Standardizer, messages_of
from mnlaunch.data.messages import standard_messages
from tests.support import data
from tests.support.data import TOOLS, assistant, call, user

standard = Standardizer(pairs=False, text_field="text")

BARE_CALL = {"name": "add", "arguments": {"a": 1}}
RESULT = {"role": "tool", "content": "1"}
SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (data.sharegpt(1), data.sharegpt_converted(1)["messages"]),
        (data.alpaca(0), data.alpaca_converted(0)["messages"]),
        (data.alpaca(1), data.alpaca_converted(1)["messages"]),
        (
            {"Instruction": "Q", "Output": 7, "system": "S", "history": [["q", "a"]]},
            [SYSTEM, user("q"), assistant("a"), user("Q"), assistant("7")],
        ),
        ({"prompt": [user("Q")], "completion": "A"}, [user("Q"), assistant("A")]),
        ({"prompt": "Q", "messages": [user("Q"), assistant("A") | {"tool_calls": []}]}, [user("Q"), assistant("A")]),
        (
            {
                "Messages:": [
                    {"Role": " User", "content": "Q"},
                    {"role": "Assistant:", "content": "A"},
                    {"role": "Pilot", "content": ""},
                ]
            },
            [user("Q"), assistant("A"), {"role": "Pilot", "content": ""}],
        ),
        ({"messages": [call('{"a": 1}', content=None)]}, [call({"a": 1})]),
        (
            {"messages": [{"role": "assistant", "function_call": BARE_CALL}, {"role": "function", "content": 1}]},
            [call({"a": 1}), RESULT],
        ),
        (
            {
                "system": "S",
                "conversations": [
                    {"from": "function_call", "value": json.dumps(BARE_CALL)},
                    {"from": "observation", "value": "1"},
                ],
            },
            [SYSTEM, call({"a": 1}), RESULT],
        ),
    ],
)
def test_a_conversation_in_any_form(row, expected):
    form, read = standard(row)
    assert messages_of(form, read) == expected
    assert standard(read) == (form, read)


@pytest.mark.parametrize(
    "row",
    [
        data.chat(0) | {"tools": json.dumps(TOOLS)},
        data.chat(0) | {"functions": [TOOLS[0]["function"]]},
        data.chat(0) | {"tools": [{"functionDeclarations": [TOOLS[0]["function"]]}]},
        data.sharegpt(0) | {"tools": json.dumps([TOOLS[0]["function"]])},
    ],
)
def test_tools_in_any_form(row):
    assert standard(row)[1]["tools"] == TOOLS


def test_text_stays_text():
    rendered = data.alpaca(1) | {"text": "all of it"}
    assert standard(rendered) == ("text", rendered)
    assert Standardizer(pairs=False, text_field="output")(data.alpaca(1))[0] == "text"
    pair = {"prompt": "Write a chat as JSON.", "completion": json.dumps([user("Hi")])}
    assert standard(pair)[1] == pair
    route = {"text": json.dumps([{"from": "Bern", "to": "Graz"}])}
    assert standard(route)[1] == route
    with_system = {"system": "Be brief.", "prompt": "<system>Be brief.<user>Q<bot>", "completion": "A"}
    assert standard(with_system)[1] == with_system


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"instruction": "Q", "remark": "A"}, "no output"),
        ({"messages": [call('{"a": ')]}, "not valid JSON"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "name of a function"),
        (data.chat(0) | {"tools": "add"}, "must be a list"),
        ({"instruction": None, "input": "Q", "output": "A"}, "instruction is null"),
        ({"question": "Q", "answer": ["A", "B"]}, "must be text"),
        ({"input_ids": ["a"]}, "whole numbers"),
        ({"instruction": "Q", "instances": [{"output": "A"}, {"output": "B"}]}, "list of one input and output"),
    ],
)
def test_a_bad_row(row, said):
    with pytest.raises(BadRow, match=said):
        standard(row)


def parts(*texts, key="text"):
    return [{"type": "text", key: text} for text in texts]


EXCHANGE = [user("Q"), assistant("A")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"system": "S", "messages": EXCHANGE}, [SYSTEM, *EXCHANGE]),
        ({"system": parts("S"), "messages": [user(parts("Q")), assistant([{"text": "A"}])]}, [SYSTEM, *EXCHANGE]),
        ({"messages": [user(parts("Q", key="value")), assistant(parts("", "A", key="content"))]}, EXCHANGE),
        (EXCHANGE, EXCHANGE),
        ({"conversation": [{"human": "Q", "assistant": "A"}] * 2}, EXCHANGE * 2),
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, [SYSTEM, *EXCHANGE]),
        ({"dialog": [["Q", "A"]]}, EXCHANGE),
        ({"Question": "Q", "Answer": "A", "System Prompt": "S"}, [SYSTEM, *EXCHANGE]),
        ({"query": "Q", "response": "A", "history": []}, EXCHANGE),
        ({"prompt": "Q", "response": "A", "history": json.dumps(EXCHANGE)}, EXCHANGE * 2),
        ({"input": "Q", "output": "A"}, EXCHANGE),
        ({"request": "Q", "response": "A"}, EXCHANGE),
        ({"input_text": "Q", "output_text": "A"}, EXCHANGE),
        ({"Context": "Q", "Response": "A"}, EXCHANGE),
        ({"source": "Q", "target": "A"}, EXCHANGE),
        ({"instruction": "Q", "instances": [{"input": "C", "output": "A"}]}, [user("Q\n\nC"), assistant("A")]),
        (
            {
                "contents": [
                    {"role": "model", "parts": [{"functionCall": {"name": "add", "args": {"a": 1}}}]},
                    {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 1}}}]},
                ]
            },
            [call({"a": 1}, content=""), {"role": "tool", "content": '{"sum": 1}', "name": "add"}],
        ),
        (
            {
                "messages": [
                    assistant([{"toolUse": {"toolUseId": "7", "name": "add", "input": {"a": 1}}}]),
                    user([{"toolResult": {"toolUseId": "7", "content": [{"text": "1"}]}}]),
                ]
            },
            [
                assistant("") | {"tool_calls": [{"id": "7", "type": "function", "function": BARE_CALL}]},
                RESULT | {"tool_call_id": "7"},
            ],
        ),
        ({"instruction": "Q", "context": "C", "response": "A"}, [user("Q\n\nC"), assistant("A")]),
        ({"prompt": "Q", "completion": "A", "system": "S", "history": [["Q", "A"]]}, [SYSTEM, *EXCHANGE * 2]),
        (
            {
                "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
                "contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}],
            },
            [SYSTEM, *EXCHANGE],
        ),
        (
            {
                "messages": [
                    assistant(
                        [
                            {"type": "thinking", "thinking": "Hm"},
                            *parts("Wait."),
                            {"type": "tool_use", "id": "7", "name": "add", "input": {"a": 1}},
                        ]
                    ),
                    user([{"type": "tool_result", "tool_use_id": "7", "content": parts("1")}, *parts("Q")]),
                ]
            },
            [
                assistant("Wait.")
                | {"reasoning_content": "Hm", "tool_calls": [{"id": "7", "type": "function", "function": BARE_CALL}]},
                RESULT | {"tool_call_id": "7"},
                user("Q"),
            ],
        ),
        (
            {"messages": [assistant([{"type": "tool_call", "value": json.dumps(BARE_CALL)}])]},
            [call({"a": 1}, content="")],
        ),
    ],
)
def test_forms_beside_trls(row, expected):
    form, read = standard(row)
    assert messages_of(form, read) == expected
    assert standard(read) == (form, read)
    assert account_for(form, read, standard) == []


@pytest.mark.parametrize(
    ("mark", "is_masked"),
    [
        ({"weight": 0}, True),
        ({"loss": False}, True),
        ({"Train": "False"}, True),
        ({"loss_weight": 0.0}, True),
        ({"masked": True}, True),
        ({"label": False}, True),
        ({"content": [{"type": "text", "text": "A", "train": False}]}, True),
        ({"weight": 1}, False),
        ({"loss": None, "masked": False}, False),
    ],
)
def test_a_mark_becomes_weight_0(mark, is_masked):
    expected = assistant("A") | {"weight": 0} if is_masked else assistant("A")
    assert standard({"messages": [user("Q"), assistant("A") | mark]})[1]["messages"] == [user("Q"), expected]


@pytest.mark.parametrize(
    ("message", "said"),
    [
        (assistant("A") | {"weight": 0.5}, "either trained or masked"),
        (assistant("A") | {"weight": 1, "loss": False}, "both as trained and as masked"),
        (assistant("A") | {"train_detail": [{"begin_offset": 0}]}, "only whole turns"),
        (assistant([*parts("A"), {"type": "text", "text": "B", "weight": 0}]), "only some parts"),
        (assistant([{"type": "text", "body": "A"}]), "must have one text"),
        (assistant([{"type": "citation", "text": "A"}]), "type 'citation'"),
        (assistant(["A", "B"]), "list of parts"),
        (assistant("A") | {"do_train": False}, "may say that it is not to be trained"),
        (assistant([{"type": "text", "text": "A", "note": "The Aare runs through Bern."}]), "text under note"),
    ],
)
def test_a_message_that_would_be_misread(message, said):
    with pytest.raises(BadRow, match=said):
        account_for(*standard({"messages": [user("Q"), message]}), standard)


def test_a_stored_run_keeps_ignoring_what_it_ignored():
    stored = Standardizer.of({"dataset_rules": 1})
    for row in ({"system": "S", "messages": EXCHANGE}, {"instruction": "Q", "context": "C", "output": "A"}):
        form, read = stored(stored(row)[1])
        assert (messages_of(form, read), account_for(form, read, stored)) == (EXCHANGE, [])
    assert stored({"system": "S", "prompt": "Q", "completion": "A"})[1]["prompt"] == "Q"
    assert stored({"system": "S", "conversations": EXCHANGE})[1]["messages"] == [SYSTEM, *EXCHANGE]


TEXTS = st.sampled_from(["", "Q", "Which river?", "[", "The Aare."])
TURN = st.dictionaries(
    st.sampled_from(["role", "from", "content", "value", "human", "gpt", "weight", "tool_calls"]),
    TEXTS | st.sampled_from(["user", "gpt", "tool", 0, None, [], {}, parts("P"), BARE_CALL]),
    max_size=3,
)
CELLS = TEXTS | st.none() | st.integers() | TURN | st.lists(TURN | st.sampled_from([*EXCHANGE, SYSTEM]), max_size=3)
COLUMNS = ["prompt", "Prompt", "completion", "messages", "conversations", "text", "tools"]
COLUMNS += ["question", "answer", "input", "system", "history"]


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(COLUMNS), CELLS, max_size=4))
def test_any_row_is_refused_or_stays_as_it_was_made(row):
    try:
        form, read = standard(row)
        account_for(form, read, standard)
    except BadRow:
        return
    assert standard(read) == (form, read)


@given(st.lists(st.text(), min_size=1, max_size=3))
def test_a_cell_is_read_as_numpy_and_python_print_it(texts):
    nested = [{"role": text, "tags": np.array(texts, dtype=object), "n": -1.5e-9} for text in texts]
    expected = [row | {"tags": texts} for row in nested]
    assert parsed(str(np.array(nested))) == expected
    assert parsed(repr(expected)) == expected
    assert parsed(str(np.array([len(text) - 100 for text in texts]))) == [len(text) - 100 for text in texts]


def test_messages_that_numpy_has_shortened_are_no_text():
    with pytest.raises(BadRow, match="list of messages"):
        standard({"prompt": str(np.array([user("Q")] * 2000)), "completion": "A"})


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([["User", "Hi"], ["AI:", "Hello"]], [user("Hi"), assistant("Hello")]),
        ([["Bing", "A search engine"]], [user("Bing"), assistant("A search engine")]),
        ([{"instruction": "Translate", "input": "Oui", "output": "Yes"}], [user("Translate\n\nOui"), assistant("Yes")]),
    ],
)
def test_turns_as_pairs_keep_their_meaning(turns, expected):
    assert standard_messages(turns, "conversation") == expected


def test_arguments_beside_the_function_are_the_calls():
    call = {"type": "function", "function": {"name": "f"}, "arguments": {"city": "Bern"}}
    [message] = standard_messages([{"role": "assistant", "tool_calls": [call]}], "messages")
    assert message["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {"city": "Bern"}}}]
