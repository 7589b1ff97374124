"""A frozen Hugging Face sequence classifier serves as a reward model."""

import os

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megarl.rewards.function import Outcome, Requirements
from megarl.rewards.transcript import Messages, Problem, Transcript
from megarl.utils.errors import UserError
from megarl.utils.numbers import named_numbers


class Classifier:
    """This reward is a model's single output, or the probability that it gives one label.

    Args:
        key: the config key that names the model, for messages.
        path: the model's folder, or its name on the Hub.
        label: the label whose probability is the score. None means the last one.
        device: "cpu", "cuda" for the rank's own GPU, or "auto" for a GPU if there is one.
        gives_logit: the score is the label's logit, and not its probability.
    """

    description = Requirements()

    def __init__(
        self, key: str, path: str, label: str | None, device: str, gives_logit: bool = False
    ) -> None:
        torch.set_num_threads(1)  # the engine decodes on the other cores
        path = os.path.expanduser(path)
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(path)
            model, report = AutoModelForSequenceClassification.from_pretrained(
                path, dtype=torch.float32 if device == "cpu" else "auto", output_loading_info=True
            )
            self._model = model.to(device if device == "cpu" else int(os.environ["LOCAL_RANK"]))
        except Exception as error:  # transformers and the Hub's client raise many kinds
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"{key}: cannot load {path} on {device}: {reason}") from None
        if report["missing_keys"]:
            missing = min(report["missing_keys"])
            raise UserError(f"{key}: {path} is no classifier: it lacks {missing}")
        labels = [name for _, name in sorted(model.config.id2label.items())]
        if label is not None and (label not in labels or len(labels) == 1):
            known = ", ".join(labels) if len(labels) > 1 else "a single score, which needs none"
            raise UserError(f"{key} has no reward.label={label}. It has: {known}")
        self._label = -1 if label is None else labels.index(label)
        self._gives_logit = gives_logit or len(labels) == 1
        longest = self._tokenizer.model_max_length
        self._context = min(getattr(model.config, "max_position_embeddings", longest), longest)

    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> list[Outcome]:
        return [self._score(transcript.conversation) for transcript in transcripts]

    @torch.inference_mode()
    def _score(self, messages: Messages) -> Outcome:
        has_template = bool(self._tokenizer.chat_template)
        if has_template:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = [each["content"] for each in messages if each["role"] == "assistant"][-1]
        inputs = self._tokenizer(
            text, add_special_tokens=not has_template, return_tensors="pt", verbose=False
        )
        # The score of a part is not that of the whole: a long answer could push its question out.
        if inputs["input_ids"].shape[1] > self._context:
            return Outcome(
                failure=f"the text is longer than the reward model's {self._context} tokens. Lower "
                "rollout.max_response_length or data.max_prompt_length, or take another model."
            )
        (logits,) = self._model(**inputs.to(self._model.device)).logits.float()
        outputs = logits if self._gives_logit else logits.softmax(0)
        numbers = named_numbers(outputs[self._label])
        if isinstance(numbers, str):
            return Outcome(failure=numbers)
        return Outcome(numbers["score"])
