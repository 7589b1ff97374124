"""The trainer's layouts under test."""

import pytest

from tests.support import oracle

# ranks, TP, PP
MAIN = {
    "one": (1, 1, 1),
    "DP2": (2, 1, 1),
    "TP2": (2, 2, 1),
    "PP2": (2, 1, 2),
    "TP2xPP2": (4, 2, 2),
}
LAYOUTS = MAIN | {
    "PP3": (3, 1, 3),  # the four layers fall unevenly
    "TP2xDP2": (4, 2, 1),
    "PP2xDP2": (4, 1, 2),
    "TP4": (4, 4, 1),  # more ranks than key-value heads
}
TOLERANCE = 1e-4


def at(*names):
    return pytest.mark.parametrize("layout", [LAYOUTS[name] for name in names], ids=names)


def assert_gradients(results, expected, record_property, tolerance=TOLERANCE):
    for gradients, metrics, _ in results:
        error = oracle.worst_relative_error(gradients, expected)
        assert error < tolerance
        assert metrics["actor/grad_norm"] == pytest.approx(oracle.norm(expected), rel=tolerance)
    record_property("gradient_error", error)
