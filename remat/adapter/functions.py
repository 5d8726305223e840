"""Compiles one function with Inductor, apart from the graph that it comes from.

Inductor assumes things of sizes, such as that an index fits in 32 bits, and records that in the `ShapeEnv` of the
symbols. Dynamo reads its own `ShapeEnv` only once, and would trace the whole model again if an assumption failed. So
each function gets a `ShapeEnv` of its own, and its caller checks what was assumed. Only private names let a caller give
Inductor such symbols.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import torch._inductor.config
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_map

from remat.adapter import scheduler
from remat.adapter.allocations import Allocations, allocations_of
from remat.adapter.aot import Boxed
from remat.adapter.symbols import Symbolic, expression
from remat.adapter.tracing import outside_the_step

# remat reads a function's allocations from its Python wrapper, and a CUDA graph captures a whole schedule.
REQUIRED = dict.fromkeys(("cpp_wrapper", "memory_planning", "triton.cudagraphs", "graph_partition"), False)
# These keys of a node's meta refer to the original graph's symbols, so a copy leaves them out.
STALE = ("val", "tensor_meta", "example_value", "eager_input_vals", "unbacked_bindings")


class CompiledFunction(NamedTuple):
    run: Boxed  # It takes the values of the symbols, and then the graph's own inputs.
    holds_for: Callable[[Sequence[int]], bool]  # This tells whether it may run with these values of the symbols.
    allocations: Allocations


def compile_function(
    module: fx.GraphModule, sizes: Mapping[sympy.Symbol, int], config: dict[str, Any]
) -> CompiledFunction:
    """Compile a graph with Inductor. `sizes` has a value for each of its symbols, for which the code is tuned."""
    with outside_the_step():
        own = _OwnSymbols(sizes)
        copy = own.module(module, is_outermost=True)
        examples = [node.meta["val"] for node in copy.graph.find_nodes(op="placeholder")]
        with (
            tracing(TracingContext(own.mode)),
            V.set_fake_mode(own.mode),
            torch._inductor.config.patch(config),
            torch._inductor.config.patch(REQUIRED | scheduler.passes()),
            own.mode,
            enable_python_dispatcher(),
        ):
            compiled: Any = compile_fx_inner(copy, examples)
    return CompiledFunction(getattr(compiled, "current_callable", compiled), own.guards(), allocations_of(compiled))


class _OwnSymbols:
    """Copies a graph and its fake values into a new `ShapeEnv`, which has a symbol for each of the graph's own."""

    def __init__(self, sizes: Mapping[sympy.Symbol, int]) -> None:
        self.values = list(sizes.values())
        self.environment = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True)
        self.hints = {symbol: sympy.Integer(value) for symbol, value in sizes.items()}
        self.symbols = {symbol: self._symbol(number, value) for number, (symbol, value) in enumerate(sizes.items())}
        self.sizes = [self._size(symbol) for symbol in sizes]
        self.storages: dict[int, Any] = {}

    def _symbol(self, number: int, value: int) -> Any:
        """Return a new symbol, or a constant for 0 or 1. torch fixes those, as they change layouts and broadcasting."""
        if value in (0, 1):
            return sympy.Integer(value)
        create = self.environment.create_symbol if value > 0 else self.environment.create_unspecified_symbol
        return create(value, ConstantSource(f"size_{number}"), DimDynamic.DYNAMIC)

    def _size(self, size: Any) -> Any:
        old = sympy.sympify(expression(size))
        return self.environment.create_symintnode(old.xreplace(self.symbols), hint=int(old.xreplace(self.hints)))

    def value(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return (
                self._size(value) if isinstance(value, torch.SymInt) else None if isinstance(value, Symbolic) else value
            )
        shape, strides = list(map(self._size, value.shape)), list(map(self._size, value.stride()))
        offset = value.storage_offset()
        offset = offset if isinstance(offset, int) else 1  # Inductor then assumes no alignment.
        with self.environment.suppress_guards():
            if (key := value.untyped_storage()._cdata) not in self.storages:
                span = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
                span = span if all(self.hint(size) for size in shape) else 0
                self.storages[key] = torch.empty(span * value.itemsize, dtype=torch.uint8, device="meta")
            meta = torch.empty(0, dtype=value.dtype, device="meta")
            meta.set_(self.storages[key].untyped_storage(), offset, shape, strides)
        # torch has no public way to set these two bits in place.
        torch._C._set_conj(meta, value.is_conj())
        torch._C._set_neg(meta, value.is_neg())
        return FakeTensor(self.mode, meta, value.device)

    @staticmethod
    def hint(size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.hint)

    def module(self, module: fx.GraphModule, is_outermost: bool = False) -> fx.GraphModule:
        """Return a copy of a graph that uses the new symbols.

        Inductor works out the fake values of the outermost graph's ops again, but not those of a nested graph.
        """
        graph, copies, attributes = fx.Graph(), dict[fx.Node, fx.Node](), {}
        for number, size in enumerate(self.sizes if is_outermost else ()):
            graph.placeholder(f"size_{number}").meta["val"] = size
        for node in module.graph.nodes:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {key: value for key, value in node.meta.items() if key not in STALE}
            if node.op == "get_attr":
                attribute = getattr(module, str(node.target))
                attributes[node.target] = self.module(attribute) if isinstance(attribute, fx.GraphModule) else attribute
            if "val" in node.meta and (node.op == "placeholder" or not is_outermost):
                if is_outermost:  # The inputs of one call may share memory, and those of the next not.
                    self.storages.clear()
                copy.meta["val"] = tree_map(self.value, node.meta["val"])
        self.storages.clear()
        return fx.GraphModule(attributes, graph)

    def guards(self) -> Callable[[Sequence[int]], bool]:
        symbolic = [number for number, size in enumerate(self.sizes) if isinstance(size, torch.SymInt)]
        fixed = {number: value for number, value in enumerate(self.values) if number not in symbolic}
        environment = self.environment
        code = symbolic and environment.produce_guards_expression([self.sizes[number] for number in symbolic])

        def holds_for(values: Sequence[int]) -> bool:
            if any(values[number] != value for number, value in fixed.items()):
                return False
            return not code or environment.evaluate_guards_expression(code, [values[number] for number in symbolic])

        return holds_for
