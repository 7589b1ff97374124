"""A whole run leaves no secret in its folder, and resumes and exports from what it has stored."""

import os
from unittest import mock

from tests.support.runs import arguments, message_of, step_metrics, train_in_place

FROM_ENVIRONMENT = "Zq81-vault77"
WRITTEN = "Kd40-plain19"
GRADER = """
def grade(solution_str, ground_truth, door, url, **others):
    assert door.endswith("vault77") and "plain19" in url
    print(f"asking {url} for {door}", flush=True)
    if len(solution_str) % 4 == 0:
        raise ConnectionError(f"{url} refused {door}")
    return len(solution_str) % 2
"""


def train_resume_export_and_report(world, keys, url, folder):
    from megarl.cli import export, report
    from megarl.utils import secrets

    variables = {"DOOR": FROM_ENVIRONMENT, "MODELS": str(folder / "models")}
    with mock.patch.dict(os.environ, variables), mock.patch.dict(secrets._known):
        train_in_place(world, [*keys, url])
        again = [f"--config={folder / 'run' / 'config.yaml'}", "trainer.steps=2"]
        refusal = message_of(world, again)
        train_in_place(world, [*again, url])
        if world.rank == 0:
            export.run(folder / "run", folder / "run" / "exported", False)
            report.run([folder / "run"], None)
    return refusal


def test_no_file_of_a_run_holds_a_secret(ranks, model_folder, tmp_path):
    (tmp_path / "grader.py").write_text(GRADER)
    (tmp_path / "models").symlink_to(model_folder("llama"))
    keys = arguments(
        "${oc.env:MODELS}",
        tmp_path,
        f"reward.function={tmp_path / 'grader.py'}:grade",
        "reward.kwargs.door=${oc.env:DOOR}",
        "reward.max_failure_rate=1",
        "model.lora.rank=2",
        "trainer.trackers=tensorboard",
        "trainer.steps=1",
    )
    url = f"reward.kwargs.url=https://me:{WRITTEN}@grader.invalid/score"
    refusal = ranks(2).run(train_resume_export_and_report, keys, url, tmp_path)[0]

    run = tmp_path / "run"
    assert refusal.startswith("reward.kwargs.url holds a secret")
    assert len(step_metrics(run)) == 2 and not (run / "earlier").exists()
    assert (run / "exported" / "config.json").exists() and (run / "report.html").exists()
    contents = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert any(b"for ${oc.env:DOOR}" in content for content in contents.values())
    for secret in (FROM_ENVIRONMENT, WRITTEN):
        assert [path for path in contents if secret.encode() in contents[path]] == []
