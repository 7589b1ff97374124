"""Loss aggregation (verl's `loss_agg_mode`): how the tokens' losses become one number."""

from megarl.types import Batch, SequenceInfo


def token_weight(
    aggregation: str, batch: Batch, response_limit: int, sequence: SequenceInfo
) -> float:
    """The factor on the loss of each token of `sequence`.

    The denominators count the whole batch, so the weighted losses simply add up over micro-batches
    and ranks, and the gradient does not depend on how the batch is split. As "seq" counts
    a whole episode, also one of several sequences.
    """
    tokens = batch.episode_tokens[sequence.episode] if sequence.episode_id else sequence.trained
    denominators = {
        "token-mean": batch.total_tokens,
        "seq-mean-token-sum": batch.total_episodes,
        "seq-mean-token-mean": batch.total_episodes * tokens,
        "seq-mean-token-sum-norm": batch.total_episodes * response_limit,  # Dr. GRPO's
    }
    return 1 / denominators[aggregation]
