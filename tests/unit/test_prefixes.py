"""The prefix tree, from tokens to DP shards, micro-batches and segments."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.distributed.balance import dp_shards, micro_batches
from megarl.distributed.prefixes import depth_first, pruned, token_identities
from megarl.training.packing import Layout, tree_segments
from megarl.types import Sequence, SequenceInfo
from megarl.types.batches import SequenceList

# Of so few tokens, sequences share much, repeat each other and end inside each other.
TOKENS = st.lists(st.lists(st.sampled_from([0, 256]), min_size=2, max_size=12), max_size=14)


def walk_of(sequences, episodes=None):
    infos = [SequenceInfo(0, index, len(tokens), 1) for index, tokens in enumerate(sequences)]
    if episodes:
        infos = [replace(s, stays_with=SequenceList(0, s.index % episodes, ())) for s in infos]
    return depth_first(infos, [np.array(tokens) for tokens in sequences])


def segments_of(walk):
    return tree_segments(walk, {info: info.index for info in walk})


def size_of(walk):
    return sum(segment.length for segment in segments_of(walk))


def read_back(sequences, walk):
    """Each sequence's inputs as the model sees them, by following its last segment's history."""
    if not (segments := segments_of(walk)):
        return {}
    layout = Layout(segments, torch.device("cpu"))
    row = np.concatenate([sequences[s.row][s.start :][: s.length] for s in segments])
    histories = {r: layout.history(n) for n, s in enumerate(segments) for r in s.rows}
    for places in histories.values():
        assert layout.positions[places].tolist() == list(range(len(places)))
    assert layout.uses.tolist() == np.bincount(np.concatenate([*histories.values()])).tolist()
    return {index: row[places].tolist() for index, places in histories.items()}


@given(TOKENS)
def test_each_history_is_computed_once(sequences):
    histories = {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens))}
    assert size_of(walk_of(sequences)) == len(histories)


@given(TOKENS, st.integers(0, 6), st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_micro_batches_hold_each_sequence_once_within_the_budget(
    sequences, least_saving, budget, stages, counts_shared
):
    parts = micro_batches(pruned(walk_of(sequences), least_saving), budget, stages, counts_shared)
    found = sorted(pair for part in parts for pair in read_back(sequences, part).items())
    assert found == list(enumerate(tokens[:-1] for tokens in sequences))
    for part in parts:
        size = size_of(part) if counts_shared else sum(s.length - 1 for s in part)
        assert size <= budget or len(part) == 1


@given(TOKENS, st.integers(1, 4), st.integers(1, 40), st.integers(1, 3))
def test_the_sequences_of_a_list_stay_side_by_side(sequences, episodes, budget, dp_size):
    walk = walk_of(sequences, episodes)
    for parts in (dp_shards(walk, dp_size), cut := micro_batches(pruned(walk, 2), budget, 2)):
        ids = [[s.stays_with.first_index for s in part] for part in parts]
        runs = [id for part in ids for n, id in enumerate(part) if part[n - 1 : n] != [id]]
        assert sorted(runs) == sorted({s.stays_with.first_index for s in walk})
    for part in cut:
        assert read_back(sequences, part) == {s.index: sequences[s.index][:-1] for s in part}


@given(TOKENS, st.integers(1, 9))
def test_each_sequence_goes_to_one_dp_rank(sequences, dp_size):
    shards = dp_shards(walk := walk_of(sequences), dp_size)
    assert len(shards) == dp_size
    assert Counter(s for shard in shards for s in shard) == Counter(walk)


def forks(mark, history, lengths):
    return [[mark] * history + [100 + n] * length for n, length in enumerate(lengths)]


def test_shares_are_even_although_one_group_is_long():
    groups = [forks(0, 10, [400] * 8), *(forks(n, 10, [20] * 8) for n in range(1, 8))]
    shards = dp_shards(walk_of([tokens for group in groups for tokens in group]), dp_size=4)
    loads = [sum(s.length - 10 for s in shard) for shard in shards]
    assert max(loads) < 1.1 * sum(loads) / 4


def test_forks_of_a_long_history_stay_together():
    walk = walk_of(forks(0, 2000, [20] * 8) + forks(1, 2000, [20] * 8))
    for parts in (
        dp_shards(walk, 2),
        micro_batches(walk, 3000, 4),
        micro_batches(walk, 1024, 1, stretches=True),
    ):
        assert list(map(size_of, parts)) == [2000 + 8 * 19] * 2
    assert len(micro_batches(walk, 1024, 1)) == 16


def test_a_prefix_too_short_to_pay_is_not_split_off():
    def lengths(history, common):
        pair = [[0] * history + tokens for tokens in forks(1, common, [5, 5])]
        return [s.length for s in segments_of(pruned(walk_of([[0] * history + [2, 2], *pair]), 2))]

    assert lengths(10, 1) == [10, 5, 5, 1]
    assert lengths(10, 2) == [10, 2, 4, 4, 1]
    assert lengths(1000, 2) == [1000, 6, 6, 1]  # a segment would copy 1,000 keys to save 2 tokens
    assert lengths(1000, 20) == [1000, 20, 4, 4, 1]


def test_replayed_routes_are_part_of_a_token():
    def identities(*routes, replays=True):
        sequence = Sequence([5, 5, 5], [0, 0, 1], routes=np.array(routes, np.int16)[:, None])
        return token_identities(sequence, np.array(sequence.tokens), replays)

    first = identities([0, 1], [0, 3])
    assert (first == identities([1, 0], [1, 2])).tolist() == [True, False, True]
    assert identities([0, 1], [0, 3], replays=False).tolist() == [5, 5, 5]
