"""The fields of a graph file and of a step file. Their docstrings are the descriptions in the published JSON schema.

Every later remat has to open these files, so the records share no class with the planner. Each version only adds
fields. Where the default of a new field does not say what an earlier file meant, migration.py does.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

VERSION = 4
MOST_FILE_BYTES = 512 * 2**20
MOST_NODES = 250_000  # A graph may have this many ops, and as many values.
MOST_TILINGS = 64
MOST_PLANS = 128  # The calls of one graph may take this many plans beside the first.
MOST_BYTES = 2**53  # The planner adds sizes up in floats, which are exact up to here.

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
UseNames = Annotated[tuple[Literal["kept", "added", "consumed", "buffered"], ...], Field(max_length=4, fail_fast=True)]
Itemsize = Annotated[int, Field(ge=1, le=16)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ValueRecord(Record):
    """One storage. Ops and plans refer to it by its position in `values`."""

    name: Text
    """A value that a fused kernel never stores has an empty name and 0 bytes."""
    bytes: Bytes
    kind: Literal["input", "activation", "output", "temporary", "gradient"] = "activation"
    dtype: Text = ""
    """The dtype is displayed, and picks the rate of a matrix product."""
    shape: Annotated[tuple[Count, ...], Many] = ()
    """The shape is only displayed."""
    volatile: bool = False
    """A volatile value may change after the forward, so the backward reads only a copy."""
    keep: Text | None = None
    """This is the reason that the value may not be recomputed, if there is one."""
    wish: Literal["recompute", "offload"] | None = None
    """The user asked for this, whatever the budget."""
    offloadable: bool = False
    parameters: Indices = ()
    """A gradient that can leave the backward early lists the inputs that a hook may then update. It leaves after their
    last read. Version 2 added this."""


class OpRecord(Record):
    """One kernel, or one loop over tiles. It refers to values by their positions in `values`."""

    name: Text
    inputs: Indices
    outputs: Indices
    backward: bool = False
    seconds: Seconds = 0.0
    """The op is predicted to take this long."""
    workspace: Bytes = 0
    """The op takes these bytes only while it runs."""
    ban: Text | None = None
    """This is the reason that the op may not run twice, if there is one."""
    ordered: bool = False
    """An ordered op has an effect, and keeps its place among such ops."""
    mutates: Indices = ()
    """The op writes to these inputs of the graph."""
    state_bytes: Bytes = 0
    """A random op needs this much saved generator state to run again."""
    overwrites: Indices = ()
    """The op's result may take the memory of one of these inputs."""
    flops: Count = 0
    """These are the FLOPs of matrix products, convolutions and attention. They run at the rate that `unit` names."""
    unit: Literal["matmul", "convolution", "attention", "causal attention"] = "matmul"
    arithmetic: Count = 0
    """All other work is counted here, in elementwise additions."""
    reads: Annotated[tuple[Bytes, ...], Many] = ()
    """The op reads this many bytes of each input. If the list is empty, it reads them whole."""
    target: Text = ""
    """`target`, `module`, `source` and `autocast` say where the op came from."""
    module: Text = ""
    source: Text = ""
    autocast: Text = ""


class KernelRecord(Record):
    """A kernel in the body of a loop over tiles. It is listed so that the loop can be priced for another device."""

    op: Index
    """The loop has this position in `ops`."""
    flops: Count = 0
    """`flops`, `unit` and `arithmetic` are as for an op, and count one run."""
    unit: Literal["matmul", "convolution", "attention", "causal attention"] = "matmul"
    arithmetic: Count = 0
    bytes: Bytes = 0
    """One run reads and writes this many bytes."""
    dtype: Text = ""
    """The kernel computes in this dtype."""
    runs: Index = 1
    padding: Count = 0
    """A product computes this many FLOPs beyond `flops`, since it fills whole thread blocks."""


class TrainedRecord(Record):
    """An input of a graph that is a trained parameter."""

    value: Index
    """The parameter has this position in `values`."""
    bytes: Bytes
    """The size is without the allocator's rounding."""
    fates: UseNames = ()
    """These are all the uses that autograd was seen to make of its gradient: `kept` as a new `.grad`, `added` to one,
    `consumed` by a hook, or `buffered` for another call's share or for `autograd.grad`. There are none before the first
    backward."""
    released: bool = False
    """The stored plan frees this parameter's gradient as it leaves the backward, if all the gradient's `parameters` are
    released."""


class TilingRecord(Record):
    """A graph in one tiling, or untiled. Every gradient in it is live until the backward ends."""

    tiles: Texts = ()
    """These say in words what is tiled."""
    offload_seconds_per_byte: Annotated[float, Field(ge=0, le=1)] = 0.0
    values: Annotated[list[ValueRecord], Many]
    ops: Annotated[list[OpRecord], Many]
    """The ops are in a runnable order, with the forward's first."""
    kernels: Annotated[list[KernelRecord], Many] = []
    """Version 3 added this. In earlier versions each tile has ops of its own."""
    trained: Annotated[list[TrainedRecord], Many] = []
    """Version 2 added this."""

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
    """A schedule for one tiling of a graph."""

    tiling: Index
    """The plan is for the graph at this position in `tilings`."""
    peak_bytes: Bytes
    steps: Annotated[
        list[tuple[Literal["run", "rerun", "save state", "turn", "copy", "store", "settle", "load"], Index]],
        Field(max_length=8 * MOST_NODES, fail_fast=True),
    ]
    """Each step is `[action, index]`. The index is an op's for `run`, `rerun` and `save state`, and a value's for
    `copy`, `store`, `settle` (which waits for the store) and `load`. `["turn", 0]` ends the forward."""


class _CommonFields(Record):
    format: str  # This is written first, so that a reader knows the kind of file before it finds any fault.
    version: Version
    budget_bytes: Count | None
    """This is the budget of the whole step, without accumulated gradients. It is null for the budget "min"."""
    for_the_job: bool = False
    """If this is true, accumulated gradients count against the budget, as they do for "min", "auto" and a total.
    Version 2 added this."""
    resident_bytes: Bytes
    """The parameters, buffers and inputs take this much."""
    trained_bytes: Bytes
    """The parameters that need gradients take this much."""
    trained_sizes: Annotated[list[tuple[Bytes, Itemsize]], Many] = []
    """Each trained parameter has `[elements, bytes of an element]` here, in the model's order. They add up to
    `trained_bytes`. Version 2 added this."""

    @model_validator(mode="after")
    def _sizes_add_up(self) -> Self:
        total = sum(elements * itemsize for elements, itemsize in self.trained_sizes)
        _require(self.version == 1 or total == self.trained_bytes, "`trained_sizes` do not add up to `trained_bytes`")
        return self


class _GraphFields(_CommonFields):
    format: Literal["remat-graph"]
    name: Text
    """The graph is named after its module or function."""
    device: Text
    """The ops were priced with the device profile of this name."""
    offload_to_host: bool = False
    """If this is true, offloading is priced for pinned memory, and otherwise for files."""
    retained: bool = False
    """If this is true, the graph is planned for `retain_graph=True`. Version 2 added this."""
    notes: Texts = ()
    """A report of the graph repeats these notes."""
    plan: PlanRecord
    """The graph's first call takes this plan."""
    other_plans: Annotated[list[PlanRecord], Field(max_length=MOST_PLANS, fail_fast=True)] = []
    """The graph's other calls take these plans, where they differ. Version 4 added this."""

    @property
    def plans(self) -> list[PlanRecord]:
        return [self.plan, *self.other_plans]


class GraphFile(_GraphFields):
    """The file `graph-N.json`, which has one graph in each of its tilings, and the plans that its calls take."""

    tilings: Annotated[list[TilingRecord], Tilings]
    """The untiled graph comes first. Each later one has smaller tiles or more tiled regions."""


class GraphOutline(_GraphFields):
    """A graph file as it is read. Each tiling has been checked, and is replaced by its position in the text."""

    tilings: Annotated[list[int], Tilings]

    @model_validator(mode="after")
    def _plans_a_tiling(self) -> Self:
        for plan in self.plans:
            _require(plan.tiling < len(self.tilings), f"the plan is for tiling {plan.tiling}, which is missing")
        return self


class StageRecord(Record):
    """One call of a graph, or the uncompiled code between two calls."""

    graph: Index | None = None
    """The stage calls the graph in `graph-N.json` with this N. It is null for uncompiled code."""
    plan: Index = 0
    """The call takes this one of its graph's plans, where 0 is `plan` and the rest are `other_plans`. Version 4 added
    this."""
    forward_peak_bytes: Bytes = 0
    """This, `held_bytes` and `backward_peak_bytes` are what the stage takes beyond its graph's plan."""
    held_bytes: Bytes = 0
    backward_peak_bytes: Bytes = 0
    left_bytes: Bytes = 0
    """These gradients outlive the stage's backward, if none is freed. Before version 4 the outputs are counted here
    too."""
    output_bytes: Bytes = 0
    """The caller may hold these outputs until `backward()` returns. Version 4 added this."""
    waiting_bytes: Bytes = 0
    """This much more is live during the stage's backward. remat reads it from early files, and no longer writes it."""
    retained: bool = False
    """If this is true, the graph's saved values outlive its backward. Version 2 added this."""
    shares_plan: bool = False
    """If this is true, the call ran under saved-tensor hooks, where all calls of a graph take one plan. Version 4 added
    this."""


class GradientsRecord(Record):
    """The parameters whose gradients had the same uses, and to which one stage is the first to give a gradient."""

    stage: Index
    """That stage has this position in `stages`."""
    bytes: Bytes
    fates: UseNames = ()
    """The names are those of a trained input in a graph file."""


class StepFile(_CommonFields):
    """The file `step.json`, which says how a step calls its graphs and what its uncompiled code takes."""

    format: Literal["remat-step"]
    peak_bytes: Bytes
    """This is the step's peak, without accumulated gradients."""
    stages: Annotated[list[StageRecord], Many]
    """The stages are in the forward's order."""
    order: Annotated[list[tuple[Index, Literal["forward", "backward", "freed"]]], Many] = []
    """Each entry is `[stage, phase]`, in the order that they happen. A call that is dropped with no backward has the
    phase `freed`. The list is left out if the stages run forward and then back. Version 4 added this."""
    gradients: Annotated[list[GradientsRecord], Many] = []
    """Version 2 added this."""

    @model_validator(mode="after")
    def _calls_a_graph(self) -> Self:
        _require(any(stage.graph is not None for stage in self.stages), "no stage calls a graph")
        _require(all(r.stage < len(self.stages) for r in self.gradients), "`gradients` names a stage that is missing")
        _require(all(stage < len(self.stages) for stage, _ in self.order), "`order` names a stage that is missing")
        return self


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
