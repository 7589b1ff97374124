"""Episodes as records: the dumps, the report's examples, and `megarl generate`'s output."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from megarl.data.prompts import Prompts
from megarl.formulas.advantages import Advantages
from megarl.images import thumbnail
from megarl.observability.report.runs import EXAMPLES, ROLLOUTS
from megarl.observability.run_folder import Record, RunFolder, json_lines
from megarl.renderers.chat import Renderer
from megarl.renderers.pictures import TAG
from megarl.rollout.simulation import lengths_of
from megarl.types import Episode, Rollout, Sequence

_STEPS_WITH_EXAMPLES, _EXAMPLES_A_STEP = 20, 8


def sample_records(rollout: Rollout, prompts: Prompts, renderer: Renderer) -> Iterator[Record]:
    """One for each sequence that this rank owns."""
    for (group, index), episode in sorted(rollout.episodes.items()):
        assert episode.score is not None
        for number, sequence in enumerate(episode.sequences):
            start = sequence.prompt_length
            yield {
                "group": group,
                "row": prompts.row(group).number,
                "sample": index,
                "sequence": number,
                "score": episode.score.value,
                "reward": episode.score.value,
                "finish": episode.finish,
                "turns": episode.turns,
                "prompt": _as_read(sequence, 0, start, renderer),
                "response": renderer.decode(sequence.tokens[start:]),
                "tokens": sequence.tokens,
                "versions": sequence.versions,
            } | ({"logprobs": sequence.logprobs} if rollout.has_logprobs else {})


def _as_read(sequence: Sequence, start: int, end: int, renderer: Renderer) -> str:
    """These tokens as text, with one mark in place of each image's many tokens."""
    images = [image for image in sequence.images if start <= image.start < end]
    edges = [start, *(edge for i in images for edge in (i.start, i.start + i.length)), end]
    spans = zip(edges[::2], edges[1::2], strict=True)
    return TAG.join(renderer.decode(sequence.tokens[a:b], skip_special=False) for a, b in spans)


def _thumbnails(sequence: Sequence, start: int, end: int) -> Record:
    shown = [thumbnail(image.source) for image in sequence.images if start <= image.start < end]
    return {"images": shown} if shown else {}


def _conversations(episode: Episode, renderer: Renderer) -> list[list[Record]]:
    """Each sequence as what the model read and wrote in alternation, with its turn's reward."""
    rewards = iter(episode.turn_rewards)
    conversations = []
    for sequence in episode.sequences:
        parts: list[Record] = []
        for (_, last), (start, end) in itertools.pairwise([(0, 0), *sequence.turn_spans]):
            context = {"role": "context", "text": _as_read(sequence, last, start, renderer)}
            parts.append(context | _thumbnails(sequence, last, start))
            text = renderer.decode(sequence.tokens[start:end], skip_special=False)
            parts.append({"role": "model", "text": text, "reward": next(rewards, None)})
        conversations.append(parts)
    return conversations


@dataclass
class SampleLog:
    """What the run's folder keeps of each step's episodes. All ranks call `add` together."""

    folder: RunFolder
    prompts: Prompts
    renderer: Renderer
    steps: int
    dumps_all: bool
    replicas: int

    def add(self, step: int, rollout: Rollout, advantages: Advantages) -> None:
        if self.dumps_all:
            self._dump(step, rollout, advantages)
        if not self.folder.writes:
            return
        if rollout.engine_cost:  # for the report's advice on partial rollout
            line = {"step": step, "replicas": self.replicas, "cost": rollout.engine_cost}
            self.folder.append(ROLLOUTS, [line | {"lengths": lengths_of(rollout.summaries)}])
        if step in (1, self.steps) or step % math.ceil(self.steps / _STEPS_WITH_EXAMPLES) == 0:
            self._add_examples(step, rollout)

    def _add_examples(self, step: int, rollout: Rollout) -> None:
        """One group that lies on this rank, for `megarl report`."""
        records: list[Record] = []
        for episode in (e for g in rollout.groups[:1] for e in g.episodes[:_EXAMPLES_A_STEP]):
            assert episode.score is not None
            first, decode = episode.sequences[0], self.renderer.decode
            record = {
                "step": step,
                "prompt": _as_read(first, 0, first.prompt_length, self.renderer),
                "response": decode(first.tokens[first.prompt_length :]),
                "score": episode.score.value,
                "finish": episode.finish,
            }
            if episode.turns > 1 or any(reward is not None for reward in episode.turn_rewards):
                record["conversations"] = _conversations(episode, self.renderer)
            elif not records:  # the group shares its prompt
                record |= _thumbnails(first, 0, first.prompt_length)
            records.append(record)
        self.folder.append(EXAMPLES, records)

    def _dump(self, step: int, rollout: Rollout, advantages: Advantages) -> None:
        own = list(sample_records(rollout, self.prompts, self.renderer))
        for record in own:
            id = record["group"], record["sample"]
            record.update(reward=advantages.rewards[id], advantage=advantages.advantages[id])
        records = itertools.chain.from_iterable(self.folder.world.gather(own))
        if self.folder.writes:
            (folder := self.folder.path / "samples").mkdir(exist_ok=True)
            ordered = sorted(records, key=lambda record: (record["group"], record["sample"]))
            (folder / f"step_{step}.jsonl").write_text(json_lines(ordered))
