"""Calls vLLM's tool parsers without its server."""

import json
import logging
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tool_parsers import ToolParserManager

# Some parsers demand these in the vocabulary, although only their streaming mode reads ids.
_DEMANDED = {"<|python_tag|>": -1, "[TOOL_CALLS]": -2}
# A policy in training writes malformed calls all the time, and each would log a traceback.
for _name in ("vllm.tool_parsers", "vllm.parser"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class _AddedTokensOnly:
    """This wrapper hides most of a tokenizer's vocabulary, which each new parser copies (0.1 s)."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def get_vocab(self) -> dict[str, int]:
        return _DEMANDED | dict(self._tokenizer.get_added_vocab())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def names() -> list[str]:
    """Return the names of all tool parsers that vLLM has."""
    return list(ToolParserManager.list_registered())


def parse(
    name: str, tokenizer: Any, text: str, tools: list[dict[str, Any]]
) -> tuple[str, list[dict[str, Any]]]:
    """Split a turn into the text outside its tool calls, and each call's name and arguments.

    Args:
        name: The name of one of vLLM's tool parsers.
        tools: The tools' schemas, from which formats without JSON take the arguments' types.
    """
    request = ChatCompletionRequest(messages=[], tools=tools)
    parser = ToolParserManager.get_tool_parser(name)(_AddedTokensOnly(tokenizer), request.tools)
    found = parser.extract_tool_calls(text, request)
    return found.content or "", [
        {"name": c.function.name, "arguments": json.loads(c.function.arguments or "{}")}
        for c in found.tool_calls
    ]
