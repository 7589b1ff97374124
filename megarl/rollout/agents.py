"""This name is kept only until its last importer has moved to rollout/runner.py."""

from megarl.rollout.episodes import EpisodeRunner


class AgentRunner(EpisodeRunner):
    pass
