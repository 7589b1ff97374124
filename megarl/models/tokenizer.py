"""Loads a model's tokenizer so that it gives the same token ids as its publisher's code."""

import copy
import functools
import json
import re
from pathlib import Path
from typing import Any

from megarl.utils.errors import UserError

# A tiktoken.model holds a vocabulary, but not the pattern that splits a text into words first.
# That stands in the model's Python code, which megarl does not run. This is Moonshot's.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_MOONSHOT_WORDS = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_MOONSHOT_CODE = re.compile(r"tokenization_(moonshot|kimi)\.TikTokenTokenizer")


def load_tokenizer(folder: Path, has_processor: bool = False) -> Any:
    """Return the tokenizer in a model's folder. Callers share its vocabulary, which is read once.

    Args:
        has_processor: The model can read images. Its processor's chat template then wins, since
            Qwen2.5-VL's tokenizer has one that knows no images.
    """
    if not any(folder.glob("tokenizer*")):
        raise UserError(f"model.path: {folder} has no tokenizer files")
    files = sorted([*folder.glob("*token*"), *folder.glob("chat_template*")])
    versions = tuple((file, file.stat().st_mtime_ns, file.stat().st_size) for file in files)
    return copy.copy(_load(folder, has_processor, versions))


@functools.lru_cache(maxsize=2)
def _load(folder: Path, has_processor: bool, versions: object) -> Any:
    """Read a tokenizer from its files. `versions` only keeps the cache from giving a stale one."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        if (folder / "tokenizer.json").exists():
            # AutoTokenizer would rebuild it by the class that the config names, which is wrong for
            # DeepSeek-R1-Distill-Llama, or prefer a tekken.json and lose the chat template.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        elif (folder / "tiktoken.model").exists():
            tokenizer = _from_tiktoken(folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        is_outranked = has_processor and not (folder / "chat_template.jinja").exists()
        file = folder / "chat_template.json"
        if (is_outranked or not tokenizer.chat_template) and file.exists():
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise UserError(f"model.path: cannot load the tokenizer: {error}") from None
    return tokenizer


def _from_tiktoken(folder: Path) -> Any:
    from tokenizers import Regex, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if not _MOONSHOT_CODE.search(str(config.get("auto_map"))):
        raise ValueError(
            "a tiktoken.model does not say how text is split into words, and megarl knows that "
            f"only for Moonlight and Kimi. Put a tokenizer.json into {folder}."
        )
    vocabulary = str(folder / "tiktoken.model")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, vocab_file=vocabulary)
    words = pre_tokenizers.Split(Regex("|".join(_MOONSHOT_WORDS)), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer
