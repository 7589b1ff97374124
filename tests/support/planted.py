"""Faults that a run's record must bring to light."""

BAD_ROW = 9


def one_row_too_large(data_source, solution_str, ground_truth, extra_info):
    share = sum(character.isupper() for character in solution_str) / (len(solution_str) + 1)
    scale = 100 if ground_truth == BAD_ROW else 1
    return {"score": scale * share, "share": share, "why": f"scaled by {scale}\n\x1b[2J\ud800"}


class Sandbox:
    """Its service is down for the rows from `down_from` on."""

    def reset(self, row):
        self.is_down = row["answer"] >= row["down_from"]
        return [{"role": "user", "content": row["question"]}]

    def step(self, message):
        if self.is_down:
            raise ConnectionError("the sandbox is down")
        return {"reward": len(set(message["content"])) / 24, "done": True}


def miss_a_sync(world, overrides, number):
    """Train with an engine that keeps its weights where it should take the `number`th."""
    from unittest import mock

    from megarl.rollout.engine import VllmEngine
    from tests.support.runs import train_in_place

    load = VllmEngine.load_weights
    calls = []

    def load_but_once(engine, tensors):
        calls.append(engine)
        return list(tensors) if len(calls) == number else load(engine, tensors)

    with mock.patch.object(VllmEngine, "load_weights", load_but_once):
        train_in_place(world, overrides)
