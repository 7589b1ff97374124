"""Builds the transcript of a finished episode for the reward, and gives the episode its score."""

import concurrent.futures
import math
from collections.abc import Callable
from concurrent.futures import Future

from megarl.data.store import Row
from megarl.renderers.chat import Renderer
from megarl.renderers.messages import BEGUN
from megarl.renderers.pictures import tagged
from megarl.rewards.transcript import Transcript
from megarl.rollout.task_rows import TaskRow
from megarl.tasks.task import Task
from megarl.types import Episode, EpisodeId, Group, Score


class Scoring:
    """Scoring sends finished episodes to their task's reward, and takes their scores in.

    Args:
        wake: is told, from any thread, of each episode whose score has arrived.

    Attributes:
        pending: the episodes that the reward is working on.
        given: the scores that episodes have been given.
    """

    def __init__(self, wake: Callable[[EpisodeId], None]) -> None:
        self.pending: dict[EpisodeId, tuple[Future[Score], TaskRow, Episode]] = {}
        self.given: list[Score] = []
        self._wake = wake

    def ask(self, source: TaskRow, group: Group, index: int) -> None:
        """Have a finished episode scored. A reward that takes groups waits for the group's last."""
        reward = source.task.reward
        renderer = source.task.renderer
        indices = range(len(group.episodes)) if reward and reward.takes_groups else [index]
        episodes = {(group.id, each): group.episodes[each] for each in indices}
        if any(id in self.pending or episode.finish is None for id, episode in episodes.items()):
            return
        # The step comes from the tokens, so that scoring again after a resume gives the same.
        sequences = [sequence for episode in episodes.values() for sequence in episode.sequences]
        step = max(0, *(max(sequence.versions, default=0) for sequence in sequences))
        transcripts = {}
        for id, episode in episodes.items():
            if episode.score is not None:
                continue
            episode.text = response_text(episode, renderer)
            if reward is None or episode.failure:
                self._set_score(source, episode, None)
            else:
                transcripts[id] = transcript(source.row, episode, renderer, step)
        if reward and transcripts:
            futures = reward.submit(source.row, list(transcripts.values()))
            for id, future in zip(transcripts, futures, strict=True):
                self._await(id, future, source, episodes[id])

    def receive(self, id: EpisodeId) -> None:
        """Give an episode its score, if the reward's answer has arrived."""
        if id not in self.pending or not self.pending[id][0].done():
            return
        future, source, episode = self.pending.pop(id)
        judged = future.result()
        assert source.task.reward
        source.tally.counts["failures"] += judged.failure is not None
        source.task.reward.failure_rate.record(judged.failure, source.tally.episodes_per_step)
        self._set_score(source, episode, judged)

    def wait_for_all(self) -> list[EpisodeId]:
        """Wait until the reward has answered for every pending episode, and return their ids."""
        concurrent.futures.wait([future for future, _, _ in self.pending.values()])
        return sorted(self.pending)

    def _await(
        self, id: EpisodeId, future: Future[Score], source: TaskRow, episode: Episode
    ) -> None:
        self.pending[id] = future, source, episode
        future.add_done_callback(lambda _: self._wake(id))

    def _set_score(self, source: TaskRow, episode: Episode, judged: Score | None) -> None:
        episode.score = final_score(episode, judged, source.task.environment.gives_reward)
        self.given.append(episode.score)
        source.tally.counts[failures_metric(source.task)] += episode.score.failure is not None


def failures_metric(task: Task) -> str:
    """Name the metric that counts a task's failed episodes, dropped groups included."""
    return f"task/{task.name}/failures"


def response_text(episode: Episode, renderer: Renderer) -> str:
    """Decode all that follows an episode's prompt, observations too, as verl's `solution_str`."""
    texts = (renderer.decode(s.tokens[s.prompt_length :]) for s in episode.sequences)
    return "\n\n".join(texts)


def own_words(row: Row, episode: Episode, renderer: Renderer) -> str:
    """Decode the model's own turns without their reasoning.

    The math reward reads only these, since an environment may quote any answer.
    """
    begun = ""  # the start of the first turn, if the prompt ends inside it
    opening = episode.opening or row.messages
    if opening and opening[-1]["role"] == "assistant" and episode.last_message is None:
        begun = opening[-1]["content"]
    replies = (*episode.messages, episode.last_message or {})
    prefills = [reply["content"][: reply[BEGUN]] for reply in replies if reply.get(BEGUN)]
    answers = []
    for sequence in episode.sequences:
        for start, end in sequence.turn_spans:
            if prefills:  # with which an agent has begun some of the turns
                context = renderer.decode(sequence.tokens[:start], False)
                begun = max(filter(context.endswith, prefills), key=len, default="")
            text = begun + renderer.decode(sequence.tokens[start:end], False)
            answers.append(renderer.answer_of(sequence.tokens[:start], text))
            begun = ""
    return "\n\n".join(answers)


def transcript(row: Row, episode: Episode, renderer: Renderer, step: int) -> Transcript:
    """Gather the whole conversation of a finished episode, whoever has written its prompt."""
    last_message = episode.last_message
    if last_message is None:
        last_turn = renderer.decode(episode.sequence.last_turn)
        last_message = {"role": "assistant", "content": last_turn}
    return Transcript(
        prompt=[tagged(message) for message in episode.opening or row.messages],
        completion=[tagged(message) for message in (*episode.messages, last_message)],
        text=episode.text,
        own_words=own_words(row, episode, renderer),
        completion_ids=[t for s in episode.sequences for t in s.tokens[s.prompt_length :]],
        step=step,
        is_rows_prompt=not episode.opening,
    )


def final_score(episode: Episode, judged: Score | None, has_own_rewards: bool) -> Score:
    """Combine what the environment and the reward function have said of a finished episode.

    The result has a value only if nothing has failed, and nothing that gives rewards was cut off.

    Args:
        judged: the reward function's score. None if there is no such function, or if the episode
            has failed and was not shown to it.
        has_own_rewards: the environment gives rewards itself.
    """
    if judged and not has_own_rewards:
        return judged
    judged = judged or Score(None)
    parts = [*episode.rewards, episode.final_reward, judged.value]
    total = math.fsum(part for part in parts if part is not None)
    extras = episode.extras | judged.extras
    texts = episode.texts | judged.texts
    failure = episode.failure or judged.failure
    if failure:
        return Score(None, extras, failure, so_far=total, texts=texts)
    if not has_own_rewards:
        return judged
    if episode.is_cut:
        return Score(None, extras, is_cut=True, so_far=total, texts=texts)
    passed = extras["acc"] >= 1 if "acc" in extras else judged.passed
    return Score(total, extras, passed=passed, texts=texts)
