"""Translates between megarl's names for a model's tensors and the names in its files.

megarl names tensors as a text model with separate experts has them. Files may put a prefix before
those names, or stack a layer's experts into one tensor.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from megarl.models.families import Stacked
from megarl.models.spec import ModelSpec

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def stored_name(spec: ModelSpec, name: str) -> str:
    """Return a tensor's name with the prefix that the model's files give it, if they give one."""
    for own_prefix, stored_prefix in spec.family.prefixes.items():
        if name.startswith(own_prefix):
            return stored_prefix + name.removeprefix(own_prefix)
    return name


def stacks(spec: ModelSpec) -> dict[str, tuple[Stacked, int]]:
    """Map each expert's tensor name to the stacked tensor that stores it, and its index there.

    The result is empty for a family whose files keep the experts apart.
    """
    places = {}
    for index, layer in enumerate(spec.layer_specs):
        prefix = f"model.layers.{index}."
        sources = {name: sizes for each in layer.expert for name, sizes in each.sources.items()}
        for source, sizes in sources.items():
            place = spec.family.stacked(source)
            if place is None:
                continue
            if place.is_told_by_shape and spec.size(sizes[0]) * place.parts == spec.size(sizes[1]):
                place = place._replace(is_transposed=False)  # a square fits as it is
            place = place._replace(name=stored_name(spec, prefix + place.name))
            for expert in range(spec.experts):
                places[prefix + source.format(expert)] = (place, expert)
    return places


def stack_shape(spec: ModelSpec, place: Stacked, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a file's stack of all experts, given that of one expert's tensor."""
    of_expert = (shape[0] * place.parts, *shape[1:])
    if place.is_transposed:
        of_expert = of_expert[::-1]
    return (spec.experts, *of_expert)


def own_part(place: Stacked, of_expert: torch.Tensor) -> torch.Tensor:
    """Return one expert's projection, [outputs, inputs], as a view into a stack of all experts."""
    if place.is_transposed:
        of_expert = of_expert.T
    return of_expert.chunk(place.parts)[place.part]


def as_stored(spec: ModelSpec, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a model's tensors with the names and shapes that its published files have."""
    places = stacks(spec)
    unfinished: dict[str, torch.Tensor] = {}
    filled: Counter[str] = Counter()
    for name, tensor in tensors:
        if name not in places:
            yield stored_name(spec, name), tensor
            continue
        place, expert = places[name]
        if place.name not in unfinished:
            unfinished[place.name] = tensor.new_empty(stack_shape(spec, place, tuple(tensor.shape)))
        own_part(place, unfinished[place.name][expert]).copy_(tensor)
        filled[place.name] += 1
        if filled[place.name] == spec.experts * place.parts:
            yield place.name, unfinished.pop(place.name)
