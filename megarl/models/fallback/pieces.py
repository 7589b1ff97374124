"""Locates the tensors of a model's files in the parameters of transformers' model.

transformers renames some tensors when it loads them, and stacks a layer's experts. Its own
conversion for saving is run here on meta tensors, and tells where each saved tensor lies.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from megarl.utils.errors import UserError


class Piece(NamedTuple):
    """Says that a tensor is a run of consecutive elements of a parameter or a buffer.

    Attributes:
        parameter: its name in transformers' model.
        start: the index of the run's first element, in the flattened parameter.
        shape: of the run, as it lies in memory.
        is_transposed: whether the tensor is the run's transpose.
    """

    parameter: str
    start: int
    shape: tuple[int, ...]
    is_transposed: bool = False

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the tensor as a view of its parameter, or of anything that has that shape."""
        run = whole.view(-1)[self.start : self.stop].view(self.shape)
        return run.T if self.is_transposed else run

    def boxes(
        self, flat: torch.Tensor, first: int
    ) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
        """Locate a rank's slice of the distributed optimizer in this tensor.

        Args:
            flat: the elements from `first` on of the flattened parameter.

        Yields:
            An offset in the tensor, and the view of `flat` that lies there.
        """
        low = max(first, self.start)
        high = min(first + len(flat), self.stop)
        if low >= high:
            return
        inside = flat[low - first : high - first]
        for offset, box in _boxes(inside, low - self.start, self.shape or (1,)):
            yield (offset[::-1], box.T) if self.is_transposed else (offset, box)


def _boxes(
    flat: torch.Tensor, start: int, shape: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Split a flat slice of a tensor into part of a row, whole rows, and part of another row."""
    row_shape = shape[1:]
    width = math.prod(row_shape)
    head = min(-start % width, len(flat))
    body = (len(flat) - head) // width * width
    for part in flat.split([head, body, len(flat) - head - body]):
        row, column = divmod(start, width)
        if len(part) >= width:
            yield (row, *[0] * len(row_shape)), part.view(-1, *row_shape)
        elif len(part):
            for offset, box in _boxes(part, column, row_shape):
                yield (row, *offset), box[None]
        start += len(part)


class _WithoutCopies(TorchFunctionMode):
    """Makes `contiguous` do nothing, so that a tensor's part stays a view, with an offset."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})


def saved_pieces(model: Any) -> dict[str, Piece]:
    """Return the place of each tensor that transformers would save, by its name in the files.

    They are in the model's own order. A tied weight is listed under each of its names.
    """
    from transformers.core_model_loading import revert_weight_conversion

    wholes = {
        name: torch.empty(tensor.shape, device="meta")
        for name, tensor in model.state_dict().items()
    }
    with _WithoutCopies():
        saved = revert_weight_conversion(model, dict(wholes))

    names = {id(whole): name for name, whole in wholes.items()}
    of_parameter: dict[str, dict[str, Piece]] = {name: {} for name in wholes}
    for name, tensor in saved.items():
        parameter = names.get(id(tensor if tensor._base is None else tensor._base))
        if parameter is None or not tensor.is_contiguous():
            raise UserError(
                f"model.path: transformers rearranges {name} when it loads a "
                f"{model.config.model_type} model, and megarl cannot follow that. To add a family, "
                "see docs/families.md."
            )
        piece = Piece(parameter, tensor.storage_offset(), tuple(tensor.shape))
        of_parameter[parameter][name] = piece
    return {name: piece for pieces in of_parameter.values() for name, piece in pieces.items()}
