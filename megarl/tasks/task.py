"""A task is one source of episodes: rows, the way to play them, a reward and limits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarl.types import Episode

if TYPE_CHECKING:
    from megarl.data.stream import Prompts
    from megarl.envs.base import Environment
    from megarl.models.spec import ModelSpec
    from megarl.renderers.chat import Renderer
    from megarl.rewards.reward import Reward
    from megarl.rollout.sampling import Sampling


@dataclass
class Task:
    """A task holds all that is needed to turn one set of rows into scored episodes.

    A run has one or more. Validation has Task objects of its own, with other rows and sampling
    settings, which share the environment with training.

    Attributes:
        name: the key under `tasks`, or `DEFAULT_TASK`.
        environment: what answers the model's turns. A single turn is an environment too.
        reward: scores a finished episode, on top of what its environment has given.
        grade: called once with a group's episodes, when all have their `Score`. It sets each
            episode's `reward`, and returns False to drop the group. Without it the reward is the
            score, and every group is kept.
        teacher: the model that distillation compares this task's tokens with.
    """

    name: str
    prompts: "Prompts"
    renderer: "Renderer"
    environment: "Environment"
    reward: "Reward | None"
    sampling: "Sampling"
    grade: Callable[[list[Episode]], bool] | None = None
    teacher: "ModelSpec | None" = None

    @property
    def is_scored(self) -> bool:
        """Tell whether a reward function or the environment gives this task's episodes a score."""
        return self.reward is not None or self.environment.gives_reward

    @property
    def longest_sequence(self) -> int:
        """Return the most tokens that one of this task's sampled sequences can reach."""
        return self.sampling.longest_sequence(self.prompts.longest)
