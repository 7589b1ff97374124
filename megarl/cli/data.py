"""`megarl data`: the rows as the trainer reads them."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

from megarl.config import Config
from megarl.data.rows import need_of, read_data
from megarl.data.store import Row
from megarl.utils.errors import printable

_FIELDS = ("messages", "ground_truth", "data_source", "extra_info")


def run(config: Config) -> None:
    for key, rows, remark in _kept(config):
        sources, labels = Counter[str](), Counter[str]()
        for row in rows:
            sources[row.data_source] += 1
            labels[type(row.ground_truth).__name__] += 1
            if key == "data.train_files":
                print(json.dumps({name: getattr(row, name) for name in _FIELDS}, default=str))
        summary = [
            f"{key}: {sources.total()} rows",
            f"data_source: {_tallied(sources)}",
            f"type of label: {_tallied(labels)}",
            remark,
        ]
        print(printable("\n  ".join(summary)), file=sys.stderr)


def _tallied(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name:.80} ({count})" for name, count in counts.most_common(10))
    return listed + (f" and {len(counts) - 10} more" if len(counts) > 10 else "")


def _kept(config: Config) -> Iterator[tuple[str, Iterable[Row], str]]:
    if not config.model.path:
        for key, rows in read_data(config.data, need_of(config.algorithm, config.reward)).items():
            yield key, rows, "set model.path to count tokens, and to apply the limit on them"
        return
    from megarl.builder import Builder
    from megarl.distributed.world import World

    builder = Builder(config, World(config.trainer.timeout_s), needs_weights=False)
    for key, rows in builder.rows.items():
        prompts = builder.prompts(key, builder.measure(rows), may_shuffle=False)
        lengths = prompts.lengths
        text = builder.renderer.render(prompts.row(0).messages, builder.algorithm.generates)
        yield (
            key,
            prompts.rows,
            f"tokens: {lengths.min()} to {lengths.max()}, mean {lengths.mean():.0f}; "
            f"dropped {prompts.too_long} prompts over {builder.row_limit}\n"
            f"  the model reads the first as: {text!r:.2000}",
        )
