"""The policy loss. It sees trained tokens only, so it needs no mask and no NaN can pass one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megarl.algo import corrections
from megarl.algo.tally import Tally, tally
from megarl.config import AlgorithmConfig
from megarl.records import Batch, Summary


@dataclass
class Trained:
    """The trained tokens of one micro-batch, in one flat row."""

    log_probs: torch.Tensor
    entropy: torch.Tensor
    fields: dict[str, torch.Tensor]
    rows: Sequence[Summary]

    def per_token(self, per_row: Sequence[float]) -> torch.Tensor:
        counts = torch.tensor([row.sampled for row in self.rows], dtype=torch.long)
        values = torch.tensor(per_row, dtype=torch.float32).repeat_interleave(counts)
        return values.to(self.log_probs.device)


def clipped_loss(
    ratio: torch.Tensor, advantages: torch.Tensor, algorithm: AlgorithmConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """PPO's loss for each token, with the dual clip, and where the first clip took hold."""
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    loss = torch.where(clipped > plain, clipped, plain)
    loss = torch.where(advantages < 0, loss.minimum(-advantages * algorithm.clip_dual), loss)
    return loss, clipped > plain


def k3(log_probs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    gap = corrections.log_ratio(reference, log_probs)
    return gap.expm1() - gap


@dataclass(frozen=True)
class PolicyLoss:
    algorithm: AlgorithmConfig
    response_limit: int
    corrects_rollout: bool

    def token_share(self, row: Summary, batch: Batch) -> float:
        """What one token of `row` weighs in the loss of the whole optimizer step."""
        sequences = batch.total_sequences
        denominators = {
            "token-mean": batch.total_tokens,
            "seq-mean-token-sum": sequences,
            "seq-mean-token-mean": sequences * row.sampled,
            "seq-mean-token-sum-norm": sequences * self.response_limit,
        }
        return 1 / denominators[self.algorithm.aggregation]

    def __call__(self, trained: Trained, batch: Batch) -> tuple[torch.Tensor, Tally]:
        """This micro-batch's part of the loss. The parts add up over micro-batches and ranks."""
        algorithm, log_probs, fields = self.algorithm, trained.log_probs, trained.fields
        share = trained.per_token([self.token_share(row, batch) for row in trained.rows])
        advantages = trained.per_token([batch.advantages[row.key] for row in trained.rows])
        # Until the step's first update, the policy is still the old policy.
        old = fields.get("old_log_probs", log_probs.detach())
        ratio = corrections.log_ratio(log_probs, old).exp()
        per_token, is_clipped = clipped_loss(ratio, advantages, algorithm)
        stats = tally(pg_clipfrac=is_clipped, ppo_kl=old - log_probs, entropy=trained.entropy)

        if (mu := fields.get("logprobs")) is not None:
            fresh_cache = trained.per_token([row.fresh_cache for row in trained.rows]).bool()
            fresh = fresh_cache & (fields["versions"] == batch.version)
            stats |= corrections.compare(old, mu, fresh)
            if self.corrects_rollout:
                weights = corrections.token_weights(old, mu, algorithm.correction_cap)
                per_token = per_token * weights
                stats |= tally(importance_weight=weights)

        loss = (per_token * share).sum()
        stats |= tally(pg_loss=loss)
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * (trained.entropy * share).sum()
        if algorithm.kl_coef:
            kl = (k3(log_probs, fields["ref_log_probs"]) * share).sum()
            loss = loss + algorithm.kl_coef * kl
            stats |= tally(kl_loss=kl)
        return loss, stats
