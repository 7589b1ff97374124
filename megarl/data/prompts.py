from megarl.data.stream import Prompts as Prompts
