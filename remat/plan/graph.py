"""The plain graph of a training step, and a plan for it. A plan's *schedule* is a sequence of *instructions*.

Memory use is defined once, here. A value is one storage; views are not values. Each instruction that makes a value
makes a new *instance* of it, and an instruction reads the latest instance. An instance's live range is from the
instruction that makes it to the last one that reads it. The first instance of an output is *held*: live to the end.
So is that of a gradient, unless it can be offloaded until the last op reads it, and in a *retained* graph so is every
instance that the forward saves for the backward. A *released* gradient is live only until the last read of it or of its
parameter. Inputs cost nothing.

The memory at an instruction is the bytes of all live instances plus its workspace, less one input that dies there if
the op can write its result over it. The peak is the highest memory at any instruction.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple


class Kind(StrEnum):
    INPUT = "input"
    ACTIVATION = "activation"
    OUTPUT = "output"
    # A temporary is used up in the backward. It is made there too, unless fuse.py moves its op into the forward.
    TEMPORARY = "temporary"
    GRADIENT = "gradient"


class Fusion(StrEnum):
    """The ways that a fusing compiler treats an op."""

    OPAQUE = "opaque"  # The op is a library call, so its inputs and outputs are in memory.
    ROOT = "root"  # The op computes its inlined inputs itself, and writes its result to memory.
    INLINE = "inline"  # The op can be computed inside its users.


class Unit(StrEnum):
    """The kinds of matrix FLOPs, which a device runs at different rates."""

    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    CAUSAL_ATTENTION = "causal attention"  # Its FLOPs are counted as if it had no mask.


class Override(StrEnum):
    """The user's request for a value, which holds whatever the budget."""

    RECOMPUTE = "recompute"
    OFFLOAD = "offload"


@dataclass(frozen=True, slots=True)
class Value:
    name: str
    bytes: int
    kind: Kind = Kind.ACTIVATION
    dtype: str = ""
    shape: tuple[int, ...] = ()
    volatile: bool = False  # A volatile value may change after the forward, so the backward reads only a copy.
    keep: str | None = None  # This is the reason that the value must be saved, even if its op runs again.
    override: Override | None = None
    offloadable: bool = False
    # True puts the value in memory, False inlines it if possible, and None lets fuse.py choose.
    stored: bool | None = None
    # A gradient that can be handed to autograd early lists here the inputs that a hook may then update.
    parameters: tuple[int, ...] = ()
    released: bool = False  # If true, such a gradient is freed once it has been handed over.

    @property
    def held(self) -> bool:
        """Return whether the value's first instance is live to the end."""
        return self.kind is Kind.OUTPUT or (self.kind is Kind.GRADIENT and not (self.offloadable or self.released))


class Work(NamedTuple):
    """The quantities that a kernel's time depends on, and how often it runs."""

    flops: int = 0
    unit: Unit = Unit.MATMUL
    arithmetic: int = 0
    bytes: int = 0  # The kernel reads and writes this many bytes in all.
    dtype: str = ""  # The kernel computes in this dtype.
    runs: int = 1
    padding: int = 0  # A product computes this many more FLOPs if its result is padded to whole thread blocks.


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    backward: bool = False
    seconds: float = 0.0
    workspace: int = 0
    ban: str | None = None  # This is the reason that the op must not run twice.
    ordered: bool = False  # An ordered op has an effect, so it runs even if unread, and in order with other such ops.
    mutates: tuple[int, ...] = ()  # The op writes to these inputs of the graph.
    state_bytes: int = 0  # To run a random op again, this many bytes of its generator's state are saved.
    fusion: Fusion = Fusion.OPAQUE
    overwrites: tuple[int, ...] = ()  # The op's result may take the memory of one of these inputs.
    flops: int = 0  # Only matrix products, convolutions and attention count here.
    unit: Unit = Unit.MATMUL
    arithmetic: int = 0  # All other work counts here, in elementwise additions.
    reads: tuple[int, ...] = ()  # The op reads this many bytes of each input. If this is empty, it reads them whole.
    target: str = ""
    module: str = ""
    source: str = ""
    autocast: str = ""
    body: tuple[Work, ...] = ()  # A loop over tiles lists its kernels here, and they take all its time.


@dataclass(frozen=True)
class Graph:
    """A graph's ops are in a runnable order, the forward's first. Ops and values refer to each other by index."""

    values: tuple[Value, ...]
    ops: tuple[Op, ...]
    # Offloading a byte and loading it again takes this long, less what compute hides.
    offload_seconds_per_byte: float = 0.0
    retained: bool = False  # If true, the backward frees no saved value, as with `retain_graph=True`.

    @cached_property
    def boundary(self) -> int:
        """Return the number of forward ops, which is the index of the backward's first."""
        return sum(not op.backward for op in self.ops)

    @cached_property
    def producer(self) -> dict[int, int]:
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.values]
        for index, op in enumerate(self.ops):
            for value in op.inputs:
                users[value].append(index)
        return users

    def why_kept(self, value: int) -> str | None:
        """Return the reason that a forward value cannot be recomputed, if there is one."""
        if value not in self.producer:
            return "it is an input"
        return self.values[value].keep or self.ops[self.producer[value]].ban


class Action(StrEnum):
    """The things that an instruction can do. Graph files store the strings."""

    RUN = "run"  # Run an op for the first time.
    RERUN = "rerun"  # Run a forward op again, in the backward.
    SAVE_STATE = "save state"  # Save the generator's state before a random op.
    BEGIN_BACKWARD = "turn"  # End the forward and begin the backward.
    COPY = "copy"  # Copy a volatile value, for the backward to read.
    STORE = "store"  # Start to offload a value.
    WAIT_STORE = "settle"  # Wait until a value is offloaded, so that its memory can be freed.
    LOAD = "load"  # Start to bring an offloaded value back.


class Instruction(NamedTuple):
    action: Action
    subject: int  # This is an op for RUN, RERUN and SAVE_STATE, and a value for COPY, STORE, WAIT_STORE and LOAD.


@dataclass(frozen=True)
class Plan:
    schedule: tuple[Instruction, ...]
    forward_peak_bytes: int
    held_bytes: int  # These bytes are live between the forward and the backward.
    backward_peak_bytes: int
    seconds: float
    extra_seconds: float  # This part of `seconds` goes to recomputing and offloading.
    extra_flops: int

    @property
    def peak_bytes(self) -> int:
        return max(self.forward_peak_bytes, self.backward_peak_bytes)
