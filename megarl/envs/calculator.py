"""The built-in calculator walks an expression's syntax tree, and runs none of it as code."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

_MAX_CHARACTERS = 500
_MAX_DIGITS = 100
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Evaluates an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // % **, as in (3 + 4.5) * 2.
    """
    text = str(expression).strip().replace("^", "**")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MAX_CHARACTERS} characters")
    value = _value(ast.parse(text, "expression", mode="eval").body)
    return str(value) if isinstance(value, int) else f"{value:.12g}"


def _value(node: ast.expr) -> int | float:
    value: Any = None
    if isinstance(node, ast.Constant):
        value = node.value
    elif isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        value = _OPERATORS[type(node.op)](_value(node.operand))
    elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left = _value(node.left)
        right = _value(node.right)
        is_huge = isinstance(node.op, ast.Pow) and right * math.log10(abs(left) or 1) > _MAX_DIGITS
        value = math.inf if is_huge else _OPERATORS[type(node.op)](left, right)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("only real numbers, brackets and + - * / // % ** are allowed")
    if not abs(value) < 10**_MAX_DIGITS:
        raise ValueError("the number is too large")
    return value
