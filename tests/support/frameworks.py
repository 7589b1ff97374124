"""Agents on other people's frameworks, with default settings but for where they send calls."""

import functools
import sys

import pydantic

QUESTION = "How many bolts are in stock?"
CUE = "~"  # only the tool's result has it
_ARGUMENTS = '", "arguments": {"item": "bolts"}}\n</tool_call>'
# For `write_responder`: a whole turn, and the rest of a call that has been begun.
REPLIES = {
    "\n": ('<tool_call>\n{"name": "stock' + _ARGUMENTS, '{"count": 7}'),
    '"': ("stock" + _ARGUMENTS, 'final_result", "arguments": {"count": 7}}\n</tool_call>'),
}
_OTHER_HOSTS = []


class Count(pydantic.BaseModel):
    count: int


@functools.cache
def _stay_on_loopback():
    """Make this process refuse, before it happens, any look-up of a host or connection to one."""

    def check(event, arguments):
        host = None
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        if host not in (None, "127.0.0.1", b"127.0.0.1"):
            _OTHER_HOSTS.append(host)
            raise ConnectionRefusedError(host)

    sys.addaudithook(check)


async def _pydantic_ai(base_url, stock, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=base_url, api_key="any")
    model = infer_model("openai:policy", lambda name: provider)
    agent = Agent(model, output_type=Count, tools=[stock])
    if streams:
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()
    return (await agent.run(QUESTION)).output


async def _langchain(base_url, stock, streams):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="policy", base_url=base_url, api_key="any", streaming=streams)
    messages = [("user", QUESTION)]
    messages.append(await model.bind_tools([stock]).ainvoke(messages))
    messages += [tool(stock).invoke(call) for call in messages[-1].tool_calls]
    return await model.with_structured_output(Count).ainvoke(messages)


async def _agents_sdk(base_url, stock, streams):
    import agents

    provider = agents.OpenAIProvider(base_url=base_url, api_key="any")
    config = agents.RunConfig(model_provider=provider, tracing_disabled=True)  # they go to OpenAI
    clerk = agents.Agent("clerk", tools=[agents.function_tool(stock)], output_type=Count)
    if not streams:
        return (await agents.Runner.run(clerk, QUESTION, run_config=config)).final_output
    result = agents.Runner.run_streamed(clerk, QUESTION, run_config=config)
    async for _ in result.stream_events():
        pass
    return result.final_output


FRAMEWORKS = {"pydantic_ai": _pydantic_ai, "langchain": _langchain, "agents_sdk": _agents_sdk}


async def agent(row, base_url):
    """Returns the count that the framework has parsed, after one look-up with the right item."""
    _stay_on_loopback()
    looked_up = []

    def stock(item: str) -> str:
        """Gives the number of pieces of an item that are in stock."""
        looked_up.append(item)
        return f"{CUE}7"

    result = await FRAMEWORKS[row["framework"]](base_url, stock, row["streams"])
    assert (looked_up, _OTHER_HOSTS) == (["bolts"], [])
    return result.count
