"""Checkpoints on disk, with a kill at every point of a save."""

import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from megarl.checkpoint import checksums
from megarl.checkpoint.episodes import read_groups, write_groups
from megarl.checkpoint.format import FORMAT, Manifest, read_manifest, write_manifest
from megarl.checkpoint.manager import CheckpointManager
from megarl.types import Episode, Group, Score, Sequence, StreamState, TaskProgress
from megarl.utils.errors import UserError


class Killed(BaseException):
    pass


def save(manager, step, cursor=0, index=None, keep=1):
    (manager.draft / "tensors").mkdir(parents=True)
    (manager.draft / "tensors" / ".metadata").write_bytes(pickle.dumps(index))
    (manager.draft / "tensors" / "data").write_text("weights")
    pool = StreamState([TaskProgress("default", cursor, 0)])
    write_manifest(manager.draft, Manifest(step, step, 0, "float32", "", "", {}, {}, pool))
    return manager.publish(step, keep)


@pytest.mark.parametrize("step", [1, 2], ids=["the same step again", "a later step"])
def test_a_kill_at_any_point_leaves_a_whole_checkpoint(tmp_path, step):
    outcomes = []
    for point in itertools.count():
        manager, calls = CheckpointManager(tmp_path / str(point)), itertools.count()
        save(manager, 1, cursor=10)

        def mortal(function, point=point, calls=calls):
            def call(*args, **kwargs):
                if next(calls) == point:
                    raise Killed
                return function(*args, **kwargs)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in [
                (Path, "write_text"),
                (Path, "rename"),
                (os, "fsync"),
                (os, "unlink"),
            ]:
                patch.setattr(owner, name, mortal(getattr(owner, name)))
            try:
                save(manager, step, cursor=20)
                break
            except Killed:
                pass
        manager.tidy()
        outcomes.append(manager.newest(pytest.fail)[1].pool.tasks[0].cursor)
        assert not list(manager.folder.glob(".*"))
    assert outcomes == sorted(outcomes) and set(outcomes) == {10, 20}
    assert [path.name for path in manager.folder.iterdir()] == [f"step_{step}"]


def test_a_damaged_checkpoint_is_passed_over_aloud_and_never_means_starting_over(tmp_path):
    manager, warnings = CheckpointManager(tmp_path), []
    older, newer = save(manager, 9, keep=2), save(manager, 10, keep=2)
    assert manager.newest(pytest.fail)[0] == newer
    (newer / "tensors" / "data").write_text("wei")
    assert manager.newest(warnings.append)[0] == older
    assert "tensors/data has 3 bytes instead of 7" in warnings[0]
    shutil.rmtree(older / "tensors")
    with pytest.raises(UserError, match="no checkpoint can be resumed"):
        manager.newest(warnings.append)


def test_a_newer_format_is_refused(tmp_path):
    manifest = save(CheckpointManager(tmp_path), 1) / "manifest.json"
    checksum = checksums.of_text(json.dumps({"format": 99}))
    manifest.write_text(json.dumps({"format": 99, "checksum": checksum}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        CheckpointManager(tmp_path).newest(pytest.fail)


def test_the_tensor_index_cannot_run_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="mkdir, which has no place there"):
        read_manifest(save(CheckpointManager(tmp_path / "manager"), 1, index=Planted()))
    assert not (tmp_path / "ran").exists()


def test_an_episode_with_forks_comes_back_whole(tmp_path):
    forks = [Sequence([1, 2], [0, 1], {}, [0.0, -1.5], [-1, version]) for version in (3, 4)]
    opening, score = [{"role": "user", "content": "?"}], Score(0.5, {"acc": 1.0})
    episode = Episode(forks, "stop", score, cache_version=3, messages=opening, opening=opening)
    episode.rewards, episode.extras, episode.environment = [0.5], {"a": 1}, b"\0"
    write_groups(tmp_path, 0, [Group(7, [episode])])
    assert read_groups(tmp_path, 0) == [Group(7, [episode])]


@pytest.mark.parametrize("digit", [0, 1, 2, 7])
def test_a_changed_format_number_is_damage_and_no_newer_format(tmp_path, digit):
    manager, warnings = CheckpointManager(tmp_path), []
    older, newer = save(manager, 1, keep=2), save(manager, 2, keep=2)
    file = newer / "manifest.json"
    file.write_text(file.read_text().replace(f'"format": {FORMAT}', f'"format": {digit}'))
    assert manager.newest(warnings.append)[0] == older
    assert "does not match its checksum" in warnings[0]
