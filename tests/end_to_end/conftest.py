import pytest

from tests.support.runs import arguments, train_in_place


@pytest.fixture
def train(ranks, model_folder, tmp_path):
    """Trains a small model on a running world, and returns the run's folder."""

    def run(size, *overrides, model="llama", function=train_in_place):
        settings = arguments(model_folder(model), tmp_path, *overrides)
        ranks(size).run(function, settings)
        given = dict(setting.split("=", 1) for setting in settings)
        return tmp_path / given["trainer.output_dir"]

    return run
