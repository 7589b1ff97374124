"""Declares the config keys under `data`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from megarl.config.schema.fields import PER_RUN, VERBATIM, Condition
from megarl.utils.errors import UserError

TRUNCATIONS = ("left", "right", "middle")
WITHOUT_TURNS = Condition(
    "single turns",
    lambda config: not config.rollout.has_environment,
    refusal="leaves no chat template for an environment's turns",
)


@dataclass
class DataConfig:
    train_files: list[str] = field(default_factory=list)
    """a path, a glob, a Hugging Face data set, or a list of these; see [data](data.md). Required"""
    train_weights: list[float] = field(default_factory=list)
    """one for each entry of `train_files`: its [share of the prompts](data.md#mixing-files)"""
    train_sources: list[str] = field(default_factory=list)
    """train only on rows with these values of `data_source`. Any other must be in `skip_sources`"""
    skip_sources: list[str] = field(default_factory=list)
    """leave out the training rows with these values of `data_source`"""
    skip_rows: list[NonNegativeInt] = field(default_factory=list)
    """leave out the training rows with these numbers, from 0, as `row` in `samples/` has them. The
    others keep their numbers and their order"""
    val_files: list[str] = field(default_factory=list)
    """like `train_files`. Evaluation runs after the last step"""
    prompt_key: str | None = None
    """the column of the prompt; dots reach into nested objects. Unset: [found](data.md#rows)"""
    prompt_template: Annotated[str | None, VERBATIM] = None
    """builds the user's message from columns, as in `"{context}\\n\\n{question}\\n{choices}"`.
    A list becomes lettered lines"""
    answer_key: str | None = None
    """the column of the label. Unset: [found](data.md#rows)"""
    image_key: str | None = None
    """the column of the [images](images.md#data). Unset: `images`, `image`, or `image_1`,
    `image_2` and so on"""
    fetch_images: bool = False
    """download the images that rows name by an http or https URL"""
    batch_size: Annotated[PositiveInt, PER_RUN] = 8
    """prompts (groups) trained on in a step, over all ranks"""
    max_prompt_length: PositiveInt | None = None
    """in tokens after the chat template. Unset: the total less the response limit"""
    overlong_prompts: Literal["drop", "error", "left", "right", "middle"] = "drop"
    """`drop` counts longer prompts and leaves them out; `error` refuses the first; `left`, `right`
    and `middle` cut tokens there"""
    encoding: str | None = None
    """of text files without a byte order mark, such as `cp1252` or `gbk`. Unset: UTF-8"""
    shuffle: bool = True
    """a new order for each epoch"""
    system_prompt: Annotated[str | None, VERBATIM] = None
    """the system message of rows that have none"""
    raw_text_prompts: Annotated[bool, WITHOUT_TURNS] = False
    """a prompt that is plain text gets no chat template, as in TRL"""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """variables for the chat template, as in `data.chat_template_kwargs.enable_thinking=false`"""
    continue_final_message: bool = False
    """a prompt may end with the assistant's message, which the model then goes on with"""

    def check(self) -> None:
        """Refuse `data` settings that contradict each other."""
        if self.train_weights and len(self.train_weights) != len(self.train_files):
            raise UserError(
                f"data.train_weights has {len(self.train_weights)} numbers, and "
                f"data.train_files {len(self.train_files)} entries"
            )
        if any(weight <= 0 for weight in self.train_weights):
            raise UserError(
                "data.train_weights must be above 0. To leave a file out, do not name it."
            )
