"""Other people's agent frameworks on the real engine."""

import itertools
import json

from tests.end_to_end.test_generate import generate_in_place
from tests.support import frameworks
from tests.support.rigged import real_template, write_responder
from tests.support.runs import read_lines


def test_frameworks_finish_a_tool_loop_and_parse_its_result(ranks, tmp_path):
    template = real_template("qwen2_5")
    model = write_responder(tmp_path / "model", frameworks.REPLIES, frameworks.CUE, template)
    cases = list(itertools.product(frameworks.FRAMEWORKS, [False, True]))
    rows = [json.dumps({"framework": name, "streams": streams}) for name, streams in cases]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    options = [f"model.path={model}", f"data.train_files={tmp_path / 'rows.jsonl'}"]
    options += [f"rollout.agent={frameworks.__file__}:agent", "rollout.episode_workers=1"]
    options += ["rollout.n=1", "rollout.max_total_length=3000", "rollout.tool_timeout_s=200"]
    ranks(1).run(generate_in_place, options, tmp_path / "out.jsonl")

    lines = read_lines(tmp_path / "out.jsonl")
    assert {(line["row"], line["reward"]) for line in lines} == {(row, 7) for row in range(6)}
    for row, (name, _) in enumerate(cases):
        own = [line for line in lines if line["row"] == row]
        # LangChain asks for the structure in a call without the tools, which has another prompt.
        assert len(own) == (2 if name == "langchain" else 1)
        assert {line["turns"] for line in own} == {2}
        assert '"count": {' in own[-1]["prompt"]
