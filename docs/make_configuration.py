"""Writes the tables of configuration.md from the dataclasses: python docs/make_configuration.py"""

import ast
import inspect
import itertools
import json
import operator
from pathlib import Path

from megarl.config import Config
from megarl.config.keys import FIELDS, flatten

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- The rest is written by make_configuration.py, from megarl/config/schema/. -->\n"
HEADER = ("| key | default | per task | meaning |", "|---|---|---|---|")


def meanings(section: object) -> dict[str, str]:
    """Return the text that follows each field of a section's dataclass, by the field's name."""
    (definition,) = ast.parse(inspect.getsource(type(section))).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def page() -> str:
    """Return configuration.md with its own introduction, and a table for each section."""
    lines = []
    defaults = flatten(Config())
    for section, keys in itertools.groupby(defaults, lambda key: key.rpartition(".")[0]):
        texts = meanings(operator.attrgetter(section)(Config()))
        lines += ["", f"## {section}", "", *HEADER]
        for key in keys:
            value = json.dumps(defaults[key]).strip('"')
            default = "" if value in ("", "null", "[]", "{}") else f"`{value}`"
            per_task = "yes" if FIELDS[key].is_per_task else ""
            lines.append(f"| `{key}` | {default} | {per_task} | {texts[key.rpartition('.')[2]]} |")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
