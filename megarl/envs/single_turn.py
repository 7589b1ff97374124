"""Without tools, an environment or an agent, an episode is the model's one answer."""

from megarl.envs.base import Environment
from megarl.envs.play import Play


class SingleTurn(Environment):
    """The model answers the row's prompt once, and nothing replies."""

    has_turns = False
    counted = ()

    async def play(self, play: Play) -> None:
        await play.turn()
