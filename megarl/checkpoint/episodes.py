"""Carried episodes in a checkpoint. The names here are the format's, and outlive the code's."""

import json
from pathlib import Path
from typing import Any

from megarl.checkpoint.format import POOL
from megarl.types import NOT_SAMPLED, Episode, Group, Score, Sequence


def write_groups(folder: Path, part: int, groups: list[Group]) -> None:
    records = [{"id": g.id, "samples": list(map(_encode, g.episodes))} for g in groups]
    (folder / POOL).mkdir(exist_ok=True)
    (folder / POOL / f"part_{part}.json").write_text(json.dumps(records))


def read_groups(folder: Path, part: int) -> list[Group]:
    records = json.loads((folder / POOL / f"part_{part}.json").read_bytes())
    return [Group(record["id"], list(map(_decode, record["samples"]))) for record in records]


def _encode(episode: Episode) -> dict[str, Any]:
    (sequence,), score = episode.sequences, episode.score
    return {
        "tokens": sequence.tokens,
        "logprobs": sequence.logprobs,
        "versions": sequence.versions,
        "finish": episode.finish,
        "score": score and {"value": score.value, "extras": score.extras, "failure": score.failure},
        "cache_version": episode.cache_version,
        "messages": episode.messages,
    }


def _decode(record: dict[str, Any]) -> Episode:
    versions, score = record["versions"], record["score"]
    loss_mask = [int(version != NOT_SAMPLED) for version in versions]
    return Episode(
        [Sequence(record["tokens"], loss_mask, logprobs=record["logprobs"], versions=versions)],
        finish=record["finish"],
        score=score and Score(score["value"], score["extras"], score["failure"]),
        cache_version=record["cache_version"],
        messages=record.get("messages", []),
    )
