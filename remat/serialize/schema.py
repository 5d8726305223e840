"""The graph file and the step file. These must open for ever, so they share nothing with the planner.

Each version only adds fields. migration.py says what an earlier file meant, where their defaults do not.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

VERSION = 4
MOST_FILE_BYTES = 512 * 2**20
MOST_NODES = 250_000  # ops, and also values, of one graph
MOST_TILINGS = 64
MOST_PLANS = 128  # that the calls of one graph take
MOST_BYTES = 2**53  # the planner adds sizes up in floats

Index = Annotated[int, Field(ge=0, lt=MOST_NODES)]
Bytes = Annotated[int, Field(ge=0, le=MOST_BYTES)]
Count = Annotated[int, Field(ge=0, le=2**100)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Version = Annotated[int, Field(ge=1, le=VERSION)]
Text = Annotated[str, Field(max_length=10_000)]
Many = Field(max_length=MOST_NODES, fail_fast=True)
Tilings = Field(min_length=1, max_length=MOST_TILINGS)
Indices = Annotated[tuple[Index, ...], Many]
Texts = Annotated[tuple[Text, ...], Many]
Fates = Annotated[tuple[Literal["kept", "added", "consumed", "buffered"], ...], Field(max_length=4, fail_fast=True)]
Itemsize = Annotated[int, Field(ge=1, le=16)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ValueRecord(Record):
    name: Text
    bytes: Bytes
    kind: Literal["input", "activation", "output", "temporary", "gradient"] = "activation"
    dtype: Text = ""
    shape: Annotated[tuple[Count, ...], Many] = ()
    volatile: bool = False
    keep: Text | None = None
    wish: Literal["recompute", "offload"] | None = None
    offloadable: bool = False
    parameters: Indices = ()


class OpRecord(Record):
    name: Text
    inputs: Indices
    outputs: Indices
    backward: bool = False
    seconds: Seconds = 0.0
    workspace: Bytes = 0
    ban: Text | None = None
    ordered: bool = False
    mutates: Indices = ()
    state_bytes: Bytes = 0
    overwrites: Indices = ()
    flops: Count = 0
    unit: Literal["matmul", "convolution", "attention", "causal attention"] = "matmul"
    arithmetic: Count = 0
    reads: Annotated[tuple[Bytes, ...], Many] = ()
    target: Text = ""
    module: Text = ""
    source: Text = ""
    autocast: Text = ""


class KernelRecord(Record):
    op: Index  # whose body it is in
    flops: Count = 0
    unit: Literal["matmul", "convolution", "attention", "causal attention"] = "matmul"
    arithmetic: Count = 0
    bytes: Bytes = 0
    dtype: Text = ""
    runs: Index = 1
    padding: Count = 0


class TrainedRecord(Record):
    value: Index
    bytes: Bytes
    fates: Fates = ()
    released: bool = False


class TilingRecord(Record):
    tiles: Texts = ()
    offload_seconds_per_byte: Annotated[float, Field(ge=0, le=1)] = 0.0
    values: Annotated[list[ValueRecord], Many]
    ops: Annotated[list[OpRecord], Many]
    kernels: Annotated[list[KernelRecord], Many] = []
    trained: Annotated[list[TrainedRecord], Many] = []

    @model_validator(mode="after")
    def _parameters_are_inputs(self) -> Self:
        inputs = {index for index, value in enumerate(self.values) if value.kind == "input"}
        for value in (value for value in self.values if value.parameters):
            _require(value.kind == "gradient", f"{value.name!r} has parameters, and is not a gradient")
            _require(inputs.issuperset(value.parameters), f"a parameter of {value.name!r} is not an input")
        trained = {record.value for record in self.trained}
        _require(trained <= inputs, "`trained` lists a value that is not an input")
        _require(len(trained) == len(self.trained), "`trained` lists a value twice")
        return self

    @model_validator(mode="after")
    def _is_a_training_step(self) -> Self:
        passes = [op.backward for op in self.ops]
        _require(any(passes) and passes == sorted(passes), "the ops must be a forward and then a backward")
        _require(all(kernel.op < len(self.ops) for kernel in self.kernels), "`kernels` names an op that is missing")
        made = {index for index, value in enumerate(self.values) if value.kind == "input"}
        for op in self.ops:
            self._check_op(op, made)
            made.update(op.outputs)
        for index, value in enumerate(self.values):
            _require(index in made or value.kind not in ("output", "gradient"), f"no op makes {value.name!r}")
        total = sum(value.bytes for value in self.values) + sum(op.workspace + op.state_bytes for op in self.ops)
        _require(total <= MOST_BYTES, f"its sizes add up to more than {MOST_BYTES} bytes")
        return self

    def _check_op(self, op: OpRecord, made: set[int]) -> None:
        name = f"op {op.name!r}"
        for index in (*op.inputs, *op.outputs, *op.mutates):
            _require(index < len(self.values), f"{name} refers to value {index}, and there are {len(self.values)}")
        _require(
            made.issuperset(op.inputs), f"{name} reads a value before it is made: the ops are cyclic or out of order"
        )
        _require(made.isdisjoint(op.outputs), f"{name} makes a value that exists already")
        _require(len({*op.inputs, *op.outputs}) == len(op.inputs) + len(op.outputs), f"{name} lists a value twice")
        _require(set(op.overwrites) <= set(op.inputs), f"{name} overwrites a value that it does not read")
        _require(len(op.reads) in (0, len(op.inputs)), f"{name} needs one entry in `reads` for each input")


class PlanRecord(Record):
    tiling: Index
    peak_bytes: Bytes
    steps: Annotated[
        list[tuple[Literal["run", "rerun", "save state", "turn", "copy", "store", "settle", "load"], Index]],
        Field(max_length=8 * MOST_NODES, fail_fast=True),
    ]


class _File(Record):
    format: str  # first, so that a reader knows what it has before it finds any fault
    version: Version
    budget_bytes: Count | None
    for_the_job: bool = False
    resident_bytes: Bytes
    trained_bytes: Bytes
    trained_sizes: Annotated[list[tuple[Bytes, Itemsize]], Many] = []

    @model_validator(mode="after")
    def _sizes_add_up(self) -> Self:
        total = sum(elements * itemsize for elements, itemsize in self.trained_sizes)
        _require(self.version == 1 or total == self.trained_bytes, "`trained_sizes` do not add up to `trained_bytes`")
        return self


class _GraphFile(_File):
    format: Literal["remat-graph"]
    name: Text
    device: Text
    offload_to_host: bool = False
    retained: bool = False
    notes: Texts = ()
    plan: PlanRecord
    other_plans: Annotated[list[PlanRecord], Field(max_length=MOST_PLANS, fail_fast=True)] = []

    @property
    def plans(self) -> list[PlanRecord]:
        return [self.plan, *self.other_plans]


class GraphFile(_GraphFile):
    tilings: Annotated[list[TilingRecord], Tilings]


class GraphOutline(_GraphFile):
    """A graph file as it is read: each tiling has been checked, and is replaced by its position in the text."""

    tilings: Annotated[list[int], Tilings]

    @model_validator(mode="after")
    def _plans_a_tiling(self) -> Self:
        for plan in self.plans:
            _require(plan.tiling < len(self.tilings), f"the plan is for tiling {plan.tiling}, which is missing")
        return self


class StageRecord(Record):
    graph: Index | None = None
    plan: Index = 0
    forward_peak_bytes: Bytes = 0
    held_bytes: Bytes = 0
    backward_peak_bytes: Bytes = 0
    left_bytes: Bytes = 0
    output_bytes: Bytes = 0
    waiting_bytes: Bytes = 0
    retained: bool = False
    shares_plan: bool = False


class GradientsRecord(Record):
    stage: Index
    bytes: Bytes
    fates: Fates = ()


class StepFile(_File):
    format: Literal["remat-step"]
    peak_bytes: Bytes
    stages: Annotated[list[StageRecord], Many]
    order: Annotated[list[tuple[Index, Literal["forward", "backward", "freed"]]], Many] = []
    gradients: Annotated[list[GradientsRecord], Many] = []

    @model_validator(mode="after")
    def _calls_a_graph(self) -> Self:
        _require(any(stage.graph is not None for stage in self.stages), "no stage calls a graph")
        _require(all(r.stage < len(self.stages) for r in self.gradients), "`gradients` names a stage that is missing")
        _require(all(stage < len(self.stages) for stage, _ in self.order), "`order` names a stage that is missing")
        return self


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
