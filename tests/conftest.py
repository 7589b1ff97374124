import functools
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the gpu tests on the CPU")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not on_gpu or config.getoption("rehearse"):
        # The other tests run on the CPU everywhere: they need more ranks than most have GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    import torch

    if not (gpus := torch.cuda.device_count()) or on_gpu != items:
        raise pytest.UsageError("the gpu tests need a GPU (or --rehearse), and a run of their own")
    too_wide = [item for item in items if item.callspec.params["layout"][0] > gpus]
    config.hook.pytest_deselected(items=too_wide)
    items[:] = [item for item in items if item not in too_wide]


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of one of the small random models, by name."""
    from tests.support import fallback
    from tests.support.families import write_family
    from tests.support.models import MODELS, write_model
    from tests.support.vision import write_vision_model

    @functools.cache
    def folder(name):
        if name.endswith("+tower"):
            name = name.removesuffix("+tower")
            return write_vision_model(tmp_path_factory.mktemp(name), name)
        if name in fallback.SETTINGS or name in fallback.OTHERS:
            return fallback.write_any(tmp_path_factory.mktemp(name), name)
        if name not in MODELS:
            return write_family(tmp_path_factory.mktemp(name), name)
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


@pytest.fixture
def run(ranks, layout):
    """Runs one of the trainer's cases at the test's layout."""
    return lambda case, folder, *args, **kwargs: ranks(layout[0]).run(
        case, folder, layout[1:], *args, **kwargs
    )
