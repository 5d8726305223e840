"""Writes a plan's schedule as Python: calls, frees, transfers and yields."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import fx, ops

from remat.adapter import aot
from remat.adapter.ops import without_python_frame
from remat.compiler.statements import Kernels
from remat.errors import RematError
from remat.passes.analysis.weights import CHECKED
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import is_tensor, storage_root, val
from remat.plan.graph import Action, Graph, Instruction, Kind
from remat.runtime import transfers  # noqa: F401 (it defines the ops)
from remat.runtime.schedule import Schedule

log = logging.getLogger("remat.schedules")


@dataclass
class _Line:
    """One instruction of the generated code. A variable is deleted after the last line that reads it."""

    reads: set[str]
    writes: set[str]
    code: list[str] = field(default_factory=list)
    # If the line runs a kernel, this has its op's index, and whether the op saves or replays a generator's state.
    kernel: tuple[int, bool] | None = None
    may_overwrite: Mapping[str, int] = field(default_factory=dict)


def link(
    kernels: Kernels, graph: Graph, schedule: Sequence[Instruction], loops: Mapping[str, Any], offload_to: str
) -> Schedule:
    """Return a plan's schedule as Python functions.

    `graph` may be at any sizes, and must have no gradient released. `loops` has the callable for each loop over tiles.
    """
    return _Linker(kernels, graph, schedule, loops, offload_to).linked()


class _Linker:
    def __init__(
        self, kernels: Kernels, graph: Graph, schedule: Sequence[Instruction], loops: Mapping[str, Any], offload_to: str
    ) -> None:
        self.kernels, self.graph, self.loops, self.offload_to = kernels, graph, loops, offload_to
        self.lowering, self.printer = kernels.lowering, kernels.printer
        count, self.nodes = self.lowering.facts.num_fwd_outputs, self.lowering.value_nodes
        self.outputs, self.gradients = (
            results(self.lowering.joint.graph)[part] for part in (slice(count), slice(count, None))
        )
        # The caller can see these values, because the graph returns them or writes to them.
        self.known = {*self._values_in(self.outputs), *(value for op in graph.ops for value in op.mutates)}
        self.originals = self.known | {n for n, value in enumerate(graph.values) if value.kind is Kind.INPUT}
        self.replayed = {subject for action, subject in schedule if action is Action.SAVE_STATE}
        self.loading: set[int] = set()
        self.loaded = {subject for action, subject in schedule if action is Action.LOAD}
        turn = next(time for time, (action, _) in enumerate(schedule) if action is Action.BEGIN_BACKWARD)
        self.forward = [line for instruction in schedule[:turn] for line in self._lines(*instruction)]
        self.shared = {f"v{value}" for value in self.originals}
        self.backward = [line for instruction in schedule[turn + 1 :] for line in self._lines(*instruction)]
        self.tangents = [node for node in kernels.inputs if aot.is_backward_input(node)]
        self.symbols = set(kernels.input_sizes)
        for lines in (self.forward, self.backward):
            for index, _ in filter(None, (line.kernel for line in lines)):
                kernels.check_dtypes(index, lines is self.backward)

    def _values_in(self, nodes: Iterable[object]) -> list[int]:
        return [value for node in nodes if isinstance(node, fx.Node) for value in self.lowering.values_behind(node)]

    def _op(self, op: Any) -> str:
        return self.printer.constant(without_python_frame(op.default))

    def _lines(self, action: Action, subject: int) -> Iterable[_Line]:
        value, handle = f"v{subject}", f"h{subject}"
        if action in (Action.RUN, Action.RERUN):
            yield from self._run(subject, action is Action.RERUN)
        elif action is Action.COPY:
            self.originals.discard(subject)
            yield _Line({value}, {value}, [f"{value} = {self._op(ops.remat.snapshot)}({value})"])
        elif action is Action.STORE:
            yield _Line({value}, {handle}, [f"{handle} = {self._op(ops.remat.store)}({value}, {self.offload_to!r})"])
        elif action is Action.WAIT_STORE:
            yield _Line({value, handle}, {handle}, [f"{handle} = {self._op(ops.remat.wait_store)}({handle}, {value})"])
        elif action is Action.LOAD:
            device = self.printer.constant(val(self.nodes[subject]).device)
            self.loading.add(subject)
            self.originals.discard(subject)
            yield _Line({handle}, {value}, [f"{value} = {self._op(ops.remat.load)}({handle}, {device})"])

    def _run(self, index: int, is_rerun: bool) -> Iterable[_Line]:
        op = self.graph.ops[index]
        for name in [f"v{value}" for value in op.inputs if value in self.loading]:
            yield _Line({name}, {name}, [f"{name} = {self._op(ops.remat.wait_load)}({name})"])
        self.loading -= {*op.inputs, *op.outputs}
        if not self.kernels.root(index):
            return
        made = [
            value for value in op.outputs if not (is_rerun and self.nodes[value] in self.lowering.facts.legality.kept)
        ]
        state = {f"r{index}"} if index in self.replayed else set()
        reads = {
            *(f"v{value}" for value in op.inputs),
            *(f"o{value}" for value in op.mutates),
            *(state if is_rerun else ()),
        }
        writes = {*(f"v{value}" for value in made), *(() if is_rerun else state)}
        own = {f"v{value}": value for value in self.kernels.overwrites(index) if value not in self.originals}
        yield _Line(reads, writes, kernel=(index, bool(state)), may_overwrite=own)
        if is_rerun:
            self.originals -= set(made)
        else:
            yield from (_Line({f"v{v}"}, {f"o{v}"}, [f"o{v} = v{v}"]) for v in made if v in self.known)

    def _body(
        self, lines: Sequence[_Line], at_the_end: set[str], in_backward: bool, kept: set[str]
    ) -> tuple[list[str], set[str]]:
        """Return the code for these lines, and the variables that it needs. It writes over none of those in `kept`."""
        live, endings = set(at_the_end), []
        for line in reversed(lines):
            endings.append((line.reads | line.writes) - live)
            live = (live - line.writes) | line.reads
        code: list[str] = []
        for line, dying in zip(lines, reversed(endings)):
            code += line.code
            if line.kernel:
                over = tuple(value for name, value in line.may_overwrite.items() if name in dying and name not in kept)
                statements = self.kernels.statements(line.kernel[0], in_backward, line.kernel[1], over)
                if missing := statements.needs - self.symbols:
                    raise RematError(f"remat cannot tell where the size {min(map(str, missing))} is found.")
                self.symbols |= statements.binds
                code += statements.lines
            kept = kept - line.writes if kept else kept
            code += [f"del {', '.join(sorted(dying))}"] if dying else []
        return code, live

    def _function(self, name: str, parameters: str, code: Sequence[str]) -> Callable[..., Any]:
        source, scope = "\n    ".join([f"def {name}({parameters}):", *code]), self.printer.scope | dict(self.loops)
        log.debug("%s", source)
        exec(compile(source, f"<remat's {name}>", "exec"), scope)
        return scope[name]  # type: ignore[no-any-return]

    def _name(self, node: fx.Node) -> str:
        return f"v{self.lowering.value_of[node]}" if node in self.lowering.value_of else "_"

    def _returned(self, nodes: Sequence[object], prefix: str) -> list[str]:
        variables = {self.nodes[value]: f"{prefix}{value}" for value in self._values_in(nodes)}
        return [self.printer.expression(node, variables) for node in nodes]

    def linked(self) -> Schedule:
        at_the_end = {f"v{value}" for value in self._values_in(self.gradients)}
        needed = set(at_the_end)
        for line in reversed(self.backward):
            needed = (needed - line.writes) | line.reads
        primals = [node for node in self.kernels.inputs if not aot.is_backward_input(node)]
        # Numbers take no memory, so a call keeps them all, in case it moves to another plan.
        numbers = (self._name(node) for node in primals if node in self.lowering.value_of and not is_tensor(node))
        saved = sorted({*needed, *numbers} - set(map(self._name, self.tangents)))
        returned = {f"o{value}" for value in self._values_in(self.outputs)}
        body, _ = self._body(self.forward, {*saved, *returned}, False, set())
        symbols = sorted(self.symbols, key=str)
        names = (*saved, *map(str, symbols))
        start = [f"[{', '.join(map(self._name, primals))}] = inputs", "inputs.clear()"]
        start += [f"{symbol} = {code}" for symbol, code in self.kernels.input_sizes.items()]
        start += [f"o{value} = v{value}" for value in sorted(self.known) if self.nodes[value].op == "placeholder"]
        tensors = [n for n, name in enumerate(saved) if self._is_for_autograd(name)]
        shared = [n for n in tensors if saved[n] in self.shared]
        # An output is about to refer to the call's autograd node, which refers to what is saved. So a saved output is
        # detached, to avoid a cycle.
        outputs = {saved[n] for n in shared if self.nodes[int(saved[n][1:])].op != "placeholder"}
        kept = ", ".join(f"{name}.detach()" if name in outputs else name for name in names)
        end = f"return [{', '.join(self._returned(self.outputs, 'o'))}], [{kept}]"
        return Schedule(
            self._function("forward", "inputs", [*start, *body, end]),
            cache(lambda retains, yields: self._backward(names, retains, yields)),
            names,
            tensors,
            shared,
            self._weights(),
            self._spare(primals, set(saved)),
            frozenset(saved[n] for n in shared),
            {s: len(saved) + n for n, s in enumerate(symbols) if s not in self.kernels.input_sizes},
        )

    def _is_for_autograd(self, name: str) -> bool:
        """Return whether a saved value has to go through autograd's hooks and version checks.

        A custom Function may keep an input as an attribute, where autograd neither sees nor checks it.
        """
        if not name.startswith("v"):
            return True
        node = self.nodes[int(name[1:])]
        return is_tensor(node) and not (
            node.op == "placeholder" and name in self.shared and node.meta.get(aot.UNCHECKED)
        )

    def _weights(self) -> list[int]:
        read = {weight for line in self.backward if line.kernel for weight in self.kernels.weights(line.kernel[0])}
        return sorted(weight for weight in read if self.kernels.marked_weights[weight] in self.shared)

    def _spare(self, primals: Sequence[fx.Node], saved: set[str]) -> dict[str, int]:
        legality = self.lowering.facts.legality
        small = (n for n in primals if CHECKED in n.meta and n in legality.volatile and n not in legality.teachers)
        unchanged = (node for node in small if self.lowering.value_of[node] not in self.known)
        return {self._name(node): primals.index(node) for node in unchanged if self._name(node) not in saved}

    def _backward(self, saved: Sequence[str], retains: bool, yields: bool) -> Callable[..., Any]:
        lines, gradients = list(self.backward), list(self.gradients)
        for time, positions in sorted(self._finished().items(), reverse=True) if yields else ():
            leaving = [gradients[position] for position in positions]
            handed = ", ".join(f"{n}: {code}" for n, code in zip(positions, self._returned(leaving, "v")))
            reads = {f"v{value}" for value in self._values_in(leaving)}
            lines[time + 1 : time + 1] = (
                _Line(reads, set(), [f"handed = {{{handed}}}"]),
                _Line(set(), set(), ["yield handed"]),
            )
            for position in positions:
                gradients[position] = None
        at_the_end = {f"v{value}" for value in self._values_in(gradients)}
        at_the_end |= {self._name(node) for node in self.tangents if not is_tensor(node)} - {"_"}
        body, needed = self._body(lines, at_the_end, True, set(saved) if retains else set())
        tangents = list(map(self._name, self.tangents))
        start = [
            f"[{', '.join(saved)}] = saved",
            f"[{', '.join(tangents)}] = tangents",
            "saved.clear(); tangents.clear()",
        ]
        start += [f"del {name}" for name in set(tangents) - needed]
        return self._function(
            "backward", "saved, tangents", [*start, *body, f"return [{', '.join(self._returned(gradients, 'v'))}]"]
        )

    def _finished(self) -> dict[int, list[int]]:
        """Return the positions of the gradients that may leave after each line of the backward.

        A hook may update a parameter, so its gradient waits until the last line that uses that parameter.
        """
        last = {name: time for time, line in enumerate(self.backward) for name in (*line.reads, *line.writes)}
        found: dict[int, list[int]] = {}
        for position, gradient in enumerate(self.gradients):
            value = self.lowering.value_of.get(storage_root(gradient)) if isinstance(gradient, fx.Node) else None
            if value is not None and (parameters := self.graph.values[value].parameters) and value not in self.loaded:
                needs = (*parameters, *self._values_in([gradient]))
                found.setdefault(max(last.get(f"v{each}", 0) for each in needs), []).append(position)
        return found
