import json
import shlex
import sys

import psutil
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.config import RewardConfig, RolloutConfig
from megarl.envs import tools
from megarl.envs.calculator import calculator
from megarl.envs.registry import open_environment
from megarl.renderers.chat import Renderer
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.turns import TurnParser
from megarl.rewards.reward import open_reward
from megarl.utils.errors import UserError
from tests.support import user_code
from tests.support.rigged import text_spec

MINE = user_code.__file__
TOOLS = tools.load(["calculator", f"{MINE}:TOOLS"])
CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}<reply>{{ m.content | trim }}</reply>{% else %}{{ m.content }}"
    "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_schema_comes_from_the_signature_and_the_docstring():
    assert tools.schema(user_code.add)["function"] == {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "number", "default": 1},
            },
            "required": ["a"],
        },
    }
    assert tools.schema(user_code.shout)["function"]["parameters"]["properties"] == {"text": {}}


@pytest.mark.parametrize(
    ("turn", "replies", "errors"),
    [
        (
            f"So {tagged('add', a=2)} {tagged('shout', text='</tool_call>')}",
            ['{"sum": 3}', "</TOOL"],
            0,
        ),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', ['{"sum": 2}'], 0),
        (f"<think>{tagged('crash')}</think>{tagged('calculator', expression='6*7')}", ["42"], 0),
        (tagged("add", c=2), ["Error: TypeError: add() got an unexpected"], 1),
        (tagged("sub"), ["Error: there is no tool sub. There are: calculator, add"], 1),
        (tagged("add", a=2).removesuffix("</tool_call>"), ["Error: cannot read the call"], 1),
        ("<tool_call>[1]</tool_call><tool_call>{", ["Error: cannot read"] * 2, 2),
        ("<tool_call>" + "[" * 100_000, ["Error: cannot read"], 1),
        (tagged("calculator", expression="1/0"), ["Error: ZeroDivisionError"], 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_call_gets_a_message(text, turn, replies, errors):
    parser = TurnParser(text)
    calls = parser.parse([], turn, [tools.schema(calculator)]).calls
    messages, counted = tools.answer(TOOLS, calls, parser.example)
    assert counted == errors
    assert all(m["content"].startswith(start) for m, start in zip(messages, replies, strict=True))


def run_calls(environment, *calls):
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return environment.run_calls(listed, "").result()


def test_a_tool_that_crashes_becomes_a_message():
    environment = open_environment(RolloutConfig(tools=[f"{MINE}:TOOLS"]))
    crashed, after = (
        run_calls(environment, ("crash", {})),
        run_calls(environment, ("add", {"a": 1})),
    )
    environment.close()
    assert "exit code 3" in crashed.failure and crashed.messages[0]["content"].startswith("Error")
    assert after.messages[0]["content"] == '{"sum": 2}' and after.failure is None


MCP_SERVER = """
import os
from mcp import MCPError, types
from mcp.server import MCPServer

server = MCPServer("test")

@server.tool()
def halve(number: int) -> str:
    "Halves an even number."
    assert number % 2 == 0
    return f"{number // 2} from {os.getpid()}"

@server.tool()
def fetch(kind: str) -> types.CallToolResult:
    "Answers in one of MCP's other forms."
    if kind == "error":
        raise MCPError(-32000, "Connection closed by the archive")
    if kind == "death":
        os._exit(1)
    resource = types.TextResourceContents(uri="file:///a.txt", text="its text")
    parts = {
        "embedded": [types.EmbeddedResource(type="resource", resource=resource)],
        "link": [types.ResourceLink(type="resource_link", name="notes", uri="file:///b.txt")],
        "structured": [],
    }
    data = {"degrees": 21} if kind == "structured" else None
    return types.CallToolResult(content=parts[kind], structured_content=data)

server.run()
"""


def test_tools_from_an_mcp_server(tmp_path):
    (file := tmp_path / "my server.py").write_text(MCP_SERVER)
    command = shlex.join([sys.executable, str(file)])
    environment = open_environment(RolloutConfig(tools=["calculator"], mcp_servers=[command]))
    _, schema, *_ = environment.tool_schemas
    calls = (
        ("halve", {"number": 8}),
        ("halve", {"number": 7}),
        ("calculator", {"expression": "1+1"}),
    )
    reply = run_calls(environment, *calls)
    kinds = ("embedded", "link", "structured", "error")
    others = run_calls(environment, *(("fetch", {"kind": kind}) for kind in kinds))
    death = run_calls(environment, ("fetch", {"kind": "death"}))
    environment.close()
    *texts, refusal = (message["content"] for message in others.messages)
    assert texts == ["its text", "notes: file:///b.txt", '{"degrees": 21}']
    assert "Connection closed by the archive" in refusal and others.failure is None
    assert "exit code 1" in death.failure
    assert schema["function"]["description"] == "Halves an even number."
    assert schema["function"]["parameters"]["properties"]["number"]["type"] == "integer"
    half, error, two = (message["content"] for message in reply.messages)
    assert half.startswith("4 from") and error.startswith("Error") and two == "2"
    assert reply.errors == 1 and not psutil.pid_exists(int(half.split()[-1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [f"{MINE}:os"]}, "is no function or list of functions"),
        ({"environment": f"{MINE}:Path"}, "needs a method reset"),
        ({"agent": f"{MINE}:crash"}, r"must be a function agent\(row, base_url\)"),
        ({"environment": f"{MINE}:add"}, "must take the keywords messages, extra_info"),
    ],
)
def test_code_that_cannot_be_called_is_refused_at_once(settings, message):
    with pytest.raises(UserError, match=message):
        open_environment(RolloutConfig(**settings)).check()


def test_a_language_model_is_no_reward_model(model_folder):
    with pytest.raises(UserError, match=r"is no classifier: it lacks score\.weight"):
        open_reward(RewardConfig(model=str(model_folder("llama")))).check()


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        (" (3 + 4.5) * 2", "15"),
        ("-2^10 // 3 % 5", "3"),
        ("0.1 + 0.2", "0.3"),
        ("10**20", "1" + "0" * 20),
    ],
)
def test_the_calculator(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os')",
        "(1).real",
        "'a' * 3",
        "9**9**9",
        "1e999",
        "(-1)**0.5",
        "True",
        "1+" * 999,
    ],
    ids=lambda expression: expression[:20],
)
def test_the_calculator_refuses(expression):
    with pytest.raises(ValueError, match=r"allowed|too large|longer than"):
        calculator(expression)


def chat_text(folder, template=CHAT):
    """A byte-level tokenizer with special tokens, and others that are merely added, as Qwen's."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({t: i for i, t in enumerate([*alphabet, "ab"])}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens(["<reply>", "</reply>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|end|>",
        extra_special_tokens=["<|start|>"],
        chat_template=template,
    ).save_pretrained(folder)
    return Renderer(text_spec(folder, 300))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return chat_text(tmp_path_factory.mktemp("chat"))


def test_an_observation_continues_the_chat_templates_own_tokens(text):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Lo"}]
    reply = [{"role": "tool", "content": " ab é "}, {"role": "user", "content": "Go on"}]
    so_far = text.encode([text.render(history[:1]) + "Lo<|end|>"])[0]
    whole = text.encode([text.render(history + reply)])[0]
    assert so_far + ObservationEncoder(text).observation(reply, so_far[-1]) == whole


@given(st.lists(st.sampled_from(["<|end|>", "<|start|>", "</reply>", "<|", "end|>", "y", "é"])))
def test_no_text_forges_a_turn(text, parts):
    content = "".join(parts)
    tokens = ObservationEncoder(text).observation(
        [{"role": "tool", "content": content}], text.stop_ids[0]
    )
    added = [text.decode([token], False) for token in tokens if token > 256]
    assert added == ["<|start|>", "<reply>", "</reply>", "<|end|>", "<|start|>"]
    assert f"<reply>{content}</reply>" in text.decode(tokens, False)


@pytest.mark.parametrize("knows_tools", [True, False])
def test_the_model_is_shown_its_tools(tmp_path, knows_tools):
    text = chat_text(tmp_path, "{{ tools | tojson }}" * knows_tools + CHAT)
    text.tools = [tools.schema(calculator)]
    shown = text.render(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "?"}]
    )
    assert shown.count("Evaluates an arithmetic expression.") == shown.count("Be brief.") == 1
    assert ("<tool_call>" in shown) != knows_tools and shown.count("<|start|>system") == 1
