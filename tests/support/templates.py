"""Real chat templates, each with a byte-level tokenizer that has its special tokens."""

import json
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.config import DataConfig
from megarl.renderers.chat import Renderer

PUBLISHED = Path(__file__).parents[3] / "shared" / "published"
IMAGE_LENGTH = 3
_SPECIAL = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]{3,}\]|</?s>|<(?:start|end)_of_\w+>"
    r"|</?assistant>|<sop>|\[gMASK\]|<image>"
)
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response)>")
_IMAGE_TOKENS = ("<|image_pad|>", "<|patch|>", "<start_of_image>", "<|image|>", "<image>")


@dataclass
class Model:
    """`ends` are the EOS tokens of its generation_config.json."""

    template: str
    eos: str = "<eos>"
    bos: str = "<bos>"
    ends: list[str] = field(default_factory=list)

    @property
    def image_token(self):
        return next((token for token in _IMAGE_TOKENS if token in self.template), None)

    def renderer(self, folder, **template_kwargs):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens([self.eos, self.bos, *self.ends, *_SPECIAL.findall(self.template)])
        core.add_tokens(_ADDED.findall(self.template))
        folder.mkdir(exist_ok=True)
        core.save(str(folder / "tokenizer.json"))
        config = {"eos_token": self.eos, "bos_token": self.bos, "chat_template": self.template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        tower = None
        if self.image_token:
            id = core.token_to_id(self.image_token)
            tower = SimpleNamespace(token=id, block=lambda *_: ([id] * IMAGE_LENGTH, (1, 1)))
        spec = SimpleNamespace(
            folder=folder,
            hf_config=SimpleNamespace(eos_token_id=list(map(core.token_to_id, self.ends))),
            family=SimpleNamespace(tower=tower),
            tower=tower,
            vocab=core.get_vocab_size(),
        )
        return Renderer(spec, DataConfig(chat_template_kwargs=template_kwargs))


def trl_models():
    """TRL ships only the templates, so each model is like a base model: its EOS ends no turn."""
    folder = Path(metadata.distribution("trl").locate_file("trl/chat_templates"))
    return {file.stem: Model(file.read_text()) for file in sorted(folder.glob("*.jinja"))}


def published_models():
    """Those that have a chat template, and none if the folder is absent."""
    found = {}
    for folder in sorted(PUBLISHED.glob("*/")):
        config = _json(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        template = file.read_text() if file.exists() else config.get("chat_template")
        if not template:
            continue
        tokens = config.get("added_tokens_decoder", {})
        ids = _json(folder / "generation_config.json").get("eos_token_id")
        ids = map(str, ids if isinstance(ids, list) else [ids])
        ends = [tokens[id]["content"] for id in ids if id in tokens]
        eos = _text(config.get("eos_token") or "<eos>")
        found[folder.name] = Model(template, eos, _text(config.get("bos_token") or "<bos>"), ends)
    return found


def _json(file):
    return json.loads(file.read_text()) if file.exists() else {}


def _text(token):
    return token["content"] if isinstance(token, dict) else token


def bracketed(renderer, sequence):
    """The sequence's text, with each trained turn between ⟦ and ⟧."""
    text = ""
    position = 0
    for start, end in sequence.turn_spans:
        text += renderer.decode(sequence.tokens[position:start], False)
        text += f"⟦{renderer.decode(sequence.tokens[start:end], False)}⟧"
        position = end
    return text + renderer.decode(sequence.tokens[position:], False)
