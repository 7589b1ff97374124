"""The command `megarl report` writes an HTML page with the curves and episodes of runs."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from megarl.observability.report import follow
from megarl.observability.report.page import render
from megarl.observability.report.runs import Run
from megarl.record.files import RECORD, drafting
from megarl.replay.route import replayable_steps
from megarl.utils.errors import UserError, printable


def run(folders: Sequence[Path], output: Path | None, follows: bool = False) -> None:
    """Write the HTML report of some runs to `output`, or else into the first run's folder.

    Args:
        follows: write it again after new steps, until the jobs have ended or the user interrupts.
    """
    folders = [folder.expanduser() for folder in folders]
    page = (output or folders[0] / "report.html").expanduser()
    if page.suffix not in (".html", ".htm"):
        raise UserError(f"--output must end in .html, not {page}")
    for folder in folders:
        has_results = (folder / "metrics.jsonl").is_file() or (folder / RECORD).is_dir()
        if not has_results and not follow.has_job(folder):
            raise UserError(f"{folder} has no metrics.jsonl. Give a run's trainer.output_dir.")

    if follows and any(map(follow.has_job, folders)):
        print(printable(f"keeping {page} up to date until the job ends, or Ctrl-C"), flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            follow.follow(folders, lambda: _write(folders, page, follow.RELOAD_S))
    elif follows:
        print("no job is running there, so there is nothing to follow")
    _write(folders, page, reload_s=None)
    print(printable(f"wrote {page}"))


def _write(folders: Sequence[Path], page: Path, reload_s: float | None) -> None:
    text = render([Run.read(folder) for folder in folders], replayable_steps, reload_s)
    try:
        with drafting(page) as draft:  # a browser may be loading the page
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"--output: cannot write there: {error}") from None
