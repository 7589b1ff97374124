"""The three protocols on the real endpoint, with their makers' clients and a scripted engine."""

import base64
import gc
import io
import json
import tracemalloc
import urllib.request

import anthropic
import openai
import pytest
from PIL import Image

from megarl.envs.agent import endpoint
from megarl.envs.agent.protocols.response_items import ResponseStore
from megarl.rollout.scores import own_words
from tests.support.agents import post
from tests.support.calling import CallingStage
from tests.support.clients import (
    PROTOCOLS,
    Chat,
    HungUp,
    Messages,
    ReferencedResponses,
    Responses,
    Said,
    StoredResponses,
)
from tests.support.rigged import CHATML, real_template, renderer_of
from tests.support.templates import Model

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 2}}\n</tool_call>'
THOUGHT = "<think>\nHm, ü.\n</think>\n\n"
END = "<|im_end|>"
NEXT = "<|im_start|>assistant\n"
SCHEMA = {"type": "object", "properties": {"größe": {"type": "integer"}}}
each_protocol = pytest.mark.parametrize("kind", PROTOCOLS)
both_ways = pytest.mark.parametrize("streams", [False, True])


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return renderer_of(tmp_path_factory.mktemp("tokenizer"), real_template("qwen2_5"))


@pytest.fixture
def stage(renderer):
    stage = CallingStage(renderer)
    yield stage
    stage.close()


def in_order(*turns):
    left = iter(turns)
    return lambda prompt: next(left)


def user(text):
    return f"\n<|im_start|>user\n{text}{END}\n{NEXT}"


def result(text):
    return user(f"<tool_response>\n{text}\n</tool_response>")


def joined(deltas, kind):
    return "".join(text for each, text in deltas if each == kind)


@both_ways
@pytest.mark.parametrize("kind", [*PROTOCOLS, StoredResponses, ReferencedResponses])
def test_a_reply_that_comes_back_continues_its_own_tokens(stage, kind, streams):
    first = f"{THOUGHT}Well, 😀.\n{CALL}\n{CALL}"
    stage.says = in_order(first, f"{THOUGHT}Four. ", "", "Cut off", "Aside.")
    said = []

    def agent(url):
        conversation = kind(url, ["f"], streams)
        said.append(conversation.say("Go."))
        if streams:
            assert joined(conversation.deltas, "reasoning") == "Hm, ü."
            assert joined(conversation.deltas, "text") == "Well, 😀."
        said.append(conversation.answer_calls("two"))
        fork = conversation.fork()
        said.append(conversation.say("Silence."))
        said.append(conversation.say("More.", max_tokens=3))
        fork.say("Or else.")

    main, fork = stage.run_agent(agent)
    prompt = stage.episode.sequences[0].prompt_length
    tokens = (prompt, len(first.encode()) + 1)
    assert said[0] == Said("Well, 😀.", "Hm, ü.", [("f", {"x": 2})] * 2, "tool_calls", tokens)
    assert [(each.text, each.finish) for each in said[1:]] == [
        ("Four. ", "stop"),
        ("", "stop"),
        ("Cut", "length"),
    ]
    results = result("two\n</tool_response>\n<tool_response>\ntwo")
    shared = f"{user('Go.')}⟦{first}{END}⟧{results}⟦{THOUGHT}Four. {END}⟧"
    assert main.endswith(f"{shared}{user('Silence.')}⟦{END}⟧{user('More.')}⟦Cut⟧")
    untrained = shared.replace("⟦", "").replace("⟧", "")
    assert fork.endswith(f"{untrained}{user('Or else.')}⟦Aside.{END}⟧")


def test_a_conversation_may_change_its_protocol(stage):
    stage.says = in_order(THOUGHT + CALL, "One.", "Two.")

    def agent(url):
        first = Chat(url, ["f"])
        first.say("Go.")
        (id,) = first.call_ids
        second = Messages(url, ["f"])
        second.call_ids = [id]
        use = {"type": "tool_use", "id": id, "name": "f", "input": {"x": 2.0}}
        second.items = [first.items[0], {"role": "assistant", "content": [use]}]
        second.answer_calls("two")
        third = Responses(url, ["f"])
        third.items = [
            first.items[0],
            {"role": "assistant", "content": THOUGHT},
            {"type": "function_call", "call_id": id, "name": "f", "arguments": '{"x":2}'},
            {"type": "function_call_output", "call_id": id, "output": "two"},
            {"role": "assistant", "content": "One."},
        ]
        third.say("And?")

    (text,) = stage.run_agent(agent)
    assert text.count("⟦") == 3 and f"⟦{THOUGHT}{CALL}{END}⟧" in text


@pytest.mark.parametrize("kind", [*PROTOCOLS, StoredResponses])
def test_replies_that_differ_only_in_their_reasoning_are_told_apart(stage, kind):
    stage.says = in_order("<think>a</think>Yes", "<think>b</think>Yes", "After a.")

    def agent(url):
        first = kind(url)
        first.say("Go.")
        kind(url).say("Go.")
        first.say("Why?")

    continued, other = stage.run_agent(agent)
    assert continued.endswith(f"⟦<think>a</think>Yes{END}⟧{user('Why?')}⟦After a.{END}⟧")
    assert other.endswith(f"⟦<think>b</think>Yes{END}⟧")


# Streams.


@each_protocol
def test_a_stream_arrives_before_its_turn_has_ended(stage, kind):
    stage.says = lambda prompt: "<think>Hm</think>One two <three>"
    stage.held_after = len("<think>Hm</think>One two <t")

    def agent(url):
        conversation = kind(url, ["f"], streams=True)

        def release():
            if joined(conversation.deltas, "text") == "One two":
                stage.goes_on.set()

        conversation.on_delta = release
        assert conversation.say("Go.").text == "One two <three>"

    stage.run_agent(agent)


@each_protocol
def test_a_client_that_hangs_up_has_the_tokens_trained_that_it_was_sent(stage, kind):
    stage.says = in_order("Enough. And more", "Fine.")
    stage.held_after = len("Enough.")

    def agent(url):
        conversation = kind(url, streams=True)

        def hang_up():
            if joined(conversation.deltas, "text") == "Enough.":
                raise HungUp

        conversation.on_delta = hang_up
        with pytest.raises(HungUp):
            conversation.say("Go.")
        conversation.items.append({"role": "assistant", "content": "Enough."})
        conversation.streams = False
        conversation.say("Next.")

    (text,) = stage.run_agent(agent)
    assert text.endswith(f"⟦Enough.⟧{END}{user('Next.')}⟦Fine.{END}⟧")
    assert stage.runner.counts["agent/undelivered_replies"] == 0 and not stage.decoding


def test_a_stream_keeps_its_tokens_when_a_second_call_shares_the_episodes(stage):
    stage.says = lambda prompt: "abcdefghijklmnopqrstuvwxyz"
    stage.held_after = 10
    said = []

    def agent(url):
        conversation = Chat(url, streams=True)

        def call_again():
            if joined(conversation.deltas, "text") == "abcdefghij":
                said.append(Chat(url).say("Two.").text)

        conversation.on_delta = call_again
        said.append(conversation.say("One.").text)

    texts = stage.run_agent(agent, max_response_length=20)
    assert said == ["abcde", "abcdefghijklmno"]
    assert {text.partition("⟦")[2] for text in texts} == {f"{each}⟧" for each in said}


@pytest.mark.parametrize(("streams", "deterministic"), [(False, False), (True, True)])
def test_the_engine_streams_only_what_is_read_live(stage, streams, deterministic):
    def agent(url):
        assert Chat(url, streams=streams).say("Go.").text == "ok"

    stage.run_agent(agent, deterministic=deterministic)
    assert [request.streams for request in stage.requests] == [False]


@pytest.mark.parametrize(
    ("route", "heartbeat"),
    [("chat/completions", ": waiting"), ("responses", ": waiting"), ("messages", "event: ping")],
)
def test_a_silent_stream_has_heartbeats(stage, monkeypatch, route, heartbeat):
    monkeypatch.setattr(endpoint, "HEARTBEAT_S", 0.01)
    stage.held_after = 0

    def agent(url):
        key = "input" if route == "responses" else "messages"
        body = json.dumps({key: [{"role": "user", "content": "Go."}], "stream": True})
        with urllib.request.urlopen(f"{url}/{route}", body.encode()) as stream:
            lines = []
            for line in stream:
                lines.append(line.decode().strip())
                if lines.count(heartbeat) == 2:
                    stage.goes_on.set()
        assert lines[0] != heartbeat

    stage.run_agent(agent)


@both_ways
def test_a_stop_sequence_is_named_and_not_shown(stage, streams):
    stage.says = lambda prompt: "One STOP"

    def agent(url):
        conversation = Messages(url, streams=streams)
        assert conversation.say("Go.", stop_sequences=["never", "STOP"]).text == "One "
        assert (conversation.reply.stop_reason, conversation.reply.stop_sequence) == (
            "stop_sequence",
            "STOP",
        )

    stage.run_agent(agent)


# What is said to the model, and begun for it.


@each_protocol
def test_an_output_schema_is_shown_once_in_a_tool_loop(stage, kind):
    stage.says = in_order(CALL, "{}", "{}", "Plain.")

    def agent(url):
        conversation = kind(url, ["f"])
        conversation.say("Go.", schema=SCHEMA)
        conversation.answer_calls("two", schema=SCHEMA)
        conversation.say("Again.", schema=SCHEMA)
        conversation.say("Now in words.")

    (text,) = stage.run_agent(agent)
    shown = [json.dumps(SCHEMA, ensure_ascii=False) in part for part in text.split("⟦")]
    assert shown == [True, False, True, False, False]
    assert stage.episode.opening == [{"role": "user", "content": "Go."}]


@both_ways
@each_protocol
def test_a_forced_call_is_begun_in_tokens_that_are_not_trained(stage, kind, streams):
    stage.says = in_order(CALL, CALL, "Done.")

    def agent(url):
        conversation = kind(url, ["f", "g"], streams)
        said = conversation.say("Go.", force="f")
        assert (said.text, said.calls) == ("", [("f", {"x": 2})])
        assert conversation.answer_calls("two", force=True).calls == [("f", {"x": 2})]
        conversation.answer_calls("four")

    (text,) = stage.run_agent(agent)
    named = '<tool_call>\n{"name": "f", "arguments": {⟦"x": 2}}\n</tool_call>'
    unnamed = '<tool_call>\n{"name": "⟦f", "arguments": {"x": 2}}\n</tool_call>'
    assert user("Go.\n\nCall the tool f now.") + named in text
    assert user("Call a tool now.") + unnamed in text
    assert text.endswith(f"{result('four')}⟦Done.{END}⟧")


@both_ways
def test_a_prefill_is_continued_and_not_trained(stage, streams):
    stage.says = in_order('{"a": 1}', "Fine.")

    def agent(url):
        conversation = Messages(url, streams=streams)
        conversation.items = [{"role": "user", "content": "Go."}]
        conversation.items.append({"role": "assistant", "content": '{"a"'})
        assert conversation.ask(stop_sequences=["a"]).text == ": 1}"
        conversation.say("Next.")

    (text,) = stage.run_agent(agent)
    assert text.endswith(f'{NEXT}{{"a"⟦: 1}}{END}⟧{user("Next.")}⟦Fine.{END}⟧')
    assert stage.episode.messages[0] == {"role": "assistant", "content": '{"a": 1}', "begun": 4}
    assert own_words(None, stage.episode, stage.renderer) == '{"a": 1}\n\nFine.'


@both_ways
def test_a_prefilled_think_tag_is_continued_as_text(stage, streams):
    stage.says = in_order("<think>So, two.</think>Two.", "Fine.")

    def agent(url):
        conversation = Messages(url, streams=streams)
        conversation.items = [{"role": "user", "content": "Go."}]
        conversation.items.append({"role": "assistant", "content": "<think>So,"})
        assert conversation.ask().text == " two.</think>Two."
        conversation.say("Next.")

    (text,) = stage.run_agent(agent)
    assert f"{NEXT}<think>So,⟦ two.</think>Two.{END}⟧" in text


@both_ways
def test_a_cut_reply_as_a_prefill_continues_its_own_tokens(stage, streams):
    turn = "<think>Hm, so.</think>One two three"
    stage.says = lambda prompt: turn

    def agent(url):
        conversation = Messages(url, streams=streams)
        assert conversation.say("Go.", max_tokens=len("<think>Hm,")).reasoning == "Hm,"
        said = conversation.ask(max_tokens=len(" so.</think>One "))
        assert (said.reasoning, said.text) == (" so.", "One ")
        conversation.items[1:] = [{"role": "assistant", "content": "One"}]
        assert conversation.ask().text == " two three"

    (text,) = stage.run_agent(agent)
    assert text.endswith(f"{user('Go.')}⟦{turn}{END}⟧")
    whole = {"role": "assistant", "content": "One two three", "reasoning_content": "Hm, so."}
    assert (stage.episode.messages, stage.episode.last_message) == ([], whole | {"begun": 0})


# Each protocol's own fields.


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_images_reach_the_model_from_messages_and_tool_results(stage, tmp_path):
    template = CHATML.replace(
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text | default('<|image_pad|>') }}{% endfor %}{% endif %}",
    )
    stage.renderer = Model(template, END).renderer(tmp_path)
    stage.says = lambda prompt: "Blue." if "Failed" in prompt else CALL

    def block(colour):
        source = {"type": "base64", "media_type": "image/png", "data": picture(colour)}
        return {"type": "image", "source": source}

    def part(colour):
        return {"type": "input_image", "image_url": f"data:image/png;base64,{picture(colour)}"}

    def agent(url):
        conversation = Messages(url, ["f"])
        conversation.say([block("red"), {"type": "text", "text": "See."}])
        (message,) = conversation.results([{"type": "text", "text": "Failed"}, block("blue")])
        message["content"][0]["is_error"] = True
        conversation.items.append(message)
        conversation.ask()
        conversation = StoredResponses(url, ["f"])
        conversation.say([part("red"), {"type": "input_text", "text": "See."}])
        conversation.answer_calls([{"type": "input_text", "text": "Error: Failed"}, part("blue")])

    first, second = stage.run_agent(agent)
    image = "<|image_pad|>" * 3
    assert first == second and f"{image}See." in first and f"Error: Failed{image}" in first
    images = [sequence.images for sequence in stage.episode.sequences]
    assert images[0] == images[1] and len({image.digest for image in images[0]}) == 2


def test_what_a_coding_harness_sends_anthropic(stage, capsys):
    cached = {"cache_control": {"type": "ephemeral"}}

    def system(number):
        header = f"x-anthropic-billing-header: cch={number};"
        return [
            {"type": "text", "text": text} | cached for text in (header, "Be kind.", "Be brief.")
        ]

    def agent(url):
        conversation = Messages(url.removesuffix("/v1"))
        api = conversation.client.beta.messages
        options = {"model": "any", "thinking": {"type": "enabled", "budget_tokens": 1024}}
        messages = [{"role": "user", "content": [{"type": "text", "text": "Go."} | cached]}]
        counted = api.count_tokens(messages=messages, system=system(0), **options)
        options |= {"max_tokens": 32000, "timeout": 60, "extra_body": {"temperature": 0}}
        first = api.create(messages=messages, system=system(1), **options)
        assert counted.input_tokens == first.usage.input_tokens
        messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "ok"}]
        api.create(messages=[*messages, messages[0]], system=system(2), **options)
        assert [model.id for model in conversation.client.models.list()] == ["policy"]

    (text,) = stage.run_agent(agent, max_turns=2)
    assert (
        text.startswith(f"<|im_start|>system\nBe kind.\n\nBe brief.{END}") and text.count("⟦") == 2
    )
    (note,) = capsys.readouterr().err.splitlines()
    names = (
        "messages.content.cache_control, system.cache_control, temperature, thinking, x-anthropic"
    )
    assert names in note


def test_every_field_without_an_effect_is_named_once(stage, capsys):
    part = {"type": "text", "text": "Go.", "cache_control": {"type": "ephemeral"}}

    def agent(url):
        for _ in range(2):
            conversation = Chat(url, ["f"])
            conversation.options["tools"][0]["function"]["strict"] = True
            conversation.items = [{"role": "user", "content": [part], "name": "Ann"}]
            conversation.ask(seed=0, user="me", logprobs=False, response_format={"type": "regex"})
            Responses(url).say("Go.", reasoning={"effort": "low"}, text={"verbosity": "low"})

    stage.run_agent(agent)
    notes = capsys.readouterr().err.splitlines()
    assert [note.partition("ignored: ")[2] for note in notes] == [
        "cache_control, messages.name, response_format, seed, tools.strict, user",
        "reasoning, text.verbosity",
    ]


def test_a_response_does_not_inherit_instructions_and_counts_its_input(stage):
    def agent(url):
        conversation = StoredResponses(url)
        count = conversation.client.responses.input_tokens.count
        counted = count(model="any", input="Go.", instructions="Be kind.").input_tokens
        assert conversation.say("Go.", instructions="Be kind.").tokens[0] == counted
        conversation.say("On.", instructions="Be kind.")
        conversation.say("Anew.", store=False)
        with pytest.raises(openai.BadRequestError, match="has stored no response"):
            conversation.say("Lost.")

    kind, plain = stage.run_agent(agent)
    assert kind.count("⟦") == 2 and kind.count("Be kind.") == 1
    assert "Be kind." not in plain and plain.endswith(f"{NEXT}ok{END}{user('Anew.')}⟦ok{END}⟧")


def test_stored_responses_hold_each_message_once():
    store = ResponseStore()
    messages = []
    tracemalloc.start()
    for number in range(50):
        messages = json.loads(json.dumps([*messages, {"content": f"{number:10000}"}]))
        store.add(str(number), messages, [])
    del messages
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 2 * 50 * 10000


HELLO = [{"role": "user", "content": "Hello."}]
REMOTE = "http://127.0.0.1/a.png"
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}


def with_block(block, role="user"):
    return {"messages": [*HELLO, {"role": role, "content": [block]}]}


REFUSED = [
    ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305"),
    ("messages", {"mcp_servers": [{"name": "files"}]}, "mcp_servers"),
    ("messages", {"tool_choice": {"type": "any"}}, "no tools"),
    ("messages", {"max_tokens": 0}, "max_tokens"),
    ("messages", with_block({"type": "server_tool_use"}), "server_tool_use"),
    ("messages", with_block({"type": "image", "source": {"type": "url", "url": REMOTE}}), REMOTE),
    ("messages", with_block({"type": "document", "source": {"type": "base64"}}), "document"),
    ("messages", with_block(USE), "tool_use block"),
    ("messages", with_block(USE, "assistant"), "tool_result"),
    ("messages", with_block({"type": "text", "text": "x" * 5000}), "prompt is too long"),
    ("messages", {"messages": [{"role": "assistant", "content": "So"}]}, "no messages"),
    ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
    ("responses", {"tool_choice": {"type": "file_search"}}, "file_search"),
    ("responses", {"tool_choice": {"type": "function", "name": "absent"}}, "absent"),
    ("responses", {"input": [{"type": "computer_call"}]}, "computer_call"),
    ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
    ("responses", {"input": [{"id": "msg_1"}]}, "msg_1"),
    ("responses", {"input": [3]}, "input.0"),
    ("responses", {"input": []}, "no messages"),
    ("responses", {"conversation": "conv_1"}, "conversation"),
    ("responses", {"background": True}, "background"),
    ("chat/completions", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom"),
    ("chat/completions", {"response_format": "json"}, "response_format"),
    ("chat/completions", {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g'"),
    ("embeddings", {}, "/v1/responses"),
]


def test_what_cannot_be_served_is_refused_by_name_in_the_protocols_shape(stage):
    def agent(url):
        for route, fields, named in REFUSED:
            key = "input" if route == "responses" else "messages"
            status, body = post(url, {key: HELLO} | fields, route)
            assert status in (400, 404) and named in body["error"]["message"], (fields, body)
            if route == "messages":
                anthropic.types.ErrorResponse.model_validate(body)
            else:
                openai.types.ErrorObject.model_validate(body["error"])
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            Messages(url.replace("/v1", "x/v1")).say("Go.")

    stage.run_agent(agent)
    assert stage.runner.counts["agent/refused_calls"] == len(REFUSED) and not stage.requests


@both_ways
@each_protocol
def test_a_limit_is_the_clients_own_error(stage, kind, streams):
    def agent(url):
        conversation = kind(url, streams=streams)
        conversation.say("Go.")
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="max_turns"):
            conversation.say("Again.")

    stage.run_agent(agent, max_turns=1)
