"""A graph that runs as calls of compiled functions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from remat.adapter.aot import Boxed, boxed


class Linked:
    def __init__(self, source_code: str, functions: Sequence[Boxed]) -> None:
        """`source_code` defines `call`. It may use `remat_functions`, and `math` and `torch` for sizes."""
        self.source_code, self.functions = source_code, functions
        scope: dict[str, Any] = {"remat_functions": functions, "math": math, "torch": torch}
        exec(compile(source_code, "<remat's calls of compiled functions>", "exec"), scope)
        self._call = scope["call"]
        boxed(self)

    def __call__(self, inputs: list[Any]) -> Any:
        return self._call(inputs)

    def __reduce__(self) -> tuple[type, tuple[str, Sequence[Boxed]]]:
        return Linked, (self.source_code, self.functions)
