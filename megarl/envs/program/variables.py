"""Chooses an agent program's environment variables, so that its model calls reach the policy."""

import os
import re
import sys
from pathlib import Path

from megarl.utils.command import Command
from megarl.utils.secrets import is_secret
from megarl.workers.link import without_proxy

PLACEHOLDER_KEY = "megarl"  # clients want some key. The episode's secret is in its URL
# These are set even where the job has none, or a program would load the real ones from `.env`.
_REPLACED_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
# The makers' clients read the first of each. LiteLLM, LangChain and others prefer the rest.
_OPENAI_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
_ANTHROPIC_URLS = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL")

_API_KEY = re.compile(r"API_?KEYS?(_\d+)?$")
_MAYBE_KEY = re.compile(r"KEY|TOKEN|CREDENTIALS")
# Each of these would take a model call to some provider's account.
_OTHER_ROUTES = re.compile(
    r"\w+_API_BASE|AZURE_\w+|VERTEX\w+|CLAUDE_CODE_USE_\w+|AWS_(PROFILE|ACCESS_KEY_ID)"
    r"|(OPENAI|ANTHROPIC|OPENROUTER|LITELLM|LLM|GEMINI|GOOGLE|DEEPSEEK|GROQ|MISTRAL|TOGETHER|XAI)_"
    r"\w*(URL|ENDPOINT|HOST|PROXY|HEADERS|API_TYPE)"
)
# With these a program that uses torch would try to join the job.
_OF_TORCHRUN = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
)


def withheld(command: Command) -> list[str]:
    """Name the job's keys and providers' settings that the program does not get in any form."""
    replaced = {*_REPLACED_KEYS, *_OPENAI_URLS, *_ANTHROPIC_URLS, *command.variables}
    return sorted(name for name in os.environ if _could_bill(name) and name not in replaced)


def _could_bill(name: str) -> bool:
    upper = name.upper()  # pydantic's settings read any case
    is_key = _MAYBE_KEY.search(upper) and is_secret(upper, os.environ[name])
    return bool(is_key or _API_KEY.search(upper) or _OTHER_ROUTES.fullmatch(upper))


def inherited(command: Command) -> dict[str, str]:
    """Return what a located command's program gets of the job's variables, in every episode."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not (_could_bill(name) or _OF_TORCHRUN.fullmatch(name))
    }
    # vLLM preloads its own allocator and torch's OpenMP into whatever its process starts.
    preloaded = re.split(r"[:\s]", variables.pop("LD_PRELOAD", ""))
    users_own = [path for path in preloaded if path and not re.search(r"/(vllm|torch)[/.]", path)]
    if users_own:
        variables["LD_PRELOAD"] = ":".join(users_own)

    programs = Path(command.words[0]).parent
    is_in_venv = (programs.parent / "pyvenv.cfg").is_file()
    if is_in_venv and not programs.parent.samefile(sys.prefix):
        variables.pop("PYTHONPATH", None)
        variables.pop("PYTHONHOME", None)
        variables["VIRTUAL_ENV"] = str(programs.parent)
        variables["PATH"] = f"{programs}{os.pathsep}{variables.get('PATH', os.defpath)}"

    variables |= dict.fromkeys(_REPLACED_KEYS, PLACEHOLDER_KEY)
    variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or that SDK sends each episode to OpenAI
    return variables | without_proxy()


def of_episode(base_url: str) -> dict[str, str]:
    """Return the variables that name one episode's endpoint, given its URL with `/v1`."""
    anthropic_url = base_url.removesuffix("/v1")
    return dict.fromkeys(_OPENAI_URLS, base_url) | dict.fromkeys(_ANTHROPIC_URLS, anthropic_url)
