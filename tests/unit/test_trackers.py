"""A resumed job continues its W&B and MLflow runs. Stand-ins keep the services' rules."""

import sys
from types import SimpleNamespace

import pytest
from accelerate import tracking

from megarl.config import load_config, stored_settings
from megarl.observability.trackers import RUN_IDS, Trackers
from megarl.utils.errors import UserError


class Service:
    """Stands in for accelerate's tracker and the server behind it. `runs` is the server's store."""

    runs = None

    def __init__(self, project, run_id=None, **options):
        assert "id" not in options or options["resume"] == "allow"
        self.project, self.wanted = project, run_id or options.get("id")
        self.mode = options.get("mode")

    def start(self):
        if self.wanted and self.wanted not in self.runs:
            raise LookupError(f"run {self.wanted} was deleted")
        name = self.wanted or f"{self.project}-{len(self.runs)}"
        self.stored = self.runs.setdefault(name, SimpleNamespace(rows=[], params={}))
        rows = self.stored.rows
        self.run = SimpleNamespace(id=name, resumed=bool(rows), step=rows and rows[-1][0] + 1)
        self.run.define_metric = self.finish = lambda *_, **__: None
        self.active_run = SimpleNamespace(info=SimpleNamespace(run_id=name), data=self.stored)

    def store_init_configuration(self, values):
        self.stored.params = self.stored.params | {k: str(v) for k, v in values.items()}

    def log(self, values, step, commit=False):
        self.stored.rows.append((step, values))


@pytest.fixture
def tags():
    return {}


@pytest.fixture
def job(monkeypatch, tmp_path, tags):
    """Logs some steps as one job would, and returns all runs that the service then has."""
    monkeypatch.setattr(Service, "runs", {})
    monkeypatch.setattr("accelerate.PartialState", lambda: None)
    monkeypatch.setattr(tracking, "WandBTracker", Service)
    monkeypatch.setattr(tracking, "MLflowTracker", Service)
    monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(set_tags=tags.update))

    def run(names, steps, *overrides):
        config = load_config(None, list(overrides))
        config.trainer.trackers.extend(names.split())
        trackers = Trackers(config.trainer, stored_settings(config), tmp_path)
        for step in steps:
            (tmp_path / "metrics.jsonl").touch()
            trackers.log(step, {"mean@4": step / 10})
        trackers.close()
        return Service.runs

    return run


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_only_a_resume_in_the_same_project_continues(job, tmp_path, name):
    job(name, [1, 2])
    job("", [3])
    assert [step for step, _ in job(name, [4])["megarl-0"].rows] == [1, 2, 4]
    assert list(job(name, [5], "trainer.project=other")) == ["megarl-0", "other-1"]
    (tmp_path / "metrics.jsonl").unlink()  # a new run sets it aside
    job("", [1])
    assert list(job(name, [2])) == ["megarl-0", "other-1", "megarl-2"]


def test_wandb_gets_repeated_steps_in_rising_rows(job):
    job("wandb", [1, 2, 3])
    rows = job("wandb", [2, 3, 4])["megarl-0"].rows
    assert [row for row, _ in rows] == [1, 2, 3, 4, 5, 6]
    assert [values["training/global_step"] for _, values in rows] == [1, 2, 3, 2, 3, 4]


def test_mlflow_keeps_its_parameters_and_tags_what_changed(job, tags):
    job("mlflow", [1], "trainer.steps=1")
    run = job("mlflow", [2], "trainer.steps=2")["megarl-0"]
    assert run.params["trainer.steps"] == "1" and tags == {"trainer.steps": 2}
    assert run.rows[-1] == (2, {"mean_at_4": 0.2})


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_deleted_run_does_not_stop_the_job(job, capsys, name):
    runs = job(name, [1])
    runs["elsewhere"] = runs.pop("megarl-0")
    job(name, [2])
    assert "starts a new run: run megarl-0 was deleted" in capsys.readouterr().err
    assert [step for step, _ in job(name, [3])["megarl-1"].rows] == [2, 3]


def test_a_spoiled_file_of_ids_is_named(job, tmp_path):
    job("wandb", [1])
    (tmp_path / RUN_IDS).write_text("{")
    with pytest.raises(UserError, match=r"trackers\.json: .* Delete it"):
        job("wandb", [2])


def test_wandb_goes_offline_without_a_login(job, monkeypatch, capsys):
    def start(self, start=Service.start):
        if self.mode != "offline":
            raise PermissionError("no API key")
        start(self)

    monkeypatch.setattr(Service, "start", start)
    assert len(job("wandb", [1])["megarl-0"].rows) == 1
    assert "W&B logs offline, for `wandb sync`: no API key" in capsys.readouterr().err
