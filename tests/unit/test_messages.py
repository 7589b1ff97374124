"""Messages as data sets and clients write them, in megarl's one form."""

import json

import pytest

from megarl.renderers.messages import is_trained, normalised

ASK = {"role": "user", "content": "How far is it?"}
ROUTE = {"name": "route", "arguments": {"to": "Oslo"}}
CALL = {"type": "function", "function": ROUTE}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
SAYING = {"role": "assistant", "content": "Far."}


@pytest.mark.parametrize(
    ("role", "spellings"),
    [
        ("system", ["developer", "SYSTEM"]),
        ("user", ["human", "User", " Human"]),
        ("assistant", ["gpt", "model", "Assistant"]),
        ("tool", ["function", "tool_response", "ipython", "observation", "Tool-Result"]),
    ],
)
def test_roles(role, spellings):
    for spelling in spellings:
        forms = [{"role": spelling, "content": "a"}, {"from": spelling, "value": "a"}]
        assert normalised(forms) == [{"role": role, "content": "a"}] * 2


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "function_call": ROUTE},
        {"role": "assistant", "tool_calls": json.dumps([CALL])},
        {"role": "assistant", "tool_calls": [{"name": "route", "parameters": {"to": "Oslo"}}]},
        {"role": "assistant", "tool_calls": [{"name": "route", "args": '{"to": "Oslo"}'}]},
        {"role": "tool_call", "content": json.dumps(ROUTE)},
        {"role": "tool_call", "content": f"<tool_call>\n{json.dumps(ROUTE)}\n</tool_call>"},
        {"role": "function_call", "content": ROUTE},
        {"from": "function_call", "value": json.dumps([ROUTE])},
        {"type": "function_call", **ROUTE},
    ],
)
def test_forms_of_a_call(message):
    assert normalised([ASK, message]) == [ASK, CALLING] == normalised([ASK, CALLING])


def test_calls_in_messages_of_their_own_belong_to_the_turn_before():
    call = {"role": "tool_call", "content": json.dumps(ROUTE)}
    assert normalised([SAYING, call, call]) == [SAYING | {"tool_calls": [CALL, CALL]}]


@pytest.mark.parametrize("result", [{"km": 500}, [{"km": 500}], [1, 2], 0])
def test_a_result_that_is_a_value_becomes_json(result):
    (message,) = normalised([{"role": "tool", "content": result}])
    assert json.loads(message["content"]) == result


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": "Hm."},
        {"reasoning": "Hm.", "thinking": None},
        {"reasoning": "Hm.", "reasoning_content": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Far."}]},
    ],
)
def test_forms_of_reasoning(fields):
    assert normalised([SAYING | fields]) == [SAYING | {"reasoning_content": "Hm."}]


@pytest.mark.parametrize(
    ("flags", "weight"),
    [
        ({"loss": False}, 0),
        ({"loss_mask": 0}, 0),
        ({"train": "false"}, 0),
        ({"training": False, "weight": 1}, 0),
        ({"masked": True}, 0),
        ({"weight": "0"}, 0),
        ({"masked": False, "loss": True}, 1),
        ({"weight": 0.25}, 0.25),
        ({"loss_scale": 2, "weight": 0.25}, 0.5),
    ],
)
def test_loss_flags_become_one_weight(flags, weight):
    messages = normalised([ASK, SAYING | flags])
    assert messages == [ASK, SAYING | {"weight": weight}] == normalised(messages)
    assert is_trained(messages, 1) == (weight > 0)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"from": "person", "value": "a"}, "`from` must be one of human"),
        (SAYING | {"weight": -1}, "`weight` must be"),
        (SAYING | {"loss_mask": [0, 1]}, "`loss_mask` must be"),
        (SAYING | {"mask": True}, "`mask`"),
        (SAYING | {"thinking": "a", "reasoning": "b"}, "two different reasonings"),
        (SAYING | {"tool_calls": [{"name": "route", "with": {"to": "Oslo"}}]}, "'with'"),
        ({"role": "tool_call", "content": "route(to='Oslo')"}, "tool calls must be"),
    ],
)
def test_what_is_unclear_is_refused(message, problem):
    with pytest.raises(ValueError, match=problem):
        normalised([message])
