"""Models with a byte-level tokenizer and any chat template, which can be made to say a set text."""

import json
import re
from importlib import metadata
from types import SimpleNamespace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.config import DataConfig
from megarl.renderers.chat import Renderer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening | default('') }}{% endif %}"
)
_MARKS = re.compile(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]|</?s>")
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def real_template(name):
    """A maker's own template: TRL ships copies, and Mistral's library writes its older ones."""
    if name != "mistral_v3":
        return (
            metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
        )
    from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    return generate_chat_template(
        False, TokenizerVersion.v3, *[False] * 3, None, False, False, None, None, None
    )


def write_tokenizer(folder, template=CHATML, eos="<|im_end|>", words=(), special=(), **settings):
    """Each of `words` is one token that no text is ever encoded to. Returns their ids."""
    marks = list(dict.fromkeys([eos, *_MARKS.findall(template or ""), *special]))
    spelt = [w if w in marks else _BYTES.pre_tokenize_str(w)[0][0] for w in words]
    names = dict.fromkeys([*marks, *sorted(pre_tokenizers.ByteLevel.alphabet()), *spelt])
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = _BYTES, decoders.ByteLevel()
    core.add_special_tokens(marks)
    folder.mkdir(exist_ok=True)
    core.save(str(folder / "tokenizer.json"))
    config = {"eos_token": eos, "bos_token": marks[-1], "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return core.get_vocab_size(), [core.token_to_id(name) for name in spelt]


def text_spec(folder, vocab):
    """As much of a model's spec as a renderer reads."""
    config, family = SimpleNamespace(eos_token_id=None), SimpleNamespace(tower=None)
    return SimpleNamespace(folder=folder, hf_config=config, family=family, vocab=vocab)


def renderer_of(folder, *arguments, data=None, **options):
    write_tokenizer(folder, *arguments, **options)
    return Renderer(text_spec(folder, 999), data or DataConfig())


def _one_layer(size, config):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    shape |= {"vocab_size": size, "eos_token_id": 0, "bos_token_id": None} | config
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(shape.pop("family", "llama"), **shape)
    )


def write_speaker(folder, says=(), template=CHATML, eos="<|im_end|>", special=(), **config):
    """Every turn is the tokens `says`, and then EOS. Without any, the weights are random."""
    size, ids = write_tokenizer(folder, template, eos, says, special)
    model = _one_layer(size, config)
    with torch.no_grad():
        if says:  # the layers add nothing, so a token follows from the one before it
            for name, weight in model.named_parameters():
                weight.fill_("norm" in name)
            embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
            embedding[:, 0] = 1
            for place, id in enumerate([*ids, 0]):
                head[id, place] = 6
                embedding[id] = torch.eye(64)[place + 1 if id else 0]
        else:  # so that turns end after a few dozen tokens
            model.model.embed_tokens.weight[:, 0] = 0.1
            model.lm_head.weight[0, 0] = 0.7
    model.save_pretrained(folder)
    return folder


def write_responder(folder, replies, cue, template=CHATML):
    """A turn depends on the prompt's last character, and on whether the character `cue` is in it.

    `replies` maps a last character to the turn without the cue, and the turn with it.
    """
    words = list(dict.fromkeys(word for pair in replies.values() for word in pair))
    size, ids = write_tokenizer(folder, template, words=words)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = _one_layer(size, {})
    is_other, is_word, is_cue, has_cue = range(60, 64)  # places in the hidden state
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, is_other] = 1
        embedding[ids] = torch.eye(64)[is_word]
        embedding[tokenizer.encode(cue).ids] = torch.eye(64)[is_cue]
        head[0, is_word] = 9
        for place, (last, (without, with_cue)) in enumerate(replies.items()):
            embedding[tokenizer.encode(last).ids] = torch.eye(64)[place]
            head[ids[words.index(without)], [place, has_cue]] = torch.tensor([6.0, -6.0])
            head[ids[words.index(with_cue)], [place, has_cue]] = 3.0
        attention = model.model.layers[0].self_attn
        attention.q_proj.weight[15] = 2  # every token looks for the cue, where RoPE turns least
        attention.k_proj.weight[15, is_cue] = 2
        attention.v_proj.weight[0, is_cue] = 1
        attention.o_proj.weight[has_cue, 0] = 1 / 8
    model.save_pretrained(folder)
    return folder
