"""Short ways to read rows and make prompts in one process."""

from megarl.config import DataConfig
from megarl.data.loading import TRAIN, Reading, make_prompts, read_rows
from megarl.tasks.math.labels import why_unfit

PLAIN = Reading("prompts")
LABELLED = Reading("prompts", needs_label=True, why_unfit=why_unfit)


def read_files(*files, reading=LABELLED, **settings):
    data = DataConfig(train_files=list(map(str, files)), **settings)
    return read_rows(TRAIN, data, reading, None)


def read_records(records, reading=PLAIN, **settings):
    return read_rows(TRAIN, DataConfig(**settings), reading, None, records)


def prompts_of(rows, renderer, limit=999, seed=None, **settings):
    data = DataConfig(shuffle=seed is not None, **settings)
    return make_prompts(TRAIN, rows, data, renderer, limit, None, is_training=True, seed=seed or 0)
