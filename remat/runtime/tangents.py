"""A backward that is compiled for outputs which get no gradient, such as logits beside a loss."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from remat.adapter.aot import Boxed


def either_backward(
    lean: Boxed,
    complete: Callable[[], Boxed],
    unused: Mapping[int, torch.Tensor],
    zero_makers: Mapping[int, Callable[[list[Any]], Any]],
    on_used: Callable[[], None],
) -> Boxed:
    """Runs `lean` if the inputs at the `unused` indices are None, and otherwise compiles a backward that takes them."""
    scalars = {index: partial(torch.zeros, (), dtype=t.dtype, device=t.device) for index, t in unused.items()}

    def backward(inputs: list[Any]) -> Any:
        as_expected = all(inputs[index] is None for index in scalars)
        for index, make in zero_makers.items():
            if inputs[index] is None:
                inputs[index] = scalars[index]() if as_expected and index in scalars else make(inputs)
        if as_expected:
            return lean(inputs)
        on_used()
        return complete()(inputs)

    return backward
