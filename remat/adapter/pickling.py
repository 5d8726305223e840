"""Pickles traced graphs with their fake values.

torch's own pickler of graphs takes nearly as long to read one back as tracing does.
"""

import io
import pickle
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from remat.adapter.aot import module_of
from remat.adapter.symbols import Symbolic

# Only debugging tools read these keys of a node's meta. They are most of the bytes, and may refer to any object.
LEFT_OUT = frozenset(["from_node", "source_fn_stack", "fwd_source_fn_stack", "tensor_meta", "torch_fn"])
MODULE_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


def dumps(value: object) -> bytes:
    """Pickle a value that may hold graphs and fake tensors. Raise `PicklingError` if it could not be read back."""
    file = io.BytesIO()
    try:
        with _disable_current_modes():
            _Pickler(file).dump(value)
    except (TypeError, AttributeError, RecursionError) as error:  # pickle refuses most objects with one of these.
        raise pickle.PicklingError(error) from error
    return file.getvalue()


def loads(content: bytes) -> Any:
    """Unpickle a value into the compilation that is under way. Raise `ValueError` if something it refers to is gone."""
    unpickler = _Unpickler(io.BytesIO(content))
    try:
        # Making the fake tensors again would add guards, such as on a tile's length.
        with _disable_current_modes(), unpickler.fake_mode.shape_env.suppress_guards():
            return unpickler.load()
    except (pickle.UnpicklingError, EOFError, AttributeError, ImportError) as error:
        raise ValueError(repr(error)) from error


class _NodeIndex(int):
    """A node's position in its graph, which stands for the node in the arguments of another."""


def _records(positions: dict[fx.Node, _NodeIndex]) -> Iterator[tuple[Any, ...]]:
    stacks: dict[object, object] = {}  # Equal stacks share one object, so that they are read back once.
    for node in positions:
        meta = {key: value for key, value in node.meta.items() if key not in LEFT_OUT}
        # A module's class is left out, since it may be local to a function.
        for key in filter(meta.get, MODULE_STACKS):
            stack = tuple((name, (source, None)) for name, (source, _) in meta[key].items())
            meta[key] = stacks.setdefault(stack, dict(stack))
        arguments = fx.map_arg((node.args, node.kwargs), positions.__getitem__)
        yield node.op, node.target, node.name, *arguments, meta, [int(positions[user]) for user in node.users]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.positions = cache(lambda graph: {node: _NodeIndex(index) for index, node in enumerate(graph.nodes)})

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FakeTensor):
            if value.layout is not torch.strided or value.is_nested or value.is_conj() or value.is_neg():
                raise pickle.PicklingError("it has a tensor that is not plain")
            storage, layout = value.untyped_storage(), (value.storage_offset(), tuple(value.shape), value.stride())
            return _Unpickler.tensor, (storage._cdata, storage.nbytes(), value.dtype, value.device, layout)
        if isinstance(value, Symbolic):
            if free_unbacked_symbols(value):
                raise pickle.PicklingError("it has a size that depends on data")
            return _Unpickler.number, (type(value), value.node._expr, value.node.pytype, value.node.hint)
        if isinstance(value, OpOverload | OpOverloadPacket):
            return _Unpickler.op, (str(value),)
        if isinstance(value, HigherOrderOperator):  # Its arguments may be keys to tables that tracing has filled.
            raise pickle.PicklingError(f"it calls {value.name()}")
        if isinstance(value, fx.GraphModule):
            attributes = {node.target: getattr(value, node.target) for node in value.graph.find_nodes(op="get_attr")}
            return _Unpickler.module, (attributes, value.graph)
        if isinstance(value, fx.Graph):
            return _Unpickler.graph, (list(_records(self.positions(value))),)
        if isinstance(value, fx.Node) and value in self.positions(value.graph):
            return _Unpickler.node, (value.graph, int(self.positions(value.graph)[value]))
        if isinstance(value, fx.Node | torch.Generator):
            raise pickle.PicklingError(f"it refers to a {type(value).__name__}")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fake_mode: Any = TracingContext.get().fake_mode
        self.storages: dict[int, Any] = {}
        self.nodes: dict[fx.Graph, list[fx.Node]] = {}

    def find_class(self, module: str, name: str) -> Any:
        is_own = module == __name__ and name.startswith("_Unpickler.")
        return getattr(self, name.partition(".")[2]) if is_own else super().find_class(module, name)

    def tensor(self, storage: int, size: Any, dtype: torch.dtype, device: torch.device, layout: Any) -> FakeTensor:
        if storage not in self.storages:
            self.storages[storage] = torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage()
        meta = torch.empty(0, dtype=dtype, device="meta").set_(self.storages[storage], *layout)
        return FakeTensor(self.fake_mode, meta, device)

    def number(self, kind: type, expr: Any, pytype: type, hint: Any) -> Any:
        shape_env = self.fake_mode.shape_env
        if not expr.free_symbols <= shape_env.backed_var_to_val.keys():
            raise ValueError("it has a symbol that this compilation lacks")
        return kind(SymNode(expr, shape_env, pytype, hint))

    def op(self, name: str) -> Any:
        return reduce(getattr, name.split("."), torch.ops)

    def module(self, attributes: dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
        return module_of(attributes, graph)

    def graph(self, records: list[tuple[Any, ...]]) -> fx.Graph:
        nodes = self.nodes[graph := fx.Graph()] = []
        for op, target, name, *arguments, meta, _ in records:
            args, kwargs = fx.node.map_aggregate(tuple(arguments), lambda a: nodes[a] if type(a) is _NodeIndex else a)
            # The arguments are set afterwards, because `create_node` is slow to check them.
            nodes.append(node := graph.create_node(op, target, name=name))
            node.args, node.kwargs, node.meta = args, kwargs, meta
        # Edits change the order of a node's users, and passes depend on that order.
        for node, (*_, users) in zip(nodes, records):
            node.users = dict.fromkeys(map(nodes.__getitem__, users))
        return graph

    def node(self, graph: fx.Graph, position: int) -> fx.Node:
        return self.nodes[graph][position]
