"""Images as people have them in their data."""

import base64
import csv
import functools
import http.server
import json
import threading

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from megarl import images
from megarl.config import DataConfig
from megarl.config.schema.model import VisionConfig
from megarl.data.loading import TRAIN, Reading, make_prompts, read_rows
from megarl.envs import tools
from megarl.models.files import find_model
from megarl.renderers import pictures
from megarl.renderers.chat import Renderer
from megarl.renderers.messages import normalised
from megarl.utils.errors import UserError
from tests.support.rigged import real_template
from tests.support.seeing import encoded, picture
from tests.support.vision import IMAGE_TOKEN, Plain

FIRST, SECOND = picture(0), picture(1, 16, 40)
PNGS, NAMES = [encoded(FIRST), encoded(SECOND)], ["a.png", "sub/b c.png"]
BASE64 = [base64.b64encode(png).decode() for png in PNGS]
URLS = [f"data:image/png;base64,{text}" for text in BASE64]
TEXT = "<image>or<image>?"


def parts(part):
    content = [part(0), {"type": "text", "text": "or"}, part(1), {"type": "text", "text": "?"}]
    return [{"role": "user", "content": content}]


IN_TEXT = {
    "paths": {"prompt": TEXT, "images": NAMES},
    "windows paths": {"prompt": TEXT, "Images": [".\\a.png", "sub\\b c.png"]},
    "data URLs": {"prompt": TEXT, "images": URLS},
    "base64": {"prompt": TEXT, "images": BASE64},
    "verl's paths": {"prompt": TEXT, "images": [{"image": name} for name in NAMES]},
    "LLaVA": {"conversations": [{"from": "human", "value": TEXT}], "image": NAMES},
    "Qwen": {"prompt": parts(lambda i: {"type": "image", "image": NAMES[i]})},
    "OpenAI": {"prompt": parts(lambda i: {"type": "image_url", "image_url": {"url": URLS[i]}})},
    "TRL": {"prompt": parts(lambda i: {"type": "image"}), "images": NAMES},
}
IN_PARQUET = {
    "verl": {
        "prompt": [{"role": "user", "content": TEXT}],
        "images": [{"bytes": png, "path": "gone.png"} for png in PNGS],
    },
    "Hugging Face's paths": {"prompt": TEXT, "images": [{"bytes": None, "path": n} for n in NAMES]},
    "bytes": {"prompt": TEXT, "images": PNGS},
    "parts": IN_TEXT["OpenAI"],
}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, png in zip(NAMES, PNGS, strict=True):
        (tmp_path / name).write_bytes(png)

    def write_and_read(records, ending="jsonl", **settings):
        file = tmp_path / f"rows.{ending}"
        if ending == "parquet":
            pq.write_table(pa.Table.from_pylist(records), file)
        elif ending == "csv":
            with file.open("w", newline="") as table:
                csv.writer(table).writerows([records[0], *(r.values() for r in records)])
        else:
            file.write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_rows(
            TRAIN, DataConfig(train_files=[str(file)], **settings), Reading("prompts"), None
        )

    return write_and_read


@pytest.fixture(scope="module")
def renderer(model_folder):
    return Renderer(find_model(str(model_folder("qwen3_vl+tower"))).with_tower(VisionConfig()))


def measure(rows, renderer):
    prompts = make_prompts(
        TRAIN, rows, DataConfig(), renderer, 999, None, is_training=False, seed=0
    )
    return prompts.lengths


def shown(row):
    (message,) = row.messages
    pixels = [images.decoded(source).tobytes() for source in message.get("images", ())]
    return pictures.tagged(message)["content"], pixels


@pytest.mark.parametrize(
    ("ending", "record"),
    [
        *(pytest.param("jsonl", record, id=name) for name, record in IN_TEXT.items()),
        *(pytest.param("parquet", record, id=name) for name, record in IN_PARQUET.items()),
        pytest.param("csv", IN_TEXT["paths"], id="Python's list in a cell"),
        pytest.param("csv", {"prompt": TEXT, "images": json.dumps(URLS)}, id="JSON in a cell"),
    ],
)
def test_every_form_gives_the_same_row(read, ending, record):
    assert shown(read([record], ending)[0]) == (TEXT, [FIRST.tobytes(), SECOND.tobytes()])


def test_a_dataset_with_an_image_column_and_its_parquet_file(tmp_path):
    data = datasets.Dataset.from_dict({"question": ["what?", "text"], "image": [FIRST, None]})
    file = str(tmp_path / "rows.parquet")
    data.to_parquet(file)
    for given in (None, data):
        rows = read_rows(TRAIN, DataConfig(train_files=[file]), Reading("prompts"), None, given)
        assert list(map(shown, rows)) == [("<image>what?", [FIRST.tobytes()]), ("text", [])]


def _rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return encoded(FIRST.rotate(90, expand=True), "PNG", exif=exif)


GREY = FIRST.convert("L")
CLEAR = Image.new("RGBA", (4, 4), (9, 9, 9, 0))
FILES = {
    "WebP": (encoded(FIRST, "WEBP", lossless=True), FIRST),
    "EXIF": (_rotated(), FIRST),
    "grey": (encoded(GREY), GREY),
    "16-bit grey": (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "transparent": (encoded(CLEAR), Image.new("RGB", (4, 4), "white")),
    "palette": (encoded(CLEAR.convert("P"), transparency=0), Image.new("RGB", (4, 4), "white")),
    "CMYK JPEG": (encoded(Image.new("CMYK", (8, 8)), "JPEG"), Image.new("RGB", (8, 8), "white")),
}


@pytest.mark.parametrize(("data", "expected"), FILES.values(), ids=FILES)
def test_the_model_sees_what_a_viewer_shows(data, expected):
    source = images.source_of(data)
    assert images.decoded(source).tobytes() == expected.convert("RGB").tobytes()
    assert images.facts(source)[1:] == (expected.height, expected.width)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"images": ["gone.png"]}, "no image file .*gone.png"),
        ({"images": ["cut.png"]}, "cut.png is damaged"),
        ({"images": ["page.png"]}, "in none of the formats"),
        ({"images": ["huge.png"]}, "over 64,000,000 pixels"),
        ({"images": ["thin.png"]}, "cannot read 900 x 1 pixels"),
        ({"images": NAMES}, "1 <image> marks for 2 images"),
        ({"images": []}, "no image for it"),
        ({"images": [{"image": "a.png", "max_pixels": 9}]}, "the option max_pixels"),
        ({"images": ["http://127.0.0.1:9/a.png"]}, "data.fetch_images=true"),
        ({"videos": ["a.mp4"]}, "only text and images"),
    ],
)
def test_a_bad_image_is_named_with_its_row(read, renderer, tmp_path, columns, message):
    (tmp_path / "cut.png").write_bytes(PNGS[0][:-200])
    (tmp_path / "page.png").write_text("<html>Not found</html>")
    Image.new("1", (900, 1)).save(tmp_path / "thin.png")
    if "huge.png" in str(columns):
        Image.new("1", (8001, 8000)).save(tmp_path / "huge.png")
    good = {"prompt": "<image>?", "images": ["a.png"]}
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        measure(read([good, {"prompt": "<image>?"} | columns]), renderer)


def test_a_url_is_fetched_only_when_asked(read, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        record = {"prompt": "?", "image": f"http://127.0.0.1:{server.server_port}/a.png"}
        threading.Thread(target=server.handle_request, daemon=True).start()  # only one
        with pytest.raises(UserError, match="is not fetched"):
            read([record])
        assert shown(read([record], fetch_images=True)[0])[1] == [FIRST.tobytes()]


def test_a_length_counts_the_images_tokens(read, renderer, model_folder):
    expected = Plain(model_folder("qwen3_vl+tower")).prompt(FIRST, "or", SECOND, "?")
    assert measure(read([IN_TEXT["paths"]]), renderer).tolist() == [len(expected)]


def test_a_text_model_says_why_it_reads_no_image(read, model_folder):
    with pytest.raises(UserError, match="line 1: there is an image, and"):
        measure(read([IN_TEXT["paths"]]), Renderer(find_model(str(model_folder("llama")))))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_think"])
def test_the_makers_own_templates(model_folder, name):
    folder = model_folder("qwen3_vl+tower")
    ours, plain = Renderer(find_model(str(folder)).with_tower(VisionConfig())), Plain(folder)
    ours.tokenizer.chat_template = plain.processor.chat_template = real_template(name)
    messages = normalised([{"role": "user", "content": [FIRST, "or", SECOND, "?"]}])
    tokens, placed = ours.with_images(ours.encode([ours.prompt(messages)])[0], messages)
    assert tokens == plain.prompt(FIRST, "or", SECOND, "?")[1:]  # Qwen's tokenizer has no BOS
    assert tokens.count(IMAGE_TOKEN) == sum(image.length for image in placed)


@pytest.mark.parametrize(
    ("result", "content", "count"),
    [
        (FIRST, pictures.MARK, 1),
        (np.asarray(FIRST), pictures.MARK, 1),
        (["see ", {"type": "image_url", "image_url": URLS[0]}], f"see {pictures.MARK}", 1),
        ({"type": "image", "url": "a.png"}, '{"type": "image", "url": "a.png"}', 0),
    ],
)
def test_what_a_tool_may_return(result, content, count):
    call = {"function": {"name": "look", "arguments": {}}}
    (message,), errors = tools.answer({"look": lambda: result}, [call], "")
    assert (message["content"], errors) == (content, 0)
    assert [images.decoded(s).tobytes() for s in message.get("images", ())] == [
        FIRST.tobytes()
    ] * count
