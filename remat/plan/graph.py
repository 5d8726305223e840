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
    TEMPORARY = "temporary"  # used up in the backward, and made there unless fuse.py moves its op into the forward
    GRADIENT = "gradient"


class Fusion(StrEnum):
    """How a fusing compiler treats an op."""

    OPAQUE = "opaque"  # a library call: its inputs and outputs are in memory
    ROOT = "root"  # computes its inlined inputs itself, and writes its result to memory
    INLINE = "inline"  # can be computed inside its users


class Unit(StrEnum):
    """Which of a device's rates an op's matrix FLOPs run at."""

    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    CAUSAL_ATTENTION = "causal attention"  # Its FLOPs are counted as if it had no mask.


class Override(StrEnum):
    """What the user asked for a value, whatever the budget."""

    RECOMPUTE = "recompute"
    OFFLOAD = "offload"


@dataclass(frozen=True, slots=True)
class Value:
    name: str
    bytes: int
    kind: Kind = Kind.ACTIVATION
    dtype: str = ""
    shape: tuple[int, ...] = ()
    volatile: bool = False  # may change after the forward, so the backward reads only a copy
    keep: str | None = None  # why it must be saved, even if its op runs again
    override: Override | None = None
    offloadable: bool = False
    stored: bool | None = None  # True puts it in memory, False inlines it if it can, and None lets fuse.py choose
    parameters: tuple[int, ...] = ()  # of a gradient that can be handed over early: the inputs that a hook may update
    released: bool = False  # such a gradient is freed once it has been handed over

    @property
    def held(self) -> bool:
        """Whether its first instance is live to the end."""
        return self.kind is Kind.OUTPUT or (self.kind is Kind.GRADIENT and not (self.offloadable or self.released))


class Work(NamedTuple):
    """What a kernel's time depends on, and how often it runs."""

    flops: int = 0
    unit: Unit = Unit.MATMUL
    arithmetic: int = 0
    bytes: int = 0  # read and written
    dtype: str = ""  # that it computes in
    runs: int = 1
    padding: int = 0  # A product computes these FLOPs more if its result is padded to whole thread blocks.


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    backward: bool = False
    seconds: float = 0.0
    workspace: int = 0
    ban: str | None = None  # why it must not run twice
    ordered: bool = False  # has an effect: runs even if unread, and in order with other such ops
    mutates: tuple[int, ...] = ()  # the graph's inputs that it writes to
    state_bytes: int = 0  # of the random generator's state, which is saved to run it again
    fusion: Fusion = Fusion.OPAQUE
    overwrites: tuple[int, ...] = ()  # inputs whose memory its result may take
    flops: int = 0  # of matrix products, convolutions and attention
    unit: Unit = Unit.MATMUL
    arithmetic: int = 0  # other work, in elementwise additions
    reads: tuple[int, ...] = ()  # bytes read of each input; all of it if empty
    target: str = ""
    module: str = ""
    source: str = ""
    autocast: str = ""
    body: tuple[Work, ...] = ()  # of a loop over tiles: its kernels, which take all its time


@dataclass(frozen=True)
class Graph:
    """Ops are in a runnable order, the forward's first. Ops and values refer to each other by index."""

    values: tuple[Value, ...]
    ops: tuple[Op, ...]
    offload_seconds_per_byte: float = 0.0  # out and back again, less what compute hides
    retained: bool = False  # as by `retain_graph=True`, so the backward frees no saved value

    @cached_property
    def boundary(self) -> int:
        """The number of forward ops."""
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
        """The reason that a forward value cannot be recomputed, if there is one."""
        if value not in self.producer:
            return "it is an input"
        return self.values[value].keep or self.ops[self.producer[value]].ban


class Action(StrEnum):
    """What an instruction does. Graph files store the strings."""

    RUN = "run"  # an op, for the first time
    RERUN = "rerun"  # a forward op again, in the backward
    SAVE_STATE = "save state"  # the generator state before a random op
    BEGIN_BACKWARD = "turn"  # the forward ends and the backward begins
    COPY = "copy"  # a volatile value, for the backward to read
    STORE = "store"  # start to offload a value
    WAIT_STORE = "settle"  # wait for that, so that its memory can be freed
    LOAD = "load"  # start to bring it back


class Instruction(NamedTuple):
    action: Action
    subject: int  # an op for RUN, RERUN and SAVE_STATE; a value for COPY, STORE, WAIT_STORE and LOAD


@dataclass(frozen=True)
class Plan:
    schedule: tuple[Instruction, ...]
    forward_peak_bytes: int
    held_bytes: int  # live between the forward and the backward
    backward_peak_bytes: int
    seconds: float
    extra_seconds: float  # the part of `seconds` that is recomputing and offloading
    extra_flops: int

    @property
    def peak_bytes(self) -> int:
        return max(self.forward_peak_bytes, self.backward_peak_bytes)
