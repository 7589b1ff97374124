"""Declares the keys under `rollout`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.fields import PER_TASK, WITH_VALIDATION, Condition, Share, UserCode
from megarl.utils.command import Command
from megarl.utils.errors import UserError

TopK = Annotated[int, Field(ge=-1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Oversample = Literal["auto"] | Annotated[float, Field(ge=1)]
ENVIRONMENT_NAMES: list[str] = []  # of the kinds that `register_environment` has added

WITH_PARTIAL_ROLLOUT = Condition(
    "rollout.partial.mode", lambda config: config.rollout.partial.mode != "none"
)
WITH_CARRIED_GROUPS = Condition(
    "rollout.partial.mode and a max_age above 0",
    lambda config: config.rollout.partial.mode != "none" and config.rollout.partial.max_age,
)
WITH_AUTO_OVERSAMPLE = Condition(
    "rollout.partial.oversample=auto", lambda config: config.rollout.partial.is_auto
)
WITH_SAMPLED_VALIDATION = Condition(
    "data.val_files and a rollout.val_temperature above 0",
    lambda config: config.data.val_files and config.rollout.val_temperature,
)
WITH_TURNS = Condition(
    "rollout.environment or rollout.tools", lambda config: config.rollout.has_environment
)
WITH_PROGRAM = Condition("rollout.agent_command", lambda config: config.rollout.agent_command)
WITHOUT_PROGRAM = Condition(
    "rollout.environment or rollout.tools", lambda config: not config.rollout.agent_command
)


@dataclass
class PartialConfig:
    mode: Literal["none", "stop", "budget"] = "none"
    """`stop` or `budget`; see [partial rollout](partial-rollout.md)"""
    max_age: Annotated[NonNegativeInt, WITH_PARTIAL_ROLLOUT] = 2
    """no trained token is more versions than this behind the policy that starts the step"""
    oversample: Annotated[Oversample, WITH_CARRIED_GROUPS] = 1.25
    """groups in flight over `data.batch_size`; at most `max_age` + 1. `auto`:
    [chosen during the run](partial-rollout.md#choosing-the-settings)"""
    keep_kv: bool = False
    """keep unfinished requests and their KV cache across the update"""
    max_stale_ratio: Annotated[Share, WITH_AUTO_OVERSAMPLE] = 0.5
    """with `oversample=auto`, the most of the trained tokens that may come from older versions"""

    @property
    def is_auto(self) -> bool:
        """Tell whether partial rollout's `oversample` is "auto", and so is tuned during the run."""
        return self.oversample == "auto" and self.mode != "none" and self.max_age > 0


@dataclass
class RolloutConfig:
    n: PositiveInt = 8
    """samples for each prompt; at least 2 where the advantage compares them"""
    max_response_length: Annotated[PositiveInt | None, PER_TASK] = None
    """sampled tokens of one sample, over all its turns. Unset: 512, at most half the total"""
    max_total_length: Annotated[int | None, Field(ge=2), PER_TASK] = None
    """prompt, answers and observations together. Unset: the model's context"""
    temperature: NonNegativeFloat = 1.0
    """applied by engine and trainer alike. The model's `generation_config.json` is not used"""
    top_k: TopK = 0
    """sample from the likeliest k tokens. The trainer's log-probs are over the
    [same tokens](algorithms.md#top-k-and-top-p). 0 and -1 are off"""
    top_p: TopP = 1.0
    """then from the fewest of them that hold this share of the probability. 1 is off"""
    stop: Annotated[list[str], PER_TASK] = field(default_factory=list)
    """strings that end a turn, with the token that completes them"""
    val_n: Annotated[PositiveInt, WITH_VALIDATION] = 1
    """samples for each validation prompt"""
    val_temperature: Annotated[NonNegativeFloat, WITH_VALIDATION] = 0.0
    """0 is greedy"""
    val_top_k: Annotated[TopK, WITH_SAMPLED_VALIDATION] = 0
    """as `top_k`, for validation"""
    val_top_p: Annotated[TopP, WITH_SAMPLED_VALIDATION] = 1.0
    """as `top_p`, for validation"""
    tensor_parallel: PositiveInt = 1
    """ranks of one engine; independent of the trainer's layout"""
    tensor_parallel_optional: bool = False
    """use 1 instead, with a note, if the ranks or the model do not allow that size"""
    calculate_log_probs: bool = True
    """the engine's log-probs, for the mismatch metrics and importance weights. When false none are
    computed or sent"""
    kv_cache_gb: PositiveFloat | None = None
    """for each rank. CPU: what the requests need, up to 2. GPU: what is left of [the engine's
    share](gpu.md#memory). Unset: automatic"""
    sleep: bool | None = None
    """the engine gives up its memory while the trainer works. On CPU it frees none. Unset: on GPU,
    unless `keep_kv`"""
    cuda_graphs: bool | None = None
    """the engine compiles the model and captures CUDA graphs. Off, it starts sooner and decodes
    slower. Unset: on GPU"""
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    """further [arguments for vLLM](gpu.md#engine-arguments), as in
    `rollout.engine_kwargs.max_num_seqs=256`"""
    deterministic: bool = False
    """stops and refills follow engine steps, not the clock. On CPU a run without partial rollout,
    filter or environment always repeats, if its KV cache holds all requests"""
    environment: Annotated[str | None, UserCode(ENVIRONMENT_NAMES), PER_TASK] = None
    """`FILE.py:NAME`, a [function or a class](tools.md) that answers the model's turns"""
    agent: Annotated[str | None, UserCode(), PER_TASK] = None
    """`FILE.py:NAME`, a program that [calls the policy as it would call OpenAI](agents.md)"""
    agent_command: Annotated[str | None, PER_TASK] = None
    """the command line of [any program as the agent](agent-programs.md), run for each episode"""
    max_programs: Annotated[PositiveInt | None, WITH_PROGRAM, PER_TASK] = None
    """the most of those that run at once, for each engine. Unset: 4 for each of its CPU cores, up
    to 64"""
    tools: Annotated[list[str], UserCode(("calculator",)), PER_TASK] = field(default_factory=list)
    """`calculator` or `FILE.py:NAME`, or a list of these; see [tools](tools.md)"""
    mcp_servers: Annotated[list[str], PER_TASK] = field(default_factory=list)
    """command lines of MCP servers, whose tools the model may call"""
    tool_format: Annotated[str, WITH_TURNS, PER_TASK] = "auto"
    """how the model [writes a call](tools.md#formats): the name of one of vLLM's tool parsers, or
    `none`. `auto`: as the chat template does"""
    max_turns: Annotated[PositiveInt, WITH_TURNS, PER_TASK] = 8
    """the model's turns, or an agent's calls, in one episode"""
    max_observation_length: Annotated[PositiveInt, WITH_TURNS, WITHOUT_PROGRAM, PER_TASK] = 1024
    """tokens between two turns, the template's included"""
    tool_workers: Annotated[PositiveInt, WITH_TURNS, WITHOUT_PROGRAM, PER_TASK] = 16
    """the most calls of tools or of an environment function that run at once, for each engine"""
    episode_workers: Annotated[PositiveInt, WITH_TURNS, WITHOUT_PROGRAM, PER_TASK] = 4
    """processes that one engine's environment instances or agents share"""
    tool_timeout_s: Annotated[PositiveFloat, WITH_TURNS, PER_TASK] = 60.0
    """for the reply to one turn, or for an agent's next call"""
    max_tool_failure_rate: Annotated[Share, WITH_TURNS, PER_TASK] = 0.5
    """the run ends if more than this share of the latest episodes, or of tools' calls, failed"""
    partial: PartialConfig = field(default_factory=PartialConfig)

    @property
    def has_environment(self) -> bool:
        return self.may_give_rewards or self.has_tools

    @property
    def may_give_rewards(self) -> bool:
        """Tell whether an environment or an agent is named, which may score episodes itself."""
        return bool(self.environment or self.agent or self.agent_command)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.mcp_servers)

    def check(self) -> None:
        """Refuse `rollout` settings of tools, environment and agent that cannot work together."""
        if self.environment and self.has_tools:
            key = "rollout.tools" if self.tools else "rollout.mcp_servers"
            raise UserError(f"{key} is an environment itself. Drop it or rollout.environment.")
        if self.agent and self.agent_command:
            raise UserError(
                "rollout.agent and rollout.agent_command both name the agent. Drop one."
            )
        if (self.agent or self.agent_command) and (self.environment or self.has_tools):
            key = "rollout.agent" if self.agent else "rollout.agent_command"
            raise UserError(f"{key} brings its own tools and environment. Drop those keys.")
        if self.agent_command is not None:
            Command.read("rollout.agent_command", self.agent_command)
        if self.has_tools and self.tool_format == "none":
            raise UserError("with rollout.tool_format=none no tool could be called. Drop that key.")
        if "" in self.stop:
            raise UserError("rollout.stop has an empty string, which would end every turn at once")
