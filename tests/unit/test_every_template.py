"""Random conversations come out whole and rightly masked under every real chat template.

`MEGARL_CONVERSATIONS=30` makes that many for each template.
"""

import os
import random

import pytest

from megarl.utils.errors import UserError
from tests.support.conversations import JUDGES, Conversation
from tests.support.templates import published_models, trl_models

MODELS = trl_models() | published_models()
COUNT = int(os.environ.get("MEGARL_CONVERSATIONS", 2))


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_is_whole_or_refused_by_name(tmp_path, name):
    renderer = MODELS[name].renderer(tmp_path)
    for number in range(COUNT):
        seeded = random.Random(f"{name} {number}")
        conversation = Conversation(seeded, renderer.reads_images, is_ordinary=number % 2 == 0)
        for judge in JUDGES:
            try:
                judge(renderer, conversation)
            except (ValueError, UserError) as refusal:
                # Only a role that the template does not know is a reason to refuse.
                assert not conversation.is_ordinary and "narrator" in str(refusal)


def test_the_templates_are_there():
    assert len(trl_models()) > 100
