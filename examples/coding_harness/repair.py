"""Lets mini-swe-agent repair a small module, and prints the share of the row's checks that hold.

It runs in a virtual environment of its own: see docs/agent-programs.md. The model's commands, and
the checks, run only inside bubblewrap.
"""

import json
import os
import shlex
import signal
import sys
from typing import Any

# These are read on import.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or each episode downloads a price list
os.environ["MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT"] = "1"  # an episode's limit does not go away
os.environ["MSWEA_SILENT_STARTUP"] = "1"

import litellm
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.extra.bubblewrap import BubblewrapEnvironment
from minisweagent.models.litellm_textbased_model import LitellmTextbasedModel

# Unlike mini-swe-agent's own, these leave the sandbox no network and none of our variables. It sees
# the system's programs, and may write only to its own folder and its own /tmp.
CONFINEMENT = (
    "--unshare-all --cap-drop ALL --die-with-parent --new-session "
    "--clearenv --setenv PATH /usr/bin:/bin --setenv PYTHONDONTWRITEBYTECODE 1 "
    "--ro-bind /usr /usr --ro-bind /bin /bin --ro-bind /lib /lib --ro-bind-try /lib64 /lib64 "
    "--ro-bind-try /etc/alternatives /etc/alternatives --proc /proc --dev /dev --tmpfs /tmp"
)
LIMITS = "ulimit -v 2000000 -f 10000"  # KiB of memory for a process, and of one file
MOST_OUTPUT_BYTES = 100_000


class Sandbox(BubblewrapEnvironment):
    def execute(self, action: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        run = f"bash -c {shlex.quote(action['command'])} 2>&1 | head -c {MOST_OUTPUT_BYTES}"
        limited = f"{LIMITS}; set -o pipefail; {run}"
        return super().execute({"command": limited}, *arguments, **options)

    def python(self, code: str) -> str:
        """Run Python code, and return what it prints after a first line of ours."""
        result = self.execute({"command": f"echo output; python3 -c {shlex.quote(code)}"})
        return f"{result['output']}{result['exception_info']}".removeprefix("output\n").strip()


def repair(row: dict[str, Any], sandbox: Sandbox) -> dict[str, float]:
    (sandbox.working_dir / "module.py").write_text(row["code"])
    settings = get_config_from_spec("mini_textbased.yaml")
    # LiteLLM finds the policy in OPENAI_BASE_URL.
    model = LitellmTextbasedModel(
        **settings["model"], model_name="openai/policy", cost_tracking="ignore_errors"
    )
    agent = DefaultAgent(model, sandbox, **settings["agent"])
    try:
        agent.run(f"In module.py, {row['issue']}")
    except litellm.BadRequestError as error:  # the episode is out of turns or tokens
        print(error, file=sys.stderr)

    # The expected values stay out here, where the model's code cannot read them.
    checks = row["checks"].items()
    held = [sandbox.python(f"from module import *; print({call})") == want for call, want in checks]
    return {"score": sum(held) / len(held), "acc": all(held)}


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the folder is removed
    sandbox = Sandbox(wrapper_args=CONFINEMENT.split(), timeout=10)
    try:
        trial = sandbox.python("print('ready')")
        if trial != "ready":
            sys.exit(f"bubblewrap cannot run python3 here, so no command is run: {trial}")
        print(json.dumps(repair(json.load(sys.stdin), sandbox)))
    finally:
        sandbox.cleanup()
