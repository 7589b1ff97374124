"""Starts a job's judges on all engine replicas, and hands their memory back and forth."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from megarl.config import Config
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.judge import arguments
from megarl.judge.model import USUAL_NODE, JudgeModel
from megarl.judge.process import Judge


@dataclass
class Judges:
    """Holds the judges that a job's rewards call. All ranks call each method together.

    Each engine replica has its own copy of each, on its own devices, so no call leaves a host. Only
    its leader, which runs the rewards, starts the processes.
    """

    world: World
    config: Config
    members: list[Judge] = field(default_factory=list)
    are_asleep: bool = False

    @property
    def models(self) -> tuple[JudgeModel, ...]:
        return tuple(judge.model for judge in self.members)

    def judge_for(self, model: JudgeModel) -> Judge:
        """Return the judge that serves a model, which is added if there is none yet."""
        if model not in self.models:
            self.members.append(Judge(model, self.config.trainer.timeout_s))
        return self.members[self.models.index(model)]

    def start(self, sleeps: bool) -> None:
        """Start the judges, or wake those that run already.

        Args:
            sleeps: whether `sleep` will be called.
        """
        engine_ranks = self.config.rollout.tensor_parallel

        def start(judge: Judge) -> None:
            if self.world.rank % engine_ranks or judge.is_started:
                judge.wake()
                return
            first = int(os.environ["LOCAL_RANK"])
            local_ranks = range(first, first + judge.model.tensor_parallel(engine_ranks))
            settings = arguments.engine_arguments(judge.model, self.config, sleeps)
            judge.start(settings, arguments.environment(local_ranks))

        self._on_all_replicas(start)
        self.are_asleep = False

    def sleep(self) -> None:
        """Let the rewards that call a judge finish, and then free the judges' GPU memory."""
        self._on_all_replicas(Judge.sleep)
        self.are_asleep = bool(self.members)

    def wake(self) -> None:
        """Take back the judges' GPU memory, which the trainer must have left."""
        self._on_all_replicas(Judge.wake)
        self.are_asleep = False

    def close(self) -> None:
        """End this rank's judges. It needs no other rank."""
        for judge in self.members:
            judge.close()

    def _on_all_replicas(self, action: Callable[[Judge], None]) -> None:
        """Act on each judge while all ranks wait, since it also lies on the GPUs of TP peers.

        A peer must not allocate meanwhile: vLLM checks that sleep has left more memory free.
        """
        if not self.members:
            return
        self.world.barrier()
        with failing_together(self.world):
            for judge in self.members:
                action(judge)


def ranks_beside_leader(world: World, engine_ranks: int) -> int:
    """Count the ranks of an engine replica that are on its leader's node, at the least.

    All ranks call this together.
    """
    local_ranks = world.all_gather(int(os.environ["LOCAL_RANK"]))
    if world.size % engine_ranks:  # the job is only planned
        return USUAL_NODE
    counts = []
    for leader in range(0, world.size, engine_ranks):
        places = range(engine_ranks)
        counts.append(sum(local_ranks[leader + i] == local_ranks[leader] + i for i in places))
    return min(counts)
