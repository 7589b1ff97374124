"""`megarl report`."""

from collections.abc import Sequence
from pathlib import Path

from megarl.errors import UserError
from megarl.report.page import render
from megarl.report.runs import Run


def run(folders: Sequence[Path], output: Path | None) -> None:
    page = render([Run.read(folder.expanduser()) for folder in folders])
    output = (output or folders[0] / "report.html").expanduser()
    if output.suffix not in (".html", ".htm"):
        raise UserError(f"--output must end in .html, not {output}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"--output: cannot write there: {error}") from None
    print(f"wrote {output}")
