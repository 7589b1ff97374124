"""Turns an agent's chat request into the tokens that the model continues.

Nothing constrains the sampling, since the trainer must know the distribution that was sampled. So
an output format and a choice of tools are put into words, and a forced call is begun in the prompt.
"""

import json
from dataclasses import dataclass

from megarl.envs.agent.history import History
from megarl.envs.agent.protocols.base import ChatRequest, OutputFormat
from megarl.renderers.beginnings import begun_answer, begun_call
from megarl.renderers.incremental import IncrementalParser
from megarl.renderers.turns import TurnParser
from megarl.types import PlacedImage


@dataclass(frozen=True)
class Prompt:
    """Holds the tokens of a call. None of them is trained with its reply.

    Attributes:
        context: the conversation, up to the start of the model's turn.
        begun: the first tokens of that turn: a prefill, or the start of a forced call.
    """

    context: list[int]
    images: list[PlacedImage]
    begun: list[int]

    def __len__(self) -> int:
        return len(self.context) + len(self.begun)


def prompt_of(request: ChatRequest, history: History, parser: TurnParser) -> Prompt:
    """Return the prompt for a chat request, on the tokens of the earlier call that it extends.

    Raises:
        UserError, ValueError: a part of the request would not reach the model.
    """
    resumed = _resumed(request, history, parser)
    if resumed:
        return resumed
    context, images = history.context(request.messages, request.tools, instruction_of(request))
    encoder = history.encoder
    begun = []
    if request.prefill:
        begun = begun_answer(parser, encoder, request.prefill, context, history.template_kwargs)
    elif request.tool_choice == "required":
        names = request.chosen_tools or request.tool_names
        begun = begun_call(parser, encoder, names, history.template_kwargs)
    return Prompt(context, images, begun)


def _resumed(request: ChatRequest, history: History, parser: TurnParser) -> Prompt | None:
    """Return an earlier reply's own tokens as the prompt, if the request prefills that reply."""
    if not request.prefill:
        return None
    reply = history.find([*request.messages, request.prefill], request.tools)
    if not reply or reply.instruction != instruction_of(request):
        return None
    context = reply.sequence.tokens[: reply.start]
    begun = reply.sequence.tokens[reply.start : reply.end]
    if begun[-1] in parser.renderer.stop_ids:
        begun.pop()
    # The tokens may hold more than the client has got, such as a stop string.
    turn, _ = IncrementalParser(parser, context, begun).whole([])
    if turn.content.strip() != request.prefill["content"].strip():
        return None
    thought = request.prefill.get("reasoning_content", turn.reasoning)
    if "".join(thought.split()) != "".join(turn.reasoning.split()):  # it may come in pieces
        return None
    return Prompt(context, reply.images, begun)


def instruction_of(request: ChatRequest) -> str:
    """Put a request's output format and its choice of tools into words for the model."""
    sentences = []
    if request.output_format:
        sentences.append(_about_format(request.output_format))
    names = ", ".join(request.chosen_tools)
    if request.tool_choice == "required" and len(request.chosen_tools) == 1:
        sentences.append(f"Call the tool {names} now.")
    elif request.tool_choice == "required":
        sentences.append(f"Call one of these tools now: {names}." if names else "Call a tool now.")
    elif names:
        sentences.append(f"Call no tools but these: {names}.")
    return "\n\n".join(sentences)


def _about_format(output: OutputFormat) -> str:
    lines = ["Give your final answer as one JSON object, with no other text."]
    if output.schema is not None:
        schema = f"the JSON schema {output.name}" if output.name else "this JSON schema"
        lines = [
            f"Give your final answer as JSON alone, with no other text. It must match {schema}:"
        ]
        lines.append(json.dumps(output.schema, ensure_ascii=False))
    if output.description:
        lines.append(output.description)
    return "\n".join(lines)
