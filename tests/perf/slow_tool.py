"""An environment for `megarl bench rollout`, in which one call in ten takes two seconds."""

import random
import time


def reply(messages, extra_info):
    if random.Random(repr(messages)).random() < 0.1:
        time.sleep(2)
    return [{"role": "user", "content": "Go on."}]
