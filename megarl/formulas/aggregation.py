"""Weighs the tokens' losses so that they sum to one number (verl's `loss_agg_mode`)."""

from megarl.types import Batch, SequenceInfo


def token_weight(
    aggregation: str, batch: Batch, response_limit: int, sequence: SequenceInfo
) -> float:
    """Return the factor by which the loss of each trained token of a sequence is multiplied.

    The denominators count the whole batch. So the weighted losses add up over micro-batches and
    ranks, and the gradient does not depend on how the batch is split. "seq" in the name of an
    aggregation means a whole episode, also one that has several sequences.
    """
    if sequence.episode_id is None:
        episode_tokens = sequence.trained
    else:
        episode_tokens = batch.episode_tokens[sequence.episode_id]
    denominators = {
        "token-mean": batch.total_tokens,
        "seq-mean-token-sum": batch.total_episodes,
        "seq-mean-token-mean": batch.total_episodes * episode_tokens,
        "seq-mean-token-sum-norm": batch.total_episodes * response_limit,  # Dr. GRPO's
    }
    return 1 / denominators[aggregation]
