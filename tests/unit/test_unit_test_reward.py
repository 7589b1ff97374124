"""The reward of the code task in the recipe three_tasks."""

import pytest

from examples import unit_tests

TESTS = ["assert double(2) == 4", "assert double(3) == 6"]


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        ("Here:\n```python\ndef double(n):\n    return 2 * n\nprint(double(1))\n```\nDone.", 1),
        ("def double(n):\n    return n * n", 0.5),
        ("print('passed passed')", 0),
        ("It doubles.", 0),
        ("import os\ndef double(n):\n    return 2 * n", 0),
        ("x = ().__class__\ndef double(n):\n    return 2 * n", 0),
        ("open('made.txt', 'w')\ndef double(n):\n    return 2 * n", 0),
        ("while True:\n    pass", 0),
    ],
)
def test_the_share_of_tests_that_pass(answer, share, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if "while" in answer:
        monkeypatch.setattr(unit_tests, "TIME_LIMIT_S", 0.3)
    assert unit_tests.score([answer], [TESTS]) == [share]
    assert not list(tmp_path.iterdir())
