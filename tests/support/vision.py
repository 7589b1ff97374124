"""Small random vision models, and what plain transformers makes of pictures."""

import copy
import json

import torch
import transformers

from megarl.diagnostics.selftest.families import FAMILIES as SETTINGS
from megarl.diagnostics.selftest.families import THETA
from tests.support.families import SIZES, randomise
from tests.support.models import END, EOS, make_tokenizer

QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
FIRST = len(make_tokenizer())
IMAGE_TOKEN = FIRST + 1
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: TEXT{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_QWEN = {"depth": 3, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
_QWEN |= {"out_hidden_size": 64, "patch_size": 4}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_AXES = {"mrope_section": [12, 10, 10]}
_DEEP = _QWEN3 | {"deepstack_visual_indexes": [0, 1, 2]}
_INTERLEAVED = {"rope_parameters": THETA | _AXES | {"mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_SIGLIP |= {"num_hidden_layers": 2, "image_size": 16, "patch_size": 4}
# The text model's settings, and the tower's.
MODELS = {
    "qwen2_5_vl": (
        {"hidden_size": 128, "head_dim": None, "num_attention_heads": 2}
        | {"rope_parameters": THETA | _AXES},
        _QWEN | {"out_hidden_size": 128, "window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": (_INTERLEAVED | {"tie_word_embeddings": True}, _DEEP),
    "qwen3_vl_moe": (_INTERLEAVED | _EXPERTS, _DEEP),
    "qwen3_5": (SETTINGS["qwen3_5_text"], _QWEN3),
    "qwen3_5_moe": (SETTINGS["qwen3_5_moe_text"], _QWEN3),
    "idefics3": ({"model_type": "llama"}, _SIGLIP),
    "smolvlm": ({"model_type": "llama"}, _SIGLIP),
}


def write_vision_model(folder, name, **changes):
    text, tower = copy.deepcopy(MODELS[name])
    text = {k: v for k, v in copy.deepcopy(SIZES | text | changes).items() if v is not None}
    is_qwen, tokenizer = name.startswith("qwen"), make_tokenizer()
    tokenizer.add_special_tokens(
        {"extra_special_tokens": ["<end>", *(QWEN_TOKENS if is_qwen else SMOL_TOKENS)]}
    )
    # As in the published templates, only Qwen's takes a content that is a plain text.
    plain = "{{ m.content if m.content is string }}" * is_qwen
    image = "".join(QWEN_TOKENS[:3]) if is_qwen else "<image>"
    tokenizer.chat_template = _TEMPLATE.replace("TEXT", plain).replace("IMAGE", image)
    if is_qwen:
        names = ("vision_start", "image", "vision_end", "video")
        own = {f"{name}_token_id": FIRST + number for number, name in enumerate(names)}
        kind = "Qwen2_5_VL" if name == "qwen2_5_vl" else "Qwen3VL"
        images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        images |= {"size": {"shortest_edge": 128, "longest_edge": 1600}}
    else:
        own = {"image_token_id": IMAGE_TOKEN, "scale_factor": 2, "pad_token_id": 0}
        kind = "Idefics3" if name == "idefics3" else "SmolVLM"
        images = {"image_processor_type": f"{kind}ImageProcessor", "size": {"longest_edge": 32}}
        images |= {"max_image_size": {"longest_edge": 16}}
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    images |= {"processor_class": f"{kind}Processor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    tied = text["tie_word_embeddings"]
    config = transformers.AutoConfig.for_model(
        name, text_config=text, vision_config=tower, tie_word_embeddings=tied, **own
    )
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Plain:
    """transformers' own processor and model, a sequence at a time, with no code of megarl's."""

    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        # For Qwen3.5 it would rebuild the tokenizer in Qwen's manner.
        self.processor.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    def prompt(self, *parts):
        """The tokens of a user's message of texts and pictures."""
        content = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p}
            for p in parts
        ]
        messages, options = [{"role": "user", "content": content}], {"add_generation_prompt": True}
        return list(self.processor.apply_chat_template(messages, tokenize=True, **options)[0])

    def log_probs(self, tokens, sampled, pictures, temperature=1.0):
        """transformers would look for an image at a sampled image token, so it gets a stand-in."""
        tokens, sampled = torch.tensor(tokens), torch.tensor(sampled).bool()
        shown, inputs = tokens.masked_fill(sampled & (tokens == IMAGE_TOKEN), 5), {}
        if pictures:
            inputs = dict(self.processor.image_processor([pictures], return_tensors="pt"))
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (shown == IMAGE_TOKEN).int()[None]
        self.model.model.rope_deltas = None

        def look_up(embedding, _, vectors):
            return embedding.forward(tokens[None]) if vectors.ndim == 3 else vectors

        with self.model.get_input_embeddings().register_forward_hook(look_up):
            logits = self.model(shown[None], **inputs, use_cache=False).logits[0, :-1]
        table = (logits / temperature).log_softmax(-1)
        return table.gather(1, tokens[1:, None])[sampled[1:], 0]
