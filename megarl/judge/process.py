"""A replica's leader starts a judge's process, lets it sleep, and notices when it has died."""

import concurrent.futures
import contextlib
import http.client
import json
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from megarl.judge.arguments import control_tokens
from megarl.judge.model import JudgeModel
from megarl.utils.errors import UserError
from megarl.utils.secrets import remember_secret

_SERVER = "megarl.judge.server"
_ENDING_S = 15
_ERROR_LINE = re.compile(r"\b[\w.]*(?:Error|Exception): .{1,500}")
_ERRORS_SHOWN = 3


class Judge:
    """A judge is a chat model that vLLM serves in processes of its own, for one replica's rewards.

    No process runs until `start`. They end with `close`, or with the rank, however that ends.

    Args:
        timeout_s: how long it may take to start, to fall asleep or to wake.

    Attributes:
        url: its OpenAI-compatible base URL, which holds a secret.
        log: the file for what vLLM prints. Without one, a temporary file is kept if it fails.
    """

    def __init__(self, model: JudgeModel, timeout_s: float) -> None:
        self.model = model
        self.url = ""
        self.log: Path | None = None
        self.is_awake = False
        self._timeout_s = timeout_s
        self._control_tokens = control_tokens(model)
        self._keeper: subprocess.Popen[bytes] | None = None
        self._removes_log = False
        self._held: list[Callable[[], Future[Any]]] = []
        self._calls: set[Future[Any]] = set()

    @property
    def is_started(self) -> bool:
        return self._keeper is not None

    def start(self, arguments: dict[str, Any], environment: dict[str, str]) -> None:
        """Start the server, and return when it has answered a first message.

        Args:
            arguments: fields of `vllm.AsyncEngineArgs`.
            environment: all its environment variables.
        """
        secret = secrets.token_urlsafe(24)
        remember_secret(secret)  # a client's errors quote the URL
        self._folder = tempfile.mkdtemp(prefix="megarl-judge-")  # which no other user can enter
        self._launch(environment)
        settings = {
            "architecture": self.model.architecture,
            "arguments": arguments,
            "secret": secret,
            "control_tokens": self._control_tokens,
            "folder": self._folder,
        }
        port, pid = self._ask(settings, "start")
        self._server = psutil.Process(pid)
        self.url = f"http://127.0.0.1:{port}/{secret}/v1"
        self.chat("Hello.", max_tokens=2)  # proves its template, and compiles its kernels
        self._open()

    def chat(self, text: str, **settings: Any) -> Any:
        """Send the judge one message, and return the JSON of its chat completion."""
        body = json.dumps({"messages": [{"role": "user", "content": text}], **settings})
        url = urlsplit(f"{self.url}/chat/completions")
        client = http.client.HTTPConnection(url.netloc, timeout=self._timeout_s)  # with no proxy
        try:
            client.request("POST", url.path, body, {"Content-Type": "application/json"})
            reply = client.getresponse()
            answer = reply.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise self._error(f"does not answer ({error})") from None
        finally:
            client.close()
        if reply.status != http.client.OK:
            raise self._error(f"refuses a plain message ({answer:.500})")
        return json.loads(answer)

    def when_awake(self, call: Callable[[], Future[Any]]) -> None:
        """Make a call of a reward now, or when the judge wakes, so that its time starts only then.

        Args:
            call: starts the reward, and returns the future of its result.
        """
        assert self.is_started, "engines.start_engine starts the judges"
        if not self.is_awake:
            self._held.append(call)
            return
        future = call()
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)

    def sleep(self) -> None:
        """Wait for the calls of rewards that have begun, and then free the judge's GPU memory."""
        if self.is_awake:
            self.is_awake = False
            concurrent.futures.wait(self._calls.copy())
            self._ask("sleep", "fall asleep")

    def wake(self) -> None:
        """Take back the GPU memory, and make the calls of rewards that have waited for it."""
        if self.is_started and not self.is_awake:
            self._ask("wake", "wake")
            self._open()

    def failure(self) -> UserError | None:
        """Return the error that ends the run if the judge has died. Any thread may ask."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._server.is_running() and self._server.status() != psutil.STATUS_ZOMBIE:
                return None
        return self._error("has died")

    def close(self) -> None:
        """End the judge's processes, and wait until their memory is free."""
        keeper = self._keeper
        if keeper is None:
            return
        self._keeper = None
        self.is_awake = False
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            keeper.communicate(timeout=_ENDING_S)  # closes its input, upon which it kills the rest
        shutil.rmtree(self._folder, ignore_errors=True)
        if self.log and self._removes_log:
            self.log.unlink(missing_ok=True)

    def _launch(self, environment: dict[str, str]) -> None:
        if self.log is None:
            with tempfile.NamedTemporaryFile(prefix="megarl-", suffix=".log", delete=False) as file:
                self.log = Path(file.name)
            self._removes_log = True
        self.log.parent.mkdir(exist_ok=True)
        # vLLM's processes talk through Unix sockets. Their paths are relative, since one may have
        # only 107 bytes, and a cluster's TMPDIR is often long.
        private = {"TMPDIR": self._folder, "VLLM_RPC_BASE_PATH": "."}
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs, self.log.open("ab") as log:
            self._log_start = log.tell()
            self._keeper = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", _SERVER, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=environment | private,
                start_new_session=True,  # so that the keeper outlives a kill of the rank's group
            )

    def _ask(self, message: Any, action: str) -> Any:
        try:
            self._connection.send(message)
            if self._connection.poll(self._timeout_s):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._error(f"has died, and cannot {action}") from None
        raise self._error(f"did not {action} within {self._timeout_s:g} s (trainer.timeout_s)")

    def _open(self) -> None:
        self.is_awake = True
        while self._held:
            self.when_awake(self._held.pop(0))

    def _error(self, what: str) -> UserError:
        """Describe a failure of the judge, with its log and the last errors in there."""
        assert self.log is not None
        self._removes_log = False
        errors = []
        with contextlib.suppress(OSError), self.log.open("rb") as log:
            log.seek(self._log_start)
            errors = _ERROR_LINE.findall(log.read().decode(errors="replace"))
        causes = list(dict.fromkeys(errors))[-_ERRORS_SHOWN:]
        text = f"{self.model.key}={self.model.name} {what}. Its log is {self.log}"
        text += f" on {socket.gethostname()}"
        if not causes:
            return UserError(f"{text}. It may have been killed, or have run out of memory.")
        return UserError("\n  ".join([f"{text}, whose last errors are:", *causes]))
