"""Peak memory of a short run on 1,000 and on 10,000 rows: python -m tests.perf.image_memory

Each row of the parquet file holds an image of its own, 49 KB of noise, in verl's form. The model is
a small random Qwen3-VL.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.runs import arguments, step_metrics
from tests.support.seeing import encoded, picture
from tests.support.vision import write_vision_model


def write_rows(file, count):
    rows = [
        {
            "prompt": "<image>what?",
            "answer": 1,
            "images": [{"bytes": encoded(picture(seed, 128, 128))}],
        }
        for seed in range(count)
    ]
    pq.write_table(pa.Table.from_pylist(rows), file)


def peak(folder, count):
    # In a process of its own, since a child's peak starts at its parent's.
    file = folder / "rows.parquet"
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_rows, file, count).result()
    keys = arguments(folder / "model", folder, f"data.train_files={file}", "trainer.resume=never")
    subprocess.run(
        [sys.executable, "-m", "megarl", "train", *keys], check=True, capture_output=True
    )
    gib = step_metrics(folder / "run")[-1]["perf/peak_memory_gb"]
    print(f"{count} rows, {file.stat().st_size / 2**20:.0f} MiB of data: {gib * 1024:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        model.mkdir()
        write_vision_model(model, "qwen3_vl")
        for count in (1_000, 10_000):
            peak(Path(scratch), count)
