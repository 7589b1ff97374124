"""Fetches a Hugging Face data set, named as OWNER/NAME[:SUBSET][:SPLIT]."""

import re
from pathlib import Path

from megarl.utils.errors import UserError

# The Hub keeps a copy of each data set here, as SUBSET/SPLIT/N.parquet, so no code of it is run.
_REVISION = "refs/convert/parquet"


def is_name(pattern: str) -> bool:
    is_shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+){0,2}", pattern)
    return bool(is_shaped) and not Path(pattern).exists()


def download(key: str, name: str) -> list[str]:
    import huggingface_hub as hub

    repo, *wishes = name.split(":")
    try:
        listed = hub.list_repo_files(repo, repo_type="dataset", revision=_REVISION)
        files = sorted(file for file in listed if file.endswith(".parquet"))
        folder = _choose(key, repo, wishes, {tuple(file.split("/")[:2]) for file in files})
        return [
            hub.hf_hub_download(repo, file, repo_type="dataset", revision=_REVISION)
            for file in files
            if file.startswith(folder)
        ]
    except UserError:
        raise
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        raise UserError(
            f"{key}: {name} is not a file, and Hugging Face does not serve it as a data set "
            f"({str(error).strip().partition(chr(10))[0]}). Check the name, your login and the "
            "network, or download its files and name those."
        ) from None


def _choose(key: str, repo: str, wishes: list[str], parts: set[tuple[str, ...]]) -> str:
    """The folder of one subset and split."""
    fitting = [part for part in sorted(parts) if all(wish in part for wish in wishes)]
    if not any(split in wishes for _, split in fitting):
        usual = ("validation", "test") if key == "data.val_files" else ("train",)
        split = next((name for name in usual if any(part[1] == name for part in fitting)), None)
        fitting = [part for part in fitting if part[1] == split]
    if len(fitting) > 1:
        fitting = [part for part in fitting if part[0] in ("default", "main")]
    if len(fitting) != 1:
        names = ", ".join(":".join((repo, *part)) for part in sorted(parts)[:20])
        raise UserError(f"{key}: name one part of the data set. It has: {names or 'no parquet'}")
    return "/".join(fitting[0]) + "/"
