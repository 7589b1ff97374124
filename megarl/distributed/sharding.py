"""Turns the sequences that the ranks hold, however unevenly, into a balanced `Batch`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from megarl.distributed.balance import dp_shards
from megarl.distributed.exchange import send_routes, send_to_trainers
from megarl.distributed.images import send_sources
from megarl.distributed.mesh import Mesh
from megarl.distributed.prefixes import Walk, depth_first, token_identities
from megarl.distributed.sequence_checks import (
    check_images,
    field_at_trained_tokens,
    known_routes,
    tokens_and_mask,
)
from megarl.types import (
    LAST_STAGE,
    LOSS_INPUT,
    MODEL_INPUTS,
    Batch,
    EpisodeId,
    FieldSpec,
    RouteSpec,
    Sequence,
    SequenceInfo,
)
from megarl.types.batches import SequenceList
from megarl.utils.errors import SharedUserError, UserError

# A sequence, or an inner list of sequences that stay together in one micro-batch.
SequenceOrList = Sequence | list[Sequence] | tuple[Sequence, ...]

_IDENTITIES = FieldSpec(torch.int64, (LAST_STAGE,), trained_only=False)


@dataclass
class _RankMetadata:
    """Holds the lengths and field names of a rank's sequences, which it sends to all ranks."""

    sequences: list[SequenceInfo] = field(default_factory=list)
    field_names: set[frozenset[str]] = field(default_factory=set)
    skipped: list[tuple[EpisodeId | None, int]] = field(default_factory=list)  # trained tokens
    routes_fit_bytes: bool = True  # no expert is above 255, or unknown
    identities_differ: bool = False  # from the token ids, because of images or replayed routes
    mistake: str | None = None


class _OwnSequences:
    """Checks the sequences that one rank passes, and keeps their tensors until they are sent.

    Each dict is keyed by a sequence's index, which counts through the inner lists.
    """

    def __init__(
        self,
        rank: int,
        vocabulary: int,
        context: int,
        image_token: int | None,
        with_fields: bool,
        route_spec: RouteSpec | None,
        replays_routes: bool,
    ) -> None:
        self.rank = rank
        self.vocabulary = vocabulary
        self.context = context
        self.image_token = image_token
        self.with_fields = with_fields
        self.route_spec = route_spec
        self.replays_routes = replays_routes

        self.count = 0
        self.metadata = _RankMetadata()
        self.sequences: dict[int, Sequence] = {}
        self.infos: dict[int, SequenceInfo] = {}
        self.inputs: dict[str, dict[int, torch.Tensor]] = {name: {} for name in MODEL_INPUTS}
        self.fields: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
        self.routes: dict[int, np.ndarray] = {}
        self.identities: dict[int, np.ndarray] = {}
        self.image_sources: dict[str, str] = {}  # by digest

    def add(self, item: SequenceOrList) -> None:
        if isinstance(item, list | tuple):
            first = self.count
            lengths = [self._add_sequence(sequence) for sequence in item]
            self._keep_together(list(range(first, self.count)), lengths)
        else:
            self._add_sequence(item)

    def _add_sequence(self, sequence: Sequence) -> int:
        """Validate a sequence, store it if it has trained tokens, and return the count of those."""
        index = self.count
        tokens, mask = tokens_and_mask(sequence, self.vocabulary, self.context)
        trained = int(mask.sum())
        if trained:
            check_images(sequence, self.image_token)
            fields = sequence.fields if self.with_fields else {}
            for name, value in fields.items():
                self.fields[name][index] = field_at_trained_tokens(name, value, mask)
            self.metadata.field_names.add(frozenset(fields))
            self.inputs["tokens"][index] = tokens
            self.inputs["loss_mask"][index] = mask

            if self.route_spec:
                routes = self.routes[index] = known_routes(sequence, self.route_spec)
                if routes.min(initial=0) < 0 or routes.max(initial=0) > 255:
                    self.metadata.routes_fit_bytes = False
            self.identities[index] = token_identities(sequence, tokens.numpy(), self.replays_routes)
            if not np.array_equal(self.identities[index], tokens.numpy()):
                self.metadata.identities_differ = True

            self.image_sources |= {image.digest: image.source for image in sequence.images}
            self.sequences[index] = sequence
            self.infos[index] = SequenceInfo(
                owner_rank=self.rank,
                index=index,
                length=len(tokens),
                trained=trained,
                episode_id=sequence.episode_id,
                images=tuple(replace(image, source="") for image in sequence.images),
                routed=len(self.routes.get(index, ())),
            )
        self.count += 1
        return trained

    def keep_episodes_together(self) -> None:
        """Make the sequences of each episode reach the loss as if they were one sequence."""
        episodes: dict[EpisodeId, list[int]] = defaultdict(list)
        for index, info in self.infos.items():
            if info.episode_id is not None and info.stays_with is None:
                episodes[info.episode_id].append(index)
        for indices in episodes.values():
            if len(indices) > 1:
                trained = sum(self.infos[index].trained for index in indices)
                self._keep_together(indices, [trained])

    def _keep_together(self, indices: list[int], lengths: list[int]) -> None:
        kept = [index for index in indices if index in self.infos]
        if kept:
            together = SequenceList(self.rank, kept[0], tuple(lengths))
            for index in kept:
                self.infos[index] = replace(self.infos[index], stays_with=together)


def shard_sequences(
    mesh: Mesh,
    sequences: Iterable[SequenceOrList],
    vocabulary: int,
    context: int,
    skipped: Iterable[Sequence] = (),
    with_fields: bool = True,
    whole_episodes: bool = False,
    route_spec: RouteSpec | None = None,
    replays_routes: bool = False,
    counts_shared: bool = True,
    image_token: int | None = None,
) -> Batch:
    """Balance all ranks' sequences over the data-parallel ranks, and send their tensors there.

    All ranks call this together, and a mistake in any rank's sequences raises on all. A sequence
    without trained tokens is neither computed nor counted in the loss's denominators.

    Args:
        sequences: those that this rank holds. An inner list stays in one micro-batch, in order.
        skipped: sequences that count in the loss's denominators, but are not computed.
        with_fields: whether to send the loss's inputs too.
        whole_episodes: keeps the sequences of each episode in one micro-batch, as one sequence.
        route_spec: says which layers' routes each rank gets. Without it none are sent.
        replays_routes: sequences then share a token only if the engine gave it the same experts.
        counts_shared: balances the ranks as if shared prefixes were computed once.
        image_token: the id of the model's image placeholder, if it has one.
    """
    rank = mesh.world.rank
    own = _OwnSequences(
        rank, vocabulary, context, image_token, with_fields, route_spec, replays_routes
    )
    own.metadata.skipped = [(sequence.episode_id, sum(sequence.loss_mask)) for sequence in skipped]
    for item in sequences:
        try:
            own.add(item)
        except UserError as error:
            own.metadata.mistake = f"sequence {own.count} on rank {rank}: {error}"
            break
    if whole_episodes:
        own.keep_episodes_together()
    # A group has one owner, so each owner's prefix tree is enough to balance the ranks by.
    own.metadata.sequences = depth_first(list(own.infos.values()), list(own.identities.values()))

    with mesh.world.dispatching():
        gathered = mesh.world.all_gather(own.metadata)
        for metadata in gathered:
            if metadata.mistake:
                raise SharedUserError(metadata.mistake)
        batch = _balanced_batch(mesh, gathered, counts_shared)
        _send_tensors(mesh, batch, own, gathered)
        identities_differ = any(metadata.identities_differ for metadata in gathered)
        batch.walk = _walk_of_shard(mesh, batch, own.identities if identities_differ else None)
        send_sources(mesh, batch, own.image_sources)
    batch.own_sequences = own.sequences
    return batch


def _balanced_batch(mesh: Mesh, gathered: list[_RankMetadata], counts_shared: bool) -> Batch:
    """Assign the sequences to the data-parallel ranks, and count the loss's denominators."""
    infos = [info for metadata in gathered for info in metadata.sequences]
    counted = [(info.episode_id, info.trained) for info in infos]
    counted += [pair for metadata in gathered for pair in metadata.skipped]

    episode_tokens = Counter[EpisodeId]()
    without_episode = 0  # each such sequence counts as an episode
    for episode_id, trained in counted:
        if episode_id is None:
            without_episode += 1
        else:
            episode_tokens[episode_id] += trained
    return Batch(
        shards=dp_shards(infos, mesh.dp_size, counts_shared),
        dp_rank=mesh.coordinate.dp_rank,
        total_tokens=sum(trained for _, trained in counted),
        total_episodes=len(episode_tokens) + without_episode,
        episode_tokens=episode_tokens,
    )


def _send_tensors(
    mesh: Mesh, batch: Batch, own: _OwnSequences, gathered: list[_RankMetadata]
) -> None:
    """Fill a batch's `inputs`, `fields` and `routes` on the pipeline stages that read them."""
    transfers = []
    for name, spec in MODEL_INPUTS.items():
        transfers.append((batch.inputs, name, spec, own.inputs[name]))
    for name in _common_field_names(gathered):
        transfers.append((batch.fields, name, LOSS_INPUT, own.fields[name]))

    for destination, name, spec, tensors in transfers:
        received = send_to_trainers(mesh, batch, spec, tensors)
        if received is not None:
            destination[name] = received

    if own.route_spec and any(info.routed for shard in batch.shards for info in shard):
        fit_bytes = all(metadata.routes_fit_bytes for metadata in gathered)
        dtype = torch.uint8 if fit_bytes else torch.int16
        batch.routes = send_routes(mesh, batch, own.route_spec, own.routes, dtype)


def _common_field_names(gathered: list[_RankMetadata]) -> list[str]:
    name_sets = {names for metadata in gathered for names in metadata.field_names}
    all_names = frozenset[str]().union(*name_sets)
    lacking = sorted(name for names in name_sets for name in all_names - names)
    if lacking:
        raise SharedUserError(f"some sequences have the field {lacking[0]!r} and others lack it")
    return sorted(all_names)


def _walk_of_shard(mesh: Mesh, batch: Batch, own_identities: dict[int, np.ndarray] | None) -> Walk:
    """Build the prefix tree of this rank's shard, whose sequences may have several owners.

    Args:
        own_identities: None if the token ids alone say which tokens are the same.
    """
    identities = batch.inputs.get("tokens")
    if own_identities is not None:
        tensors = {index: torch.from_numpy(array) for index, array in own_identities.items()}
        identities = send_to_trainers(mesh, batch, _IDENTITIES, tensors)
    walk = None
    if mesh.coordinate.is_collector:  # the stages in the middle see no tokens
        walk = depth_first(batch.shard, [tensor.numpy() for tensor in identities or ()])
    return list(mesh.broadcast(walk))
