"""Downloads a Hugging Face data set that is named as OWNER/NAME[:SUBSET][:SPLIT].

It reads the parquet copy that the Hub keeps of each data set. That copy also exists for data sets
with a loading script, which `datasets.load_dataset` no longer opens, and none of their code is run.
"""

import contextlib
import json
import re
import uuid
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from megarl.config.loading import print_note
from megarl.utils.errors import UserError

_REVISION = "refs/convert/parquet"  # holds SUBSET/SPLIT/N.parquet
_LISTING = "megarl_files.json"  # what the Hub has, since the cache cannot tell what it lacks
_PARTIAL = "partial-"  # the Hub converts only the start of a large split, and names it so


class _Part(NamedTuple):
    subset: str
    split: str

    @property
    def whole_split(self) -> str:
        return self.split.removeprefix(_PARTIAL)


def is_name(pattern: str) -> bool:
    """Return whether a text has the form of a data set's name, and is no path on this machine."""
    is_shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+){0,2}", pattern)
    return bool(is_shaped) and not Path(pattern).exists()


def download(key: str, name: str) -> list[str]:
    """Return the local files of a Hub data set's split, downloading them unless they are cached.

    Args:
        key: the config key that names the data set. It decides the default split.
    """
    import huggingface_hub as hub

    repo = name.partition(":")[0]
    cache = Path(hub.constants.HF_HUB_CACHE, "--".join(["datasets", *repo.split("/")]))
    try:
        listed = hub.list_repo_files(repo, repo_type="dataset", revision=_REVISION)
        files = [
            hub.hf_hub_download(repo, file, repo_type="dataset", revision=_REVISION)
            for file in _files_of(key, name, listed)
        ]
    except UserError:
        raise
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        files = _cached(key, name, cache)
        if files:
            print_note(f"{key}: reading {name} from the cache, since the Hub fails ({reason:.200})")
            return files
        raise UserError(
            f"{key}: {name} is not a file, and Hugging Face does not serve it as a data set "
            f"({reason}), nor is all of it in the cache. Check the name, your login and the "
            "network, or download its files and name those."
        ) from None
    with contextlib.suppress(OSError):  # the cache may be read-only
        draft = cache / f"{_LISTING}.{uuid.uuid4().hex}"
        draft.write_text(json.dumps(listed))
        draft.replace(cache / _LISTING)
    return files


def _files_of(key: str, name: str, listed: list[str]) -> list[str]:
    """Choose from a repository's files those of the subset and split that a name asks for."""
    files = defaultdict(list)
    for file in sorted(listed):
        if file.endswith(".parquet"):
            subset, *folders, _ = file.split("/")
            # The Hub has also written partial/train, and train-part0 for very many files.
            split = re.sub(r"-part\d+$", "", "-".join(folders))
            files[_Part(subset, split)].append(file)
    return files[_choose(key, name, sorted(files))]


def _cached(key: str, name: str, cache: Path) -> list[str]:
    """Return the cached files of a Hub data set's split, or none unless all of them are there."""
    try:
        snapshot = cache / "snapshots" / (cache / "refs" / _REVISION).read_text().strip()
        if (cache / _LISTING).exists():
            listed = json.loads((cache / _LISTING).read_bytes())
        else:  # another program has filled the cache
            listed = [str(file.relative_to(snapshot)) for file in snapshot.glob("*/**/*.parquet")]
        files = [snapshot / file for file in _files_of(key, name, listed)]
    except (OSError, ValueError, UserError):
        return []
    return list(map(str, files)) if all(file.exists() for file in files) else []


def _choose(key: str, name: str, parts: list[_Part]) -> _Part:
    """Choose the subset and split that a Hub data set's name means.

    A split that the Hub has converted only in part must be asked for by its own name.
    """
    repo, *wishes = name.split(":")
    fitting = [p for p in parts if all(wish in (*p, p.whole_split) for wish in wishes)]
    fitting = [part for part in fitting if part.subset in ("default", "main")] or fitting
    if not any(part.split in wishes or part.whole_split in wishes for part in fitting):
        usual = ("validation", "test") if key.endswith("val_files") else ("train",)
        available = {part.whole_split for part in fitting}
        split = next((split for split in usual if split in available), None)
        fitting = [part for part in fitting if part.whole_split == split]
    if len(fitting) != 1:
        names = ", ".join(":".join((repo, *part)) for part in parts[:20])
        raise UserError(f"{key}: name one part of the data set. It has: {names or 'no parquet'}")
    (part,) = fitting
    if part.split.startswith(_PARTIAL) and part.split not in wishes:
        raise UserError(
            f"{key}: the Hub's copy of {name} has only the start of the split {part.whole_split}. "
            f"To use just that, name {repo}:{part.subset}:{part.split}. For all rows, download the "
            "data set's files and name those."
        )
    return part
