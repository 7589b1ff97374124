"""Finds the model that `model.path` names, in a folder or on the Hugging Face Hub."""

from dataclasses import replace
from pathlib import Path

from megarl.models.config_file import parsed_config
from megarl.models.fallback.spec import DerivedSpec
from megarl.models.families import FAMILIES
from megarl.models.spec import ModelSpec, NotInFamily
from megarl.utils.errors import UserError

CONFIG_AND_TOKENIZER = ["*.json", "*.txt", "*.model", "*.jinja", "tokenization_*.py"]
WEIGHTS = ["model*.safetensors"]


def find_model(path: str, with_weights: bool = True, implementation: str = "auto") -> ModelSpec:
    """Read the description of a model from its folder, after downloading it if `path` is a name.

    The weights are downloaded last, so an unsupported config is refused before that.
    """
    spec = read_model(find_folder("model.path", path, CONFIG_AND_TOKENIZER), implementation)
    if with_weights:
        find_folder("model.path", path, WEIGHTS)
    return spec


def read_model(folder: Path, implementation: str = "auto") -> ModelSpec:
    """Describe the model in a folder, for a value of `model.implementation`.

    A family's file describes it wherever it can, also if transformers' layers are to run it. The
    file knows what vLLM needs, and checkpoints then have the same names in both implementations.
    """
    file = folder / "config.json"
    raw = parsed_config(file)
    if implementation == "auto":
        implementation = "megatron" if str(raw.get("model_type")) in FAMILIES else "transformers"
    try:
        return replace(ModelSpec.read(folder), implementation=implementation)
    except NotInFamily as error:
        if implementation == "megatron":
            raise UserError(
                f"{error} With model.implementation=transformers, transformers' own layers are "
                "trained instead, under data parallel alone."
            ) from None
    try:
        return DerivedSpec.derive(file, raw)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"model.path: megarl cannot describe the model that transformers makes of {file}: "
            f"{error!r}. Check that file, or see docs/families.md to add its family."
        ) from None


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
