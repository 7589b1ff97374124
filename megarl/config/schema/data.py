"""This module declares the config keys under `data`."""

from dataclasses import dataclass, field
from typing import Any

from megarl.config.schema.fields import limited

TRUNCATIONS = ("left", "right", "middle")


@dataclass
class DataConfig:
    train_files: list[str] = field(default_factory=list)
    """a path, a glob, a Hugging Face data set, or a list of these; see [data](data.md). Required"""
    train_weights: list[float] = field(default_factory=list)
    """one for each entry of `train_files`: its [share of the prompts](data.md#mixing-files)"""
    val_files: list[str] = field(default_factory=list)
    """likewise. Evaluation runs after the last step"""
    prompt_key: str | None = None
    """the column of the prompt; dots reach into nested objects. Unset: [found](data.md#rows)"""
    prompt_template: str | None = field(default=None, metadata={"verbatim": True})
    """builds the user's message from columns, as in `"{context}\\n\\n{question}\\n{choices}"`.
    A list becomes lettered lines"""
    answer_key: str | None = None
    """the column of the label. Unset: [found](data.md#rows)"""
    image_key: str | None = None
    """the column of the [images](images.md#data). Unset: `images` or `image`"""
    fetch_images: bool = False
    """download the images that rows name by an http or https URL"""
    batch_size: int = limited(8, at_least=1)
    """prompts (groups) trained on in a step, over all ranks"""
    max_prompt_length: int | None = limited(None, at_least=1)
    """in tokens after the chat template. Unset: the total less the response limit"""
    overlong_prompts: str = limited("drop", one_of=("drop", "error", *TRUNCATIONS))
    """`drop` counts longer prompts and leaves them out; `error` refuses the first; `left`, `right`
    and `middle` cut tokens there"""
    encoding: str | None = None
    """of text files without a byte order mark, such as `cp1252` or `gbk`. Unset: UTF-8"""
    shuffle: bool = True
    """a new order for each epoch"""
    system_prompt: str | None = field(default=None, metadata={"verbatim": True})
    """the system message of rows that have none"""
    raw_text_prompts: bool = False
    """a prompt that is plain text gets no chat template, as in TRL"""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """variables for the chat template, as in `data.chat_template_kwargs.enable_thinking=false`"""
    continue_final_message: bool = False
    """a prompt may end with the assistant's message, which the model then goes on with"""
