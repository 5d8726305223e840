"""The checker validates a plan by playing its schedule. It shares nothing with the search but the graph."""

from collections.abc import Iterable
from dataclasses import dataclass

from remat.plan.graph import Action, Graph, Kind, Op, Override, Plan


class InvalidPlanError(AssertionError):
    """A fault in remat's planner, caught before the plan could run."""


@dataclass
class Instance:
    """A value as one instruction made it. It is live from `birth` to `death`, which are positions in the schedule."""

    value: int | None  # This is None for a generator's state.
    bytes: int
    action: Action  # The instruction that made the instance has this action.
    birth: int
    death: int
    held: bool = False  # A held instance is live to the end, as an output is.


@dataclass(frozen=True)
class Playback:
    """The instances and the memory that playing a plan shows. A time is a position in its schedule."""

    instances: list[Instance]
    memory: list[int]  # This has the bytes that are in use at each instruction.
    workspace: list[int]
    backward_start: int

    @property
    def peak_time(self) -> int:
        return max(range(len(self.memory)), key=self.memory.__getitem__)

    def live_at(self, time: int) -> list[Instance]:
        return [instance for instance in self.instances if instance.birth <= time <= instance.death]


def check(graph: Graph, plan: Plan) -> Playback:
    """Play a plan, and raise unless it computes the graph safely, with the peak that it states."""
    player = _Player(graph)
    for time, (action, subject) in enumerate(plan.schedule):
        player.play(time, action, subject)
    playback = player.finish()
    _require(max(playback.memory) == plan.peak_bytes, f"its peak is {max(playback.memory)}, not {plan.peak_bytes}")
    return playback


def check_inlined(ops: Graph, inlined: Iterable[int]) -> None:
    """Raise unless the backward's kernels may compute these of the unfused `ops` inside themselves."""
    for op in (ops.ops[index] for index in inlined if not ops.ops[index].backward):
        for reason in map(ops.why_kept, op.outputs):
            _require(not reason, f"{op.name} is recomputed inside a kernel, but {reason}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidPlanError(f"remat made an invalid plan, which is a bug in remat: {fault}")


class _Player:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.instances: list[Instance] = []
        self.latest = {
            i: Instance(i, 0, Action.RUN, -1, -1) for i, v in enumerate(graph.values) if v.kind is Kind.INPUT
        }
        self.inputs = dict(self.latest)
        self.states: dict[int, Instance] = {}
        self.transfers: dict[int, Action] = {}
        self.ran: dict[int, None] = {}  # The keys are the ops that have run, in their order.
        self.mutated: set[int] = set()
        self.backward_start: int | None = None
        self.workspace: list[int] = []
        self.overwritable: list[list[Instance]] = []

    def play(self, time: int, action: Action, subject: int) -> None:
        self.workspace.append(0)
        self.overwritable.append([])
        if action is Action.BEGIN_BACKWARD:
            _require(self.backward_start is None, "the forward ends twice")
            self.backward_start = time
        elif action in (Action.RUN, Action.RERUN):
            self._run(time, action, subject, self.graph.ops[subject])
        elif action is Action.SAVE_STATE:
            _require(subject not in self.ran, "a generator state is saved after its op")
            self.states[subject] = self._make(None, self.graph.ops[subject].state_bytes, action, time)
        else:
            self._transfer(time, action, subject)

    def _run(self, time: int, action: Action, index: int, op: Op) -> None:
        values, outputs = self.graph.values, op.outputs
        _require(
            (self.backward_start is not None) == (op.backward or action is Action.RERUN),
            f"{op.name} is in the wrong pass",
        )
        self.workspace[time] = op.workspace
        if action is Action.RUN:
            _require(index not in self.ran, f"{op.name} runs twice")
            self.ran[index] = None
        else:
            _require(not op.backward and not op.ban, f"{op.name} is recomputed, but {op.ban}")
            outputs = tuple(value for value in outputs if not values[value].keep)
            self.workspace[time] += op.state_bytes + sum(values[v].bytes for v in op.outputs if values[v].keep)
            if op.state_bytes:
                _require(index in self.states, f"{op.name} is replayed without its generator state")
                self.states[index].death = time
        read = {value: self._read(time, value) for value in op.inputs}
        self.overwritable[time] = [read[value] for value in op.overwrites]
        self.mutated.update(op.mutates)
        for value in outputs:
            self.latest[value] = self._make(value, values[value].bytes, action, time)
            self.latest[value].held = action is Action.RUN and values[value].held

    def _transfer(self, time: int, action: Action, index: int) -> None:
        value = self.graph.values[index]
        # The value's kind does not tell its pass: a mask that only the backward reads may be made in the forward.
        backward = action is Action.LOAD or self.graph.producer.get(index, -1) >= self.graph.boundary
        _require((self.backward_start is not None) == backward, f"{value.name} moves in the wrong pass")
        if action is Action.COPY:
            _require(index not in self.mutated, f"{value.name} is copied after it was overwritten")
        else:
            before = {Action.STORE: None, Action.WAIT_STORE: Action.STORE, Action.LOAD: Action.WAIT_STORE}[action]
            _require(value.offloadable and self.transfers.get(index) is before, f"{value.name} is offloaded wrongly")
            self.transfers[index] = Action.WAIT_STORE if action is Action.LOAD else action
        if action is not Action.LOAD:
            self._read(time, index)
        if action in (Action.COPY, Action.LOAD):
            self.latest[index] = self._make(index, value.bytes, action, time)

    def _read(self, time: int, index: int) -> Instance:
        value = self.graph.values[index]
        _require(index in self.latest, f"{value.name} is read before it is made")
        instance = self.latest[index]
        if self.backward_start is not None and instance.birth < self.backward_start:
            _require(not value.volatile or instance.action is Action.COPY, f"{value.name} may have changed")
            possible = value.offloadable if value.override is Override.OFFLOAD else not self.graph.why_kept(index)
            _require(not (value.override and possible), f"{value.name} is saved against the user's override")
        instance.death = time
        return instance

    def _make(self, value: int | None, size: int, action: Action, time: int) -> Instance:
        self.instances.append(Instance(value, size, action, time, time))
        return self.instances[-1]

    def finish(self) -> Playback:
        graph, length = self.graph, len(self.workspace)
        _require(self.backward_start is not None, "the forward never ends")
        assert self.backward_start is not None
        ordered = [index for index, op in enumerate(graph.ops) if op.ordered]
        _require([index for index in self.ran if graph.ops[index].ordered] == ordered, "effects are lost or reordered")
        for index, value in enumerate(graph.values):
            if value.kind in (Kind.OUTPUT, Kind.GRADIENT):
                _require(graph.producer[index] in self.ran, f"{value.name} is never computed")
            for parameter in value.parameters if value.released else ():
                self.latest[index].death = max(self.latest[index].death, self.inputs[parameter].death)
        change = [0] * (length + 1)
        for instance in self.instances:
            instance.held |= graph.retained and instance.birth < self.backward_start < instance.death
            instance.death = length - 1 if instance.held else instance.death
            change[instance.birth] += instance.bytes
            change[instance.death + 1] -= instance.bytes
        memory, live = [], 0
        for time in range(length):
            live += change[time]
            own = [i for i in self.overwritable[time] if not i.held]
            memory.append(live + self.workspace[time] - max((i.bytes for i in own if i.death == time), default=0))
        return Playback(self.instances, memory, self.workspace, self.backward_start)
