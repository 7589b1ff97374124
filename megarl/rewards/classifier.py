"""A frozen Hugging Face sequence classifier as the reward."""

import os
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megarl.utils.errors import UserError


class Classifier:
    def __init__(self, path: str, label: str | None, device: str) -> None:
        torch.set_num_threads(1)  # the engine decodes on the other cores
        path = os.path.expanduser(path)
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(path, truncation_side="left")
            model, report = AutoModelForSequenceClassification.from_pretrained(
                path, dtype=torch.float32 if device == "cpu" else "auto", output_loading_info=True
            )
            self.model = model.to(device if device == "cpu" else int(os.environ["LOCAL_RANK"]))
        except Exception as error:  # transformers and the Hub's client raise many kinds
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"reward.model: cannot load {path} on {device}: {reason}") from None
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"reward.model: {path} is no classifier: it lacks {missing[0]}")
        labels = [name for _, name in sorted(model.config.id2label.items())]
        if label is not None and (label not in labels or len(labels) == 1):
            known = ", ".join(labels) if len(labels) > 1 else "a single score, which needs none"
            raise UserError(f"reward.model has no reward.label={label}. It has: {known}")
        self.label = -1 if label is None else labels.index(label)
        context = getattr(model.config, "max_position_embeddings", self.tokenizer.model_max_length)
        self.limit = min(context, self.tokenizer.model_max_length, 2**31)

    @torch.inference_mode()
    def score(self, messages: list[dict[str, Any]]) -> float:
        has_template = bool(self.tokenizer.chat_template)
        text = messages[-1]["content"]
        if has_template:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        inputs = self.tokenizer(
            text,
            add_special_tokens=not has_template,
            truncation=True,
            max_length=self.limit,
            return_tensors="pt",
        )
        (logits,) = self.model(**inputs.to(self.model.device)).logits.float()
        return float(logits[0] if len(logits) == 1 else logits.softmax(0)[self.label])
