"""An agent program that behaves as its row says. It imports little, to start fast."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

LINE = sys.stdin.buffer.read()
ROW = json.loads(LINE)


def note(*words):
    with open(ROW["log"], "a") as log:
        log.write(json.dumps(words) + "\n")


def call():
    address, _, path = os.environ["OPENAI_BASE_URL"].removeprefix("http://").partition("/")
    host, port = address.split(":")
    body = json.dumps({"messages": [{"role": "user", "content": "hello"}]})
    head = f"POST /{path}/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}"
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert b" 200 " in connection.makefile("rb").read().partition(b"\n")[0]


def start_children():
    """One stays in the group. The other has its own session and a socket, and ignores SIGTERM."""
    note("pid", subprocess.Popen(["sleep", "600"]).pid)
    server = socket.create_server(("127.0.0.1", 0))
    stubborn = ["sh", "-c", "trap '' TERM; sleep 600 >/dev/null 2>&1 & echo $!"]
    options = {"start_new_session": True, "pass_fds": [server.fileno()]}
    note("pid", int(subprocess.check_output(stubborn, **options)))
    note("port", server.getsockname()[1])


def clean_up(*_):
    note("terminated")
    sys.exit(1)


note("pid", os.getpid())
note("start")
habit = ROW.get("habit")
if habit != "never_calls":
    call()
match habit:
    case "shows":
        note("shown", LINE.decode(), dict(os.environ), sys.argv[1:])
    case "hangs":
        signal.signal(signal.SIGTERM, clean_up)
        start_children()
        print("stuck here", file=sys.stderr)
        note("hanging")
        time.sleep(600)
    case "floods":
        while True:
            os.write(ROW["stream"], b"flood " * 10_000)
    case "leaves_children":
        start_children()
    case "has_a_slow_child":
        subprocess.Popen(["sleep", "0.3"])
    case "kills_its_group":
        os.killpg(0, signal.SIGTERM)
    case "crashes":
        print("chatter " * 10_000, *sys.argv[1:], file=sys.stderr)
        print(1)
        raise KeyError("planted")
    case "sleeps":
        time.sleep(0.5)
    case "is_signalled" if not os.path.exists(f"{ROW['log']}.signalled"):
        open(f"{ROW['log']}.signalled", "w").close()
        for pid in (os.getppid(), os.getpid()):  # as SLURM signals each process of a job
            os.kill(pid, signal.SIGUSR1)
note("end")
print(ROW.get("prints", 1), end="")
