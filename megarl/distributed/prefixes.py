"""Builds the prefix tree (trie) of some sequences: tokens with the same history are one node.

A tree is kept as its depth-first walk: the sequences in the order of their tokens, each with the
number of first tokens that it shares with the one before. Any two sequences then share the least of
the numbers between them. A node of the tree is a range of indices into the walk.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xxhash

from megarl.types import Sequence, SequenceInfo

Walk = list[SequenceInfo]
# Each branch attends to its own copy of its history's keys. About this many of them cost as much as
# a token does in the linear layers.
KEYS_PER_TOKEN = 128


def token_identities(sequence: Sequence, tokens: np.ndarray, replays_routes: bool) -> np.ndarray:
    """Return a number for each token, such that equal prefixes give equal hidden states.

    The result is int64, [length]. It is the token's id, mixed with whatever else the model reads
    at that token: an image, or the experts that the engine chose.
    """
    identities = tokens.astype(np.int64)
    if replays_routes and sequence.routes is not None and len(sequence.routes):
        experts = np.sort(sequence.routes[: len(tokens)])  # their order changes nothing
        identities[: len(experts)] ^= _row_hashes(experts.reshape(len(experts), -1))
    for image in sequence.images:  # one token is enough, since it is in all later ones' history
        identities[image.start] ^= xxhash.xxh64_intdigest(image.digest.encode()) >> 1
    return identities


def _row_hashes(rows: np.ndarray) -> np.ndarray:
    """Hash each row of small integers to an int64, as a sum with fixed random factors."""
    factors = np.asarray(np.random.PCG64(0).random_raw(rows.shape[1])).view(np.int64)
    hashes: np.ndarray = np.einsum("ij,j->i", rows + 1, factors)
    return hashes


def depth_first(sequences: list[SequenceInfo], identities: list[np.ndarray]) -> Walk:
    """Order sequences so that common prefixes are neighbours, and note how much each shares.

    Sequences that must stay together follow the first of them, whatever their tokens are.

    Args:
        identities: for each sequence its `token_identities`.
    """
    inputs = [tokens[:-1] for tokens in identities]  # the last token is only ever a target
    by_tokens = sorted(range(len(inputs)), key=lambda place: inputs[place].tobytes())
    neighbours: dict[object, list[int]] = {}
    for place in by_tokens:
        neighbours.setdefault(sequences[place].stays_with or place, []).append(place)

    walk = []
    previous = np.empty(0)
    for place in itertools.chain.from_iterable(neighbours.values()):
        walk.append(replace(sequences[place], shared=_common_length(previous, inputs[place])))
        previous = inputs[place]
    return walk


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def fork(walk: Walk, node: range) -> tuple[int, list[range]]:
    """Return how many first tokens all sequences of a tree's node share, and its children."""
    if len(node) == 1:
        return walk[node.start].length - 1, []
    depth = min(walk[place].shared for place in node[1:])
    later_starts = [place for place in node[1:] if walk[place].shared == depth]
    edges = [node.start, *later_starts, node.stop]
    return depth, [range(start, stop) for start, stop in itertools.pairwise(edges)]


def pruned(walk: Walk, least_saving: int) -> Walk:
    """Return a prefix tree without the shared prefixes that are too short to be worth sharing.

    Each branch computes the tokens of such a prefix for itself. A prefix must save `least_saving`
    tokens, and more after a long history, whose keys are copied for it.
    """
    result = list(walk)
    pending = [(range(len(walk)), 0)] if walk else []  # a node, and where its own tokens start
    while pending:
        node, start = pending.pop()
        depth, branches = fork(walk, node)
        saving = (depth - start) * (len(branches) - 1)
        if saving < least_saving + depth // KEYS_PER_TOKEN:
            depth = start
            for branch in branches[1:]:
                result[branch.start] = replace(walk[branch.start], shared=start)
        pending += [(branch, depth) for branch in branches if len(branch) > 1]
    return result


def subtree(walk: Walk, runs: list[range]) -> Iterator[SequenceInfo]:
    """Yield the prefix tree of only those sequences whose indices lie in the ranges `runs`."""
    previous_stop = None
    for run in sorted(runs, key=lambda run: run.start):
        shared = 0
        if previous_stop is not None:
            shared = min(sequence.shared for sequence in walk[previous_stop : run.start + 1])
        yield replace(walk[run.start], shared=shared)
        yield from walk[run.start + 1 : run.stop]
        previous_stop = run.stop
