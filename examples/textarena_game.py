"""Trains on a one-player game of TextArena (Guertler et al., 2025). Needs the extra `textarena`.

python examples/textarena_game.py [key=value ...], or the same under torchrun.
"""

import sys
from typing import Any

import megarl


class Game:
    """This plays one TextArena game with the model.

    Its methods are async so that no two games run at once: TextArena seeds the global generator.
    """

    async def reset(self, row: dict[str, Any]) -> list[dict[str, str]]:
        import textarena

        self.game = textarena.make(f"{row['game']}-raw")
        self.game.reset(num_players=1, seed=row["seed"])
        return self.news()

    async def step(self, message: dict[str, Any]) -> dict[str, Any]:
        done, _ = self.game.step(action=message["content"])
        if not done:
            return {"messages": self.news()}
        rewards, _ = self.game.close()
        return {"reward": rewards[0], "done": True}

    def news(self) -> list[dict[str, str]]:
        """Return what the game has said since the last move, without its echo of player 0."""
        _, observations = self.game.get_observation()
        text = "\n".join(text for sender, text, _ in observations if sender != 0)
        return [{"role": "user", "content": text}]


if __name__ == "__main__":
    keys = [
        "model.path=Qwen/Qwen3-0.6B",
        "data.chat_template_kwargs.enable_thinking=false",
        "trainer.output_dir=outputs/textarena",
        "rollout.max_turns=12",
        "rollout.max_total_length=2048",
    ]
    megarl.train(
        megarl.load_config(None, [*keys, *sys.argv[1:]]),
        train_data=[{"game": "GuessTheNumber-v0", "seed": seed} for seed in range(1000)],
        environment=Game,
    )
