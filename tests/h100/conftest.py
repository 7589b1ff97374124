import pytest

from tests.support.worlds import Ranks

pytest.register_assert_rewrite("tests.h100.cases", "tests.h100.plain", "tests.h100.remote")


@pytest.fixture(scope="package")
def h100s(tmp_path_factory):
    """A running world of pretend H100s, by size."""
    worlds = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))
        yield lambda size: worlds.setdefault(size, Ranks(size, pretend_h100=True))
    for world in worlds.values():
        world.close()
