"""A reward for code: the share of a row's unit tests that the model's function passes.

The model's code runs in a process of its own, with limits on time and memory. It may use only a few
built-in functions and the methods of lists, texts and dicts, so it cannot reach files or the
network. Code that needs imports needs a real sandbox instead.
"""

import ast
import builtins
import json
import re
import resource
import subprocess
import sys

TIME_LIMIT_S = 3
MEMORY_LIMIT = 2**29
FUNCTIONS = (
    "abs all any bool chr dict divmod enumerate filter float int isinstance len list map max min "
    "ord pow range reversed round set sorted str sum tuple zip ValueError"
)
METHODS = {
    name
    for kind in (list, str, dict, set)
    for name in dir(kind)
    if not name.startswith(("_", "format"))  # a format string can read any attribute
}


def score(completions: list[str], tests: list[list[str]], **_: object) -> list[float]:
    """Score a group's answers, in TRL's form. `tests` is a column with a list of assertions."""
    return [share_passed(text, own) for text, own in zip(completions, tests, strict=True)]


def share_passed(answer: str, tests: list[str]) -> float:
    """Run the tests on the answer's first block of code, and return the share that hold."""
    block = re.search(r"```(?:python)?\n(.*?)(?:```|\Z)", answer, re.DOTALL)
    job = json.dumps({"code": block[1] if block else answer, "tests": tests})
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            input=job,
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT_S,
        )
    except subprocess.TimeoutExpired:  # an endless loop fails its tests
        return 0.0
    return done.stdout.count("passed") / len(tests)


def is_confined(tree: ast.AST) -> bool:
    """Tell whether code keeps to what is allowed: no imports, classes or unknown attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef | ast.Match):
            return False
        if isinstance(node, ast.Attribute) and node.attr not in METHODS:
            return False
    return True


def run_tests(code: str, tests: list[str]) -> None:
    """Print "passed" for each test that holds. This runs in the process of its own."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    tree = ast.parse(code)
    if not is_confined(tree):
        return
    allowed = {name: getattr(builtins, name) for name in FUNCTIONS.split()}
    names = {"__builtins__": allowed | {"print": lambda *_, **__: None}}
    exec(compile(tree, "answer", "exec"), names)
    for test in tests:
        try:
            exec(test, names)
        except Exception:
            continue
        print("passed", flush=True)


if __name__ == "__main__":
    run_tests(**json.load(sys.stdin))
