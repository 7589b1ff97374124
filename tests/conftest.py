import functools
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# The suite runs on the CPU everywhere, since its layouts need more ranks than most have GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of one of the small random models, by name."""
    from tests.support.models import MODELS, write_model

    @functools.cache
    def folder(name):
        return write_model(tmp_path_factory.mktemp(name), **MODELS[name])

    return folder


@pytest.fixture(scope="session")
def ranks():
    """A running world, by size. Starting one costs far more than a test in it."""
    from tests.support.worlds import Ranks

    worlds = {}
    yield lambda size: worlds.setdefault(size, Ranks(size))
    for world in worlds.values():
        world.close()
