"""The functions that Inductor compiles for a graph. Each is found by its content, and no plan changes it."""

import logging
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from remat.adapter.aot import Boxed
from remat.adapter.recorder import not_recorded
from remat.adapter.symbols import symbols_of
from remat.passes.codegen.functions import FunctionGraph
from remat.passes.fx.nodes import val
from remat.passes.fx.sizes import Sizes

if TYPE_CHECKING:
    from remat.adapter.functions import CompiledFunction

log = logging.getLogger("remat")

# A function remembers at most this many sets of sizes, since sizes that depend on data can vary without end.
MOST_SIZES = 1024


class Function(dict[tuple[int, ...], Boxed]):
    """A dict from the values of a function's symbolic sizes to compiled code that is valid for them.

    A lookup compiles the function again if none of its code is valid for those values.
    """

    def __init__(self, module: fx.GraphModule, config: dict[str, Any], owns_outputs: bool) -> None:
        """With `owns_outputs`, each output has to have memory of its own, since a schedule may write over it."""
        self._module, self._config, self._owns_outputs = module, config, owns_outputs
        bodies = (body for body in module.modules() if isinstance(body, fx.GraphModule) and body is not module)
        nodes = [*module.graph.find_nodes(op="placeholder"), *(node for body in bodies for node in body.graph.nodes)]
        self.symbols = [symbol.expr for symbol in symbols_of(map(val, nodes))]
        self._compiled: list[CompiledFunction] = []

    def at(self, sizes: Sizes) -> "CompiledFunction":
        return self._compiled_for(self._values(sizes))

    def _values(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes.values[symbol] for symbol in self.symbols)

    def _compiled_for(self, values: tuple[int, ...]) -> "CompiledFunction":
        from remat.adapter.functions import compile_function

        if not (found := next((each for each in self._compiled if each.holds_for(values)), None)):
            if self._compiled:
                log.debug("A function is compiled again, for the sizes %s", values)
            with not_recorded():
                self._compiled.append(
                    found := compile_function(self._module, dict(zip(self.symbols, values)), self._config)
                )
        return found

    @property
    def may_be_written_over(self) -> set[int]:
        """Return the positions of the operands that the result may be written over. This holds at every size."""
        return {position - len(self.symbols) for position in self._compiled[0].allocations.may_be_written_over}

    def __missing__(self, values: tuple[int, ...]) -> Boxed:
        run, _, allocations = self._compiled_for(values)
        if unsafe := {*self._compiled[0].allocations.may_be_written_over} - {*allocations.may_be_written_over}:
            run = _apart_from_its_target(run, unsafe)
        if self._owns_outputs and allocations.borrowed_outputs:
            run = _with_own_outputs(run, allocations.borrowed_outputs)
        if len(self) >= MOST_SIZES:
            self.clear()
        return self.setdefault(values, run)

    def peak_bytes(self, sizes: Sizes, allocation: Callable[[int, str], int]) -> int:
        """Return the most bytes that the code holds at once. `allocation` rounds a request for a type of device."""
        scope = {"inputs": self._values(sizes), "math": math, "torch": torch}
        live: dict[int, int] = {}
        peak = 0
        for buffer, device_type, size in self.at(sizes).allocations.events:
            if size is None:
                live.pop(buffer, None)
            else:
                live[buffer] = allocation(max(int(eval(size, scope)), 0), device_type)
                peak = max(peak, sum(live.values()))
        return peak


def _apart_from_its_target(run: Boxed, positions: set[int]) -> Boxed:
    def call(inputs: list[Any]) -> Any:
        for position in positions:
            if isinstance(inputs[position], torch.Tensor) and inputs[position].data_ptr() == inputs[-1].data_ptr():
                inputs[position] = inputs[position].clone()
        return run(inputs)

    return call


def _with_own_outputs(run: Boxed, positions: list[int]) -> Boxed:
    return lambda inputs: [each.clone() if n in positions else each for n, each in enumerate(run(inputs))]


class Functions:
    """The compiled functions of one graph, which all of its tilings share."""

    def __init__(self, config: dict[str, Any] | None) -> None:
        self.config = config  # This is Inductor's configuration. If it is None, every op is called uncompiled.
        self._by_content: dict[Hashable, Function] = {}

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return Functions, (None,)  # Inductor's own cache keeps the code.

    def __len__(self) -> int:
        return len(self._by_content)

    def of(self, graph: FunctionGraph, owns_outputs: bool) -> Function:
        assert self.config is not None
        if (content := graph.content) not in self._by_content:
            self._by_content[content] = Function(graph.module, self.config, owns_outputs)
        return self._by_content[content]
