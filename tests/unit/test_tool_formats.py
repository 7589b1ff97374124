"""Tool calls under their makers' own chat templates."""

import json

import pytest

from megarl.envs import tools
from megarl.renderers.messages import answering
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.turns import TurnParser
from megarl.utils.errors import UserError
from tests.support.rigged import CHATML, real_template, renderer_of
from tests.support.templates import Model, published_models

ARGUMENTS = {"code": "007", "times": 2}  # XML's formats tell the two apart by the schema alone
HERMES = f"<tool_call>\n{json.dumps({'name': 'repeat', 'arguments': ARGUMENTS})}\n</tool_call>"
XML = (
    "<tool_call>\n<function=repeat>\n<parameter=code>\n007\n</parameter>\n"
    "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>"
)
LLAMA = json.dumps({"name": "repeat", "parameters": ARGUMENTS})
LISTED = json.dumps([{"name": "repeat", "arguments": ARGUMENTS, "id": "abcDEF123"}])
GLM = (
    "\n<think></think>\n<tool_call>repeat\n<arg_key>code</arg_key>\n<arg_value>007</arg_value>\n"
    "<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
)
HARMONY = f" to=functions.repeat<|channel|>commentary json<|message|>{json.dumps(ARGUMENTS)}"
# The template, its format, the end of a turn, and a call as the model writes it.
FORMATS = [
    ("qwen2_5", "hermes", "<|im_end|>", HERMES),
    ("qwen3_coder", "qwen3_xml", "<|im_end|>", XML),
    ("qwen3_5_think", "qwen3_xml", "<|im_end|>", f"Hm.\n</think>\n\n{XML}"),
    ("llama3_1", "llama3_json", "<|eot_id|>", LLAMA),
    ("mistral_v3", "mistral", "</s>", f"[TOOL_CALLS]{LISTED}"),
    ("mistral_medium_3_5", "mistral", "</s>", f"[TOOL_CALLS]repeat[ARGS]{json.dumps(ARGUMENTS)}"),
    ("glm4moe", "glm45", "<|observation|>", GLM),
    ("gptoss", "openai", "<|call|>", HARMONY),
    (
        "olmo3_instruct",
        "olmo3",
        "<|im_end|>",
        '<function_calls>repeat(code="007", times=2)</function_calls>',
    ),
]
ASK = [{"role": "user", "content": "Say it twice."}]


def repeat(code: str, times: int) -> str:
    """Repeats a code.

    Args:
        code: Any text.
        times: How often.
    """
    return code * times


SCHEMAS = [tools.schema(repeat)]


@pytest.mark.parametrize(("name", "expected", "end", "text"), FORMATS, ids=[f[0] for f in FORMATS])
def test_a_call_runs_and_its_reply_is_rendered_as_the_template_would(
    tmp_path, name, expected, end, text
):
    renderer = renderer_of(tmp_path, real_template(name), end)
    parser, prompt = TurnParser(renderer), renderer.prompt(ASK, SCHEMAS)
    context, sampled = renderer.encode([prompt, text + end])
    turn = parser.parse(context, parser.text(sampled), SCHEMAS)
    assert parser.format == expected and turn.content == ""
    replies, errors = tools.answer({"repeat": repeat}, turn.calls, parser.example)
    assert (replies[0]["content"], errors) == ("007007", 0)

    replies = answering(turn.calls, replies)
    observation = ObservationEncoder(renderer).observation(
        replies, sampled[-1], turn.calls, SCHEMAS
    )
    whole = renderer.tokenizer.apply_chat_template(
        [*ASK, turn.message, *replies], SCHEMAS, add_generation_prompt=True, return_dict=False
    )
    assert renderer.decode(context + sampled + observation, False) == renderer.decode(whole, False)
    assert context + sampled + observation == whole


@pytest.mark.parametrize(
    ("name", "end", "text", "calls"),
    [
        ("llama3_1", "<|eot_id|>", f"<|python_tag|>{LLAMA}", [ARGUMENTS]),
        ("llama3_1", "<|eot_id|>", '{"name": "repeat", "param', [None]),
        ("llama3_1", "<|eot_id|>", "It is {twice}.", []),
        ("mistral_v3", "</s>", f"[TOOL_CALLS]{LISTED[:-1]}, {LISTED[1:]}", [ARGUMENTS] * 2),
        ("qwen3_5_think", "<|im_end|>", f"Still thinking: {XML}", []),
    ],
)
def test_other_turns(tmp_path, name, end, text, calls):
    renderer = renderer_of(tmp_path, real_template(name), end)
    (context,) = renderer.encode([renderer.prompt(ASK, SCHEMAS)])
    found = TurnParser(renderer).parse(context, text, SCHEMAS).calls
    assert [call["function"]["arguments"] for call in found] == calls


def test_llamas_other_end_of_turn_is_not_followed_by_a_second(tmp_path):
    renderer = renderer_of(tmp_path, real_template("llama3_1"), "<|eom_id|>")
    tokens = ObservationEncoder(renderer).observation(ASK, renderer.added["<|eom_id|>"])
    assert tokens[0] == renderer.added["<|start_header_id|>"]


def test_a_format_that_cannot_be_told_is_an_error(tmp_path):
    renderer = renderer_of(tmp_path, "{{ tools | tojson }} Call them by shouting." + CHATML)
    with pytest.raises(UserError, match=r"cannot be told.*rollout\.tool_format"):
        _ = TurnParser(renderer).format
    assert TurnParser(renderer, "llama3_json").parse([], LLAMA, SCHEMAS).calls
    with pytest.raises(UserError, match=r"must be one of .*mistral.*not 'mistrel'"):
        _ = TurnParser(renderer, "mistrel").format


def test_gpt_oss_stops_at_a_call_although_its_first_generation_config_does_not(tmp_path):
    renderer = Model(real_template("gptoss"), "<|return|>", ends=["<|endoftext|>"]).renderer(
        tmp_path
    )
    assert renderer.added["<|call|>"] in renderer.stop_ids
    assert renderer.added["<|end|>"] not in renderer.stop_ids
    assert TurnParser(renderer).format == "openai"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Model(real_template("deepseekv3")), "deepseek_v3"),
        (published_models().get("DeepSeek-V3.1"), "deepseek_v31"),
    ],
)
def test_deepseek_is_asked_for_calls_in_its_own_format(tmp_path, model, expected):
    if model is None:
        pytest.skip("needs the published template")
    renderer = model.renderer(tmp_path)
    parser = TurnParser(renderer)
    prompt = renderer.prompt(ASK, SCHEMAS)
    assert parser.format == expected and "Repeats a code." in prompt and "<tool_call>" not in prompt
    # A model that follows the prompt's example is understood.
    example = prompt.partition("To call one:\n")[2].partition("<\uff5cUser")[0]
    text = example.replace("NAME", "repeat").replace('{"KEY": "VALUE"}', json.dumps(ARGUMENTS))
    turn = parser.parse([], text, SCHEMAS)
    replies, _ = tools.answer({"repeat": repeat}, turn.calls, parser.example)
    tokens = ObservationEncoder(renderer).observation(replies, renderer.stop_ids[-1], turn.calls)
    assert "output▁begin\uff5c>007007<" in renderer.decode(tokens, False)
