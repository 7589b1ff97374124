"""Skips prompts that keep giving groups which dynamic sampling drops.

After GRESO (Zheng et al., 2025, "Act Only When It Pays", arXiv:2506.02177): a prompt whose last z
groups were all constant is sampled with probability p ** z. Here p is fixed, and the probability
has a floor, so that a prompt comes back once the model has grown into it.
"""

import base64
import hashlib
import zlib
from collections.abc import Iterable

from megarl.data.stream import Prompts

_LEAST_PROBABILITY = 0.05


class PromptHistory:
    """Counts for each prompt how many times in a row dynamic sampling has dropped its group.

    All ranks hold the same counts, which change only between steps. `tasks` is the number of the
    run's tasks, by which a group's id gives its position among the prompts.
    """

    def __init__(
        self, prompts: Prompts, retry_probability: float, seed: int, tasks: int = 1
    ) -> None:
        self._prompts = prompts
        self._retry_probability = retry_probability
        self._seed = seed
        self._tasks = tasks
        self._streaks = bytearray(len(prompts))

    def skips(self, group: int) -> bool:
        """Draw whether to skip a group's prompt because dynamic sampling has kept dropping it."""
        streak = self._streaks[self._index(group)]
        digest = hashlib.blake2b(f"retry {self._seed} {group}".encode(), digest_size=6).digest()
        draw = int.from_bytes(digest) / 2**48
        return draw >= max(self._retry_probability**streak, _LEAST_PROBABILITY)

    def record(self, trained: Iterable[int], dropped: Iterable[int]) -> None:
        """Update each prompt's count of consecutive drops, after a step's dynamic sampling."""
        outcomes = dict.fromkeys(trained, False) | dict.fromkeys(dropped, True)
        for group, is_dropped in sorted(outcomes.items()):
            index = self._index(group)
            self._streaks[index] = min(self._streaks[index] + 1, 255) if is_dropped else 0

    def state(self) -> str:
        """Encode each prompt's count of consecutive drops for a checkpoint, in zlib and base64."""
        return base64.b64encode(zlib.compress(self._streaks)).decode()

    def restore(self, state: str) -> None:
        self._streaks = bytearray(zlib.decompress(base64.b64decode(state)))

    def _index(self, group: int) -> int:
        return self._prompts.index(group // self._tasks)
