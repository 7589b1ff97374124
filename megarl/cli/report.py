"""The command `megarl report` writes an HTML page with the curves and answers of runs."""

from collections.abc import Sequence
from pathlib import Path

from megarl.observability.report.page import render
from megarl.observability.report.runs import Run
from megarl.utils.errors import UserError


def run(folders: Sequence[Path], output: Path | None) -> None:
    """Write the HTML report of some runs to `output`, or else into the first run's folder."""
    output = (output or folders[0] / "report.html").expanduser()
    if output.suffix not in (".html", ".htm"):
        raise UserError(f"--output must end in .html, not {output}")
    page = render([Run.read(folder.expanduser()) for folder in folders])
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"--output: cannot write there: {error}") from None
    print(f"wrote {output}")
