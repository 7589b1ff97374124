"""A checkpoint stores partial rollout's carried-over episodes, in a JSON file for each replica.

The JSON keys belong to the checkpoint format, and must stay when the code's names change.
"""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

from megarl.checkpoint.format import POOL
from megarl.checkpoint.migrations.episodes import upgraded
from megarl.types import NOT_SAMPLED, Episode, Group, PlacedImage, Score, Sequence
from megarl.utils.secrets import hide_secrets

Record = dict[str, Any]
# Fields that are stored as they are, under their own names.
_EPISODE_FIELDS = (
    *("finish", "failure", "is_cut", "cache_version", "fingerprint"),
    *("opening", "messages", "last_message", "tools"),
    *("rewards", "final_reward", "extras"),
)
_SCORE_FIELDS = ("value", "extras", "failure", "applies", "is_cut", "so_far", "passed")


def write_groups(folder: Path, part: int, groups: list[Group]) -> None:
    """Save the groups that partial rollout carries over on one engine replica to a checkpoint."""
    records = [{"id": g.id, "samples": list(map(_episode_record, g.episodes))} for g in groups]
    (folder / POOL).mkdir(exist_ok=True)
    (folder / POOL / f"part_{part}.json").write_text(json.dumps(records))


def read_groups(folder: Path, part: int) -> list[Group]:
    """Load one engine replica's partial-rollout groups from a checkpoint of any format version."""
    records = json.loads((folder / POOL / f"part_{part}.json").read_bytes())
    return [
        Group(record["id"], [_episode(upgraded(sample)) for sample in record["samples"]])
        for record in records
    ]


def _episode_record(episode: Episode) -> Record:
    first, *forks = map(_sequence_record, episode.sequences)
    record = first | {name: getattr(episode, name) for name in _EPISODE_FIELDS}
    record |= {"forks": forks, "score": None, "environment": None}
    if episode.score:
        record["score"] = {name: getattr(episode.score, name) for name in _SCORE_FIELDS}
    if episode.texts:
        record["texts"] = {name: hide_secrets(text) for name, text in episode.texts.items()}
    if episode.environment:
        record["environment"] = base64.b64encode(episode.environment).decode()
    return record


def _sequence_record(sequence: Sequence) -> Record:
    record: Record = {
        "tokens": sequence.tokens,
        "logprobs": sequence.logprobs,
        "versions": sequence.versions,
    }
    if sequence.routes is not None:
        data = base64.b64encode(sequence.routes.astype("<i2").tobytes()).decode()
        record["routes"] = {"shape": sequence.routes.shape, "int16": data}
    if sequence.images:
        record["images"] = list(map(_image_record, sequence.images))
    return record


def _image_record(image: PlacedImage) -> Record:
    # An image of the data is stored without its source. The resumed run finds it by its digest.
    place = {"start": image.start, "length": image.length, "grid": image.grid}
    return place | {"digest": image.digest, "source": "" if image.is_data else image.source}


def _episode(record: Record) -> Episode:
    sequences = [_sequence(each) for each in (record, *record["forks"])]
    episode = Episode(sequences, **{name: record[name] for name in _EPISODE_FIELDS})
    episode.texts = record.get("texts", {})
    if record["score"]:
        episode.score = Score(**record["score"])
    if record["environment"]:
        episode.environment = base64.b64decode(record["environment"])
    return episode


def _sequence(record: Record) -> Sequence:
    loss_mask = [int(version != NOT_SAMPLED) for version in record["versions"]]
    sequence = Sequence(record["tokens"], loss_mask, {}, record["logprobs"], record["versions"])
    sequence.images = [
        PlacedImage(i["start"], i["length"], tuple(i["grid"]), i["digest"], i["source"])
        for i in record.get("images", ())
    ]
    routes = record.get("routes")
    if routes:
        data = base64.b64decode(routes["int16"])
        sequence.routes = np.frombuffer(data, "<i2").reshape(routes["shape"])
    return sequence
