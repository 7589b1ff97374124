"""Takes the place of `megarl.judge.server`, with the judge's vLLM on the pretend H100."""

import importlib

from megarl.judge import server


def install():
    importlib.import_module("tests.support.pretend_h100").install()


async def start(architecture, arguments):
    install()
    return await server.start_vllm(architecture, arguments)


if __name__ == "__main__":
    server.main(start)
elif __name__ == "__mp_main__":  # in vLLM's own processes
    install()
