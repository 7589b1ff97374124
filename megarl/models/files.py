"""Finds the model that `model.path` names, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

CONFIG_AND_TOKENIZER = ["*.json", "*.txt", "*.model", "*.jinja", "tokenization_*.py"]
WEIGHTS = ["model*.safetensors"]


def find_model(path: str, with_weights: bool = True) -> ModelSpec:
    """Read the description of a model from its folder, after downloading it if `path` is a name.

    The weights are downloaded last, so an unsupported config is refused before that.
    """
    spec = ModelSpec.read(find_folder("model.path", path, CONFIG_AND_TOKENIZER))
    if with_weights:
        find_folder("model.path", path, WEIGHTS)
    return spec


def find_folder(key: str, path: str, patterns: list[str]) -> Path:
    """Return a model's folder. If `path` is a name, the files that match are downloaded first."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        return folder.resolve()
    is_no_hub_name = path.count("/") > 1 or path.startswith(("/", ".", "~"))
    if folder.exists() or is_no_hub_name:
        raise UserError(f"{key}: there is no folder {path}")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(path, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"{key}: {path} is not a folder, and Hugging Face does not serve it ({cause}). "
            "Check the name, your login and the network."
        ) from None
