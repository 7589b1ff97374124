"""Each step prints one line with its main metrics, and one for each result of validation."""

import statistics
from collections import deque
from datetime import timedelta

from megarl.types import Metrics

# Each metric that a step has is shown, in this format and order.
_COLUMNS = {
    "critic/score/mean": "reward {:.3f}",
    "actor/sft_loss": "loss {:.3f}",
    "actor/dpo_loss": "DPO loss {:.3f}",
    "actor/dpo_accuracy": "accuracy {:.2f}",
    "distill/reverse_kl": "reverse KL {:.3f}",
    "response_length/mean": "length {:.0f}",
    "critic/vf_explained_var": "explained {:.2f}",
    "actor/entropy": "entropy {:.2f}",
    "actor/grad_norm": "grad {:.2f}",
    "training/rollout_probs_diff_max": "mismatch {:.0e}",
    "timing_s/step": "{:.1f} s",
}
_WHEN_NOT_ZERO = {
    "reward/unscored": "no score {:.0f}",
    "finish/observation": "reply too long {:.0%}",
    "partial/stale_token_ratio": "stale {:.0%}",
    "partial/oversample": "oversample {:.3g}",
    "filter/dropped_groups": "dropped {:.0f}",
    "filter/skipped_prompts": "skipped {:.0f}",
    "filter/score_before_filter": "reward before filter {:.3f}",
    "reward/failures": "REWARD FAILURES {:.0f}",
    "tools/failures": "TOOL FAILURES {:.0f}",
    "partial/restarted_episodes": "restarted episodes {:.0f}",
    "critic/skipped_updates": "SKIPPED CRITIC UPDATES {:.0f}",
    "actor/skipped_updates": "SKIPPED UPDATES {:.0f}",
}
_NO_FRESH_TOKENS = (
    "warning: this step trained on no fresh token, so nothing compared engine and trainer on the "
    "same weights. If partial/fresh_token_ratio stays 0, lower rollout.partial.oversample (with "
    "auto, max_stale_ratio), raise rollout.kv_cache_gb, or turn keep_kv off."
)


class Progress:
    """Formats each training step's metrics as progress lines for the terminal."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._recent_seconds: deque[float] = deque(maxlen=10)
        self._first_validation: Metrics = {}
        self._has_warned = False

    def lines(self, step: int, metrics: Metrics) -> list[str]:
        """Return the lines to print for a step. Step 0 has only those of validation."""
        label = f"step {step:>{len(str(self.steps))}}/{self.steps}"
        lines = []
        if "timing_s/step" in metrics:
            cells = [label, *_cells(metrics), f"ETA {self._time_left(step, metrics)}"]
            lines.append(" | ".join(cells))
        is_compared = "training/rollout_probs_diff_max" in metrics
        if is_compared and "training/fresh_probs_diff_max" not in metrics and not self._has_warned:
            self._has_warned = True
            lines.append(_NO_FRESH_TOKENS)
        results = [*self._validation(step, metrics), *_unscored_in_validation(metrics)]
        return lines + [f"{label} | validation {result}" for result in results]

    def _time_left(self, step: int, metrics: Metrics) -> timedelta:
        self._recent_seconds.append(metrics["timing_s/step"])
        seconds = statistics.fmean(self._recent_seconds) * (self.steps - step)
        return timedelta(seconds=round(seconds))

    def _validation(self, step: int, metrics: Metrics) -> list[str]:
        results = []
        for key, value in metrics.items():
            if not key.startswith("val-core/") or "/pass@" in key:
                continue
            source, _, measure = key.removeprefix("val-core/").rpartition("/")
            result = f"{source.removesuffix('/reward')} {measure} {value:.3f}"
            if key in self._first_validation:
                result += f" (before training: {self._first_validation[key]:.3f})"
            if step == 0:
                self._first_validation[key] = value
            results.append(result)
        return results


def _cells(metrics: Metrics) -> list[str]:
    cells = [form.format(metrics[key]) for key, form in _COLUMNS.items() if key in metrics]
    for key, value in metrics.items():
        if key.startswith("task/") and key.endswith("/score"):
            cells.append(f"{_middle(key)} {value:.3f}")
        elif key.startswith("task/") and key.endswith("/failures") and value:
            cells.append(f"{_middle(key)} FAILURES {value:.0f}")
    return cells + [
        form.format(metrics[key]) for key, form in _WHEN_NOT_ZERO.items() if metrics.get(key)
    ]


def _unscored_in_validation(metrics: Metrics) -> list[str]:
    results = []
    for key, count in metrics.items():
        if key.startswith("val-aux/") and key.endswith("/unscored") and count:
            failures = metrics.get(f"val-aux/{_middle(key)}/failures", 0)
            result = f"{_middle(key)}: no score for {count:.0f} of its samples"
            results.append(f"{result}, FAILURES {failures:.0f}" if failures else result)
    return results


def _middle(key: str) -> str:
    """Return the task or data source that stands between a metric's first and last part."""
    return key.partition("/")[2].rpartition("/")[0]
