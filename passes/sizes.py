"""Puts numbers on symbolic sizes."""

from typing import Any

import sympy
import torch

from remat.adapter.symbols import expression


class Sizes:
    """A number for each symbol. Calling it evaluates a size, and adds no guard."""

    def __init__(self, values: dict[sympy.Symbol, int]) -> None:
        self.values = values
        self.key = tuple(sorted((str(symbol), value) for symbol, value in values.items()))
        self._numbers = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        self._known: dict[Any, int] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sizes) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __call__(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        expr = expression(size)
        if expr not in self._known:
            # A symbol with no number, such as Inductor's count of partial sums, is taken to be 1.
            number = sympy.sympify(expr).xreplace(self._numbers)
            self._known[expr] = int(number.xreplace(dict.fromkeys(number.free_symbols, sympy.Integer(1))))
        return self._known[expr]

    def shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(max(self(size), 0) for size in tensor.shape)

    def elements(self, tensor: torch.Tensor) -> int:
        return torch.Size(self.shape(tensor)).numel()

    def span_bytes(self, tensor: torch.Tensor) -> int:
        """From a tensor's first element to its last."""
        if tensor.layout is not torch.strided or not self.elements(tensor):
            return self.elements(tensor) * tensor.itemsize
        last = sum((size - 1) * self(stride) for size, stride in zip(self.shape(tensor), tensor.stride()))
        return (last + 1) * tensor.itemsize

    def storage_bytes(self, tensor: torch.Tensor) -> int:
        if tensor.layout is not torch.strided:
            return self.span_bytes(tensor)
        return max(self(tensor.untyped_storage().nbytes()), 0)
