"""The real W&B, offline, and the real MLflow on a local store."""

import json
import sys

from megarl.config import load_config, stored_settings
from megarl.observability.trackers import Trackers

METRIC = "val-core/openai/gsm8k/reward/mean@4"
SECRET = "Zq81-vault77"
WITH_SECRET = f"reward.kwargs.api_key={SECRET}"


def job(folder, name, steps):
    keys = [f"trainer.trackers={name}", f"trainer.steps={steps[-1]}", WITH_SECRET]
    config = load_config(None, keys)
    trackers = Trackers(config.trainer, stored_settings(config), folder)
    for step in steps:
        (folder / "metrics.jsonl").touch()
        trackers.log(step, {METRIC: step / 4})
    trackers.close()


def files_with_the_secret(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def wandb_records(file):
    """A short log is one block: a header, then records with a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position = file.read_bytes(), 7
    assert len(data) < 2**15
    while position < len(data):
        length = int.from_bytes(data[position + 4 : position + 6], "little")
        yield Record.FromString(data[position + 7 : (position := position + 7 + length)])


def test_wandb_offline(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}
    for name, value in (settings | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR"), tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.setattr(sys, "argv", ["megarl", "train", WITH_SECRET])
    import wandb

    job(tmp_path, "wandb", [0, 1])
    job(tmp_path, "wandb", [1, 2])  # resumed
    wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    assert [(row["training/global_step"], row[METRIC]) for row in rows] == [
        (s, s / 4) for s in (0, 1, 1, 2)
    ]
    ((project, _),) = {(r.run.project, r.run.run_id) for r in records if r.HasField("run")}
    assert project == "megarl"
    assert files_with_the_secret(tmp_path) == []


def test_mlflow_on_a_local_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "true")
    import mlflow

    job(tmp_path, "mlflow", [0, 1])
    job(tmp_path, "mlflow", [2])  # resumed
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("megarl").experiment_id])
    history = client.get_metric_history(run.info.run_id, METRIC.replace("@", "_at_"))
    assert [(point.step, point.value) for point in history] == [(s, s / 4) for s in range(3)]
    assert (run.data.params["trainer.steps"], run.data.tags["trainer.steps"]) == ("1", "2")
    assert run.info.status == "FINISHED"
    assert files_with_the_secret(tmp_path) == []
