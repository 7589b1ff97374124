"""Records where a fork came from, in `origin.json` of its folder and of each of its checkpoints."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

ORIGIN = "origin.json"


@dataclass
class Origin:
    """An origin names the checkpoint from which a fork started, and what the fork took from it.

    Attributes:
        run: the absolute path of the original run's folder.
        checkpoint: the absolute path of the checkpoint.
        step: the checkpoint's step. The fork's first step is the next.
        fork_from: the value of `trainer.fork_from`, as the user wrote it.
        kept: some of "weights", "optimizer" and "critic".
        notes: what the fork kept and dropped, in words.
        done: by task, the positions in the data stream that the original had trained or dropped,
            and that lie beyond the place where the fork starts.
    """

    run: str
    checkpoint: str
    step: int
    fork_from: str
    kept: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    done: dict[str, list[int]] = field(default_factory=dict)

    def is_named_by(self, fork_from: str) -> bool:
        """Tell whether a value of `trainer.fork_from` means this origin, which may be gone."""
        path = Path(fork_from).expanduser().resolve()
        return fork_from == self.fork_from or str(path) in (self.run, self.checkpoint)


def read_origin(folder: Path) -> Origin | None:
    """Return the origin of a run or a checkpoint, or None if megarl has recorded none there."""
    try:
        return Origin(**json.loads((folder / ORIGIN).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def write_origin(folder: Path, origin: Origin) -> None:
    draft = folder / f".{ORIGIN}.draft"
    draft.write_text(json.dumps(asdict(origin), indent=1) + "\n")
    draft.replace(folder / ORIGIN)
