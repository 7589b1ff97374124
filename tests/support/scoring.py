"""These helpers hand texts to a reward as a run hands it episodes."""

from megarl.config import DataConfig
from megarl.data.loading import TRAIN, Reading, read_rows
from megarl.rewards.transcript import Transcript


def rows_of(*records):
    return read_rows(TRAIN, DataConfig(), Reading("prompts", passes_columns=True), None, records)


def transcript(text):
    """Return the transcript of a single turn, with a token for each character."""
    completion = [{"role": "assistant", "content": text}]
    return Transcript([], completion, text, text, list(map(ord, text)), step=3)


def scores_of(reward, texts, label=None):
    """Score the texts as answers to one row with this label, and wait for the scores."""
    row = rows_of({"prompt": "?", "answer": label})[0]
    return [future.result() for future in reward.submit(row, list(map(transcript, texts)))]
