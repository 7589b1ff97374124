"""SmolVLM learns to count the shapes in made-up pictures.

python examples/count_shapes.py [key=value ...], or the same under torchrun.
"""

import random
import re
import sys
from typing import Any

from PIL import Image, ImageDraw

import megarl

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SIDE = 512
CELL = 128


def row(seed: int) -> dict[str, Any]:
    """Draw one to five shapes, each in a cell of its own, and return a row that asks how many."""
    rng = random.Random(seed)
    count = 1 + seed % 5
    image = Image.new("RGB", (SIDE, SIDE), "white")
    draw = ImageDraw.Draw(image)
    corners = range(0, SIDE, CELL)
    for left, top in rng.sample([(x, y) for x in corners for y in corners], count):
        size = rng.randint(50, 100)
        x, y = (edge + rng.randint(5, CELL - size - 5) for edge in (left, top))
        shape = rng.choice([draw.ellipse, draw.rectangle])
        shape((x, y, x + size, y + size), fill=rng.choice(COLOURS))
    question = "<image>How many shapes are in the picture? Answer with a number."
    return {"prompt": question, "images": [image], "answer": count, "data_source": "shapes"}


def reward(data_source: str, solution_str: str, ground_truth: int, extra_info: Any) -> float:
    return float(re.findall(r"\d+", solution_str) == [str(ground_truth)])


if __name__ == "__main__":
    keys = [
        "model.path=HuggingFaceTB/SmolVLM-256M-Instruct",
        "model.vision.split=false",  # one tile of 64 tokens, in place of 17
        "trainer.output_dir=outputs/count_shapes",
        "rollout.max_response_length=6",
        "rollout.temperature=1.5",  # the model is sure of its wrong counts, and must try others
        "data.batch_size=10",
        "data.shuffle=false",  # each step gets every count twice
        "actor.lr=5e-6",
        "actor.lr_schedule=linear",
        "trainer.steps=20",
        "trainer.eval_every=10",
    ]
    megarl.train(
        megarl.load_config(None, [*keys, *sys.argv[1:]]),
        train_data=[row(seed) for seed in range(100, 300)],
        val_data=[row(seed) for seed in range(100)],
        reward=reward,
    )
