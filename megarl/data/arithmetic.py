"""Makes the quickstart's data: sums of two numbers from 2 to 49."""

import itertools
import random

VALIDATION_SIZE = 64


def _rows() -> list[dict[str, str]]:
    pairs = list(itertools.product(range(2, 50), repeat=2))
    random.Random(0).shuffle(pairs)
    return [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]


def training_rows() -> list[dict[str, str]]:
    return _rows()[VALIDATION_SIZE:]


def validation_rows() -> list[dict[str, str]]:
    return _rows()[:VALIDATION_SIZE]
