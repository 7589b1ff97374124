"""No secret is stored or shown, and a stored config still runs or asks for what it lacks."""

import json
import re

import pytest

from megarl.cli import main
from megarl.config import (
    load_config,
    resolved_setting,
    scrubbed_settings,
    scrubbed_yaml,
    stored_settings,
    task_configs,
    to_yaml,
)
from megarl.config.loading import flatten, validated
from megarl.utils import secrets
from megarl.utils.errors import UserError

SECRET = "Zq81-vault77"
GRADER = "reward.function=grade.py:run"


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})
    monkeypatch.setenv("GRADER_VAR", SECRET)


def everything_stored(config):
    configs = [config, *task_configs(config).values()]
    return "".join(to_yaml(each) + json.dumps(stored_settings(each)) for each in configs)


def reloaded(config, tmp_path, *overrides):
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    return load_config(tmp_path / "config.yaml", overrides)


@pytest.mark.parametrize(
    "arguments",
    [
        ["reward.kwargs.anything=${oc.env:GRADER_VAR}"],
        ["reward.kwargs.anything=${oc.env:GRADER_VAR,fallback}"],
        ["reward.kwargs.headers={X-Own: 'Bearer ${oc.env:GRADER_VAR}', Accept: json}"],
        ["reward.kwargs.a=${oc.env:GRADER_VAR}", "reward.kwargs.b=x/${.a}"],
        ["reward.kwargs.a=${oc.env:GRADER_VAR}", "tasks.t.reward.kwargs=${reward.kwargs}"],
        ["tasks.t.rollout.mcp_servers=serve --token ${oc.env:GRADER_VAR} --port 8"],
        ["data.train_files=[a,'https://me:${oc.env:GRADER_VAR}@host/b']"],
        ["custom_reward_function.path=r.py", "reward.kwargs.k=${oc.decode:${oc.env:GRADER_VAR}}"],
    ],
)
def test_a_value_from_the_environment_is_stored_as_its_reference(arguments, tmp_path, monkeypatch):
    config = load_config(None, arguments)
    assert SECRET in str(config) and SECRET not in everything_stored(config)
    again = reloaded(config, tmp_path)
    assert again == config and to_yaml(again) == to_yaml(config)
    assert scrubbed_settings(stored_settings(config)) == stored_settings(config)
    monkeypatch.delenv("GRADER_VAR")
    with pytest.raises(UserError, match="the environment variable GRADER_VAR is not set"):
        reloaded(config, tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reward.kwargs.api_key", SECRET),
        ("reward.kwargs.openaiKey", SECRET),
        ("reward.kwargs.api_key_judge", SECRET),
        ("reward.kwargs.jwt", SECRET),
        ("reward.kwargs.notify", f"https://hooks.slack.com/services/T0/B0/{SECRET}"),
        ("reward.kwargs.judge.PASSWORD", SECRET),
        ("reward.kwargs.api_key", f"${{oc.env:UNSET_VAR,{SECRET}}}"),
        ("reward.kwargs.credentials", f"[me,{SECRET}]"),
        ("reward.kwargs.command", f"[grade,--api-key,{SECRET}]"),
        ("reward.kwargs.headers.Authorization", f"Bearer {SECRET}"),
        ("reward.kwargs.url", f"postgres://me:p@ss/{SECRET}@db:5432/x"),
        ("reward.kwargs.url", f"https://{SECRET}@host/repo.git"),
        ("reward.kwargs.url", f"https://host/v1?user=me&access_token={SECRET}&n=2"),
        ("rollout.engine_kwargs.hf_token", SECRET),
        ("tasks.t.reward.kwargs.token", SECRET),
        ("tasks.t.data.train_files", f"https://me:{SECRET}@host/rows.jsonl"),
        ("rollout.mcp_servers", f"serve --api-key {SECRET} --port 8"),
        ("rollout.mcp_servers", f"env SEARCH_API_KEY={SECRET} serve"),
        ("rollout.mcp_servers", f'serve --header "Authorization: Bearer {SECRET}"'),
        ("rollout.mcp_servers", f"""serve --config '{{"token": "{SECRET}"}}'"""),
        ("data.system_prompt", f"Fetch from ftp://me:{SECRET}@host"),
    ],
)
def test_a_written_secret_is_not_stored_and_is_asked_for_by_its_key(key, value, tmp_path):
    config = load_config(None, [f"{key}={value}"])
    assert SECRET not in everything_stored(config)
    assert SECRET not in secrets.hide_secrets(f"the server refused {config}")
    with pytest.raises(UserError, match=re.escape(f"{key} holds a secret")):
        reloaded(config, tmp_path)
    assert reloaded(config, tmp_path, f"{key}={value}") == config


@pytest.mark.parametrize(
    "argument",
    [
        "reward.kwargs.answer_key=reference_answer",
        "reward.kwargs.key=solution",
        "reward.kwargs.label_key=groundTruth",
        "reward.kwargs.api_key_env=OPENAI_API_KEY",
        "reward.kwargs.split_token=ANSWER",
        "reward.kwargs.max_tokens=512",
        "reward.kwargs.tokenizer=org/Model-7B",
        "reward.kwargs.use_auth=yes",
        "reward.kwargs.api_key=EMPTY",
        "reward.kwargs.function_signature=def f(x)",
        "reward.kwargs.url=http://host:8000/users/@me?limit=5",
        "data.chat_template_kwargs.eos_token=END",
        "model.overrides.pad_token_id=3",
        "data.answer_key=Answer_2024",
        "data.system_prompt=Guess the password: swordfish or --token abc",
        "data.train_files=hf://datasets/org/set@main/train.jsonl",
        "rollout.mcp_servers=serve --token-file /run/token --api-key $SEARCH_KEY",
    ],
)
def test_an_ordinary_value_is_stored_as_it_is(argument, tmp_path):
    config = load_config(None, [argument])
    assert stored_settings(config) == flatten(config)
    assert reloaded(config, tmp_path) == config


def test_a_secret_that_a_script_assigns_or_copies_is_hidden_too():
    config = load_config(None, [GRADER, "reward.kwargs.api_key=${oc.env:GRADER_VAR}"])
    config.reward.kwargs["copy"] = f"key {SECRET}"
    config.tasks["t"] = {"reward": {"kwargs": {"password": "hunter2"}}}
    stored = everything_stored(validated(config))
    assert SECRET not in stored and "hunter2" not in stored


def test_a_path_from_the_environment_resumes_and_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELS", "/first/models")
    monkeypatch.setenv("NUMBER", "4")
    keys = ["model.path=${oc.env:MODELS}/small", "model.lora.rank=${oc.env:NUMBER}"]
    config = load_config(None, [*keys, "trainer.output_dir=runs/${oc.env:NUMBER}"])
    settings = stored_settings(config)
    monkeypatch.setenv("MODELS", "/second/models")
    monkeypatch.delenv("NUMBER")
    assert resolved_setting(settings, "model.path") == "/second/models/small"
    assert resolved_setting(settings, "model.lora.rank") == 4
    again = reloaded(config, tmp_path)
    assert (again.model.path, again.trainer.output_dir) == ("/second/models/small", "runs/4")


@pytest.mark.parametrize(
    "arguments",
    [
        ["rollout.n=${oc.env:GRADER_VAR}"],
        ["reward.function=${oc.env:GRADER_VAR}"],
        [f"reward.kwargs.api_key=[{SECRET}"],
        [f"reward.kwargs={{api_key: {SECRET}"],
        [f"reward.kwargs.api_key:{SECRET}"],
        ["rollout.mcp_servers=serve", "--token", SECRET],
        [f"reward_model.sandbox_fusion.url=https://me:{SECRET}@host"],
        [f"rollout.agent=https://me:{SECRET}@host"],
    ],
)
def test_an_error_holds_no_secret(arguments):
    with pytest.raises(UserError) as refusal:
        load_config(None, arguments)
    assert SECRET not in str(refusal.value)


def test_a_broken_file_shows_no_line_of_itself(tmp_path):
    (tmp_path / "run.yaml").write_text(f"reward:\n  kwargs:\n    api_key: {SECRET}: x\n")
    with pytest.raises(UserError, match="line 3") as refusal:
        load_config(tmp_path / "run.yaml")
    assert SECRET not in str(refusal.value)


def test_the_config_command_prints_no_secret(capsys):
    keys = [GRADER, "reward.kwargs.a=${oc.env:GRADER_VAR}", "reward.kwargs.api_key=hunter2"]
    main._config(*main.make_parser().parse_known_args(["config", *keys]))
    printed = "".join(capsys.readouterr())
    assert "a: ${oc.env:GRADER_VAR}" in printed
    assert SECRET not in printed and "hunter2" not in printed


def test_what_an_earlier_release_stored_is_scrubbed_before_it_is_shown():
    text = (
        f"reward:\n  kwargs:\n    api_key: {SECRET}\n    weight: 0.5\n"
        f"rollout:\n  mcp_servers:\n  - serve --token other-{SECRET}\n  'n': 3\n"
    )
    shown = scrubbed_yaml(text)
    assert SECRET not in shown and "weight: 0.5" in shown and "serve --token" in shown
    assert SECRET not in scrubbed_yaml(text + "]")
    assert scrubbed_yaml("# mine\nactor: {lr: 1.0}\n") == "# mine\nactor: {lr: 1.0}\n"
    settings = scrubbed_settings({"reward.kwargs": {"api_key": SECRET}, "rollout.n": 3})
    assert settings == {"reward.kwargs": {"api_key": secrets.HIDDEN}, "rollout.n": 3}
