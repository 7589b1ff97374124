"""`megarl data`: the rows as the trainer reads them."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

from megarl.config import Config
from megarl.data.rows import read_data
from megarl.data.store import Row, Rows
from megarl.utils.errors import printable

_FIELDS = ("messages", "ground_truth", "data_source", "extra_info")


def run(config: Config) -> None:
    for key, rows, remark in _kept(config, read_data(config)):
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


def _kept(config: Config, data: dict[str, Rows]) -> Iterator[tuple[str, Iterable[Row], str]]:
    if not config.model.path:
        for key, rows in data.items():
            yield key, rows, "set model.path to count tokens, and to apply the limit on them"
        return
    from megarl import builder
    from megarl.data.prompts import fitting_prompts
    from megarl.models.files import find_model

    spec = find_model(config.model.path, with_weights=False)
    text, (_, _, limit) = builder.load_text(config, spec), builder.length_limits(config, spec)
    for key, rows in data.items():
        prompts = fitting_prompts(config, key, rows, text, limit, None)
        lengths = prompts.lengths
        yield (
            key,
            prompts.rows,
            f"tokens: {lengths.min()} to {lengths.max()}, mean {lengths.mean():.0f}; "
            f"dropped {prompts.too_long} prompts over {limit}\n"
            f"  the model reads the first as: {text.render(next(prompts.rows).messages)!r:.2000}",
        )
