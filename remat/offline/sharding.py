"""Works out what FSDP2 adds on each card: shards of the parameters, and buffers to gather and reduce them.

The step is traced with whole parameters and gradients, so one trace serves any number of cards. This needs no torch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from remat.offline.loop import Parameter
from remat.offline.step import PlainStep
from remat.plan.stages import CallCost, Stage
from remat.serialize.schema import GradientsRecord
from remat.util.units import size_text


class Sharded(NamedTuple):
    """The sizes of a parameter that FSDP2 shards."""

    rows: int  # This is the length of the dimension that is sharded.
    row_elements: int
    itemsize: int
    gathered_itemsize: int  # The whole gradient has this item size too.
    reduced_itemsize: int
    is_trained: bool

    def shard(self, gpus: int) -> Parameter:
        """Return one card's shard. FSDP2 pads every shard to the size of the first card's."""
        return Parameter(-(-self.rows // gpus) * self.row_elements, self.itemsize)


class ShardGroup(NamedTuple):
    """The parameters of one call of `fully_shard`."""

    parameters: Sequence[Sharded]
    reshards: bool  # If this is true, the gathered parameters are freed after the group's forward.


class Event(NamedTuple):
    """The forward enters or leaves a group's module."""

    group: int
    enters: bool
    is_outermost: bool
    stage: int


@dataclass(frozen=True)
class Layout:
    groups: Sequence[ShardGroup]
    events: Sequence[Event]  # The events are in the forward's order.
    gpus: int  # The model was sharded over this many cards. It is 1 if the model came unsharded.
    returned_bytes: int  # The outputs that the model's caller gets take this much.


class _GroupBytes(NamedTuple):
    """The bytes of one group's parameters and gradients, in each form that FSDP2 gives them."""

    gathered: int
    gradients: int  # These are the whole gradients, before they are reduced.
    reduced: int  # The whole gradients are copied into a buffer of this size to be reduced.
    shards: int  # One card's shards of the gradients take this much.

    @staticmethod
    def of(group: ShardGroup, gpus: int) -> "_GroupBytes":
        trained = [p for p in group.parameters if p.is_trained]
        return _GroupBytes(
            sum(p.shard(gpus).elements * gpus * p.gathered_itemsize for p in group.parameters),
            sum(p.rows * p.row_elements * p.gathered_itemsize for p in trained),
            sum(p.shard(gpus).elements * gpus * p.reduced_itemsize for p in trained),
            sum(p.shard(gpus).bytes for p in trained),
        )


def sharded(step: PlainStep, layout: Layout, gpus: int) -> PlainStep:
    """Return the step as one of `gpus` cards runs it. `step` must count none of the layout's parameters."""
    parameters = [parameter for group in layout.groups for parameter in group.parameters]
    buffers = _Buffers(layout, gpus, on_gloo=step.device.type == "cpu")
    stages = [buffers.forward(number, stage) for number, stage in enumerate(step.kept_stages)]
    stages = [buffers.backward(number, stages[number]) for number in reversed(range(len(stages)))][::-1]
    stages = _less_freed_outputs(stages, layout.returned_bytes)
    note = (
        f"All figures are for each of {gpus} cards, under FSDP2 with {len(layout.groups)} groups of parameters. Each "
        f"group's module is compiled. Gathered parameters and whole gradients take up to {size_text(buffers.most)}, "
        "which the peaks include. The time of the collectives, and NCCL's own memory, are not counted."
    )
    return PlainStep(
        step.graphs,
        stages,
        [GradientsRecord(stage=n, bytes=int(stage.gradient_bytes), fates=("kept",)) for n, stage in enumerate(stages)],
        step.resident_bytes + sum(parameter.shard(gpus).bytes for parameter in parameters),
        [*step.trained, *(parameter.shard(gpus) for parameter in parameters if parameter.is_trained)],
        (note, *step.notes),
        step.order,
    )


def _less_freed_outputs(stages: list[Stage], returned_bytes: int) -> list[Stage]:
    """Return the stages with the outputs that have been freed taken off their backward peaks.

    Stages count every call's outputs until the backward ends, but a block's are freed sooner. A live run measures that
    as room for FSDP2's buffers.
    """
    kept = max(returned_bytes, stages[-2].output_bytes)  # A lazy output keeps other outputs of the last call alive.
    later, result = sum(stage.output_bytes for stage in stages), []
    for stage in stages:
        later -= stage.output_bytes
        backward = max(stage.fixed.backward_peak_bytes - max(later - kept, 0), 0)
        result.append(replace(stage, fixed=stage.fixed._replace(backward_peak_bytes=backward)))
    return result


class _Buffers:
    """Follows FSDP2's allocations through the stages of a forward, and then back."""

    def __init__(self, layout: Layout, gpus: int, on_gloo: bool) -> None:
        self.groups, self.gpus = layout.groups, gpus
        self.sizes = [_GroupBytes.of(group, gpus) for group in layout.groups]
        # A collective's buffer exists this many times while it runs, since gloo works on a copy of its own.
        self.copies = 2 if on_gloo else 1
        self.events: defaultdict[int, list[Event]] = defaultdict(list)
        for event in layout.events:
            self.events[event.stage].append(event)
        # These are the groups in the order that the forward left them. The backward takes them from the end.
        self.left = [event.group for event in layout.events if not event.enters]
        self.unsharded: set[int] = set()
        self.prefetched: set[int] = set()
        self.reduced: set[int] = set()
        self.last_buffer = 0  # FSDP2 keeps a collective's buffer until the next group needs one.
        self.gradients = 0.0  # These bytes of whole gradients wait for the end of their group's backward.
        self.new_shards = 0  # The current stage has made this many bytes of gradient shards.
        self.most = 0.0

    def _live(self, more: float = 0) -> float:
        gathered = sum(self.sizes[group].gathered for group in (*self.unsharded, *self.prefetched))
        live = gathered + self.last_buffer + self.gradients + self.new_shards + more
        self.most = max(self.most, live)
        return live

    def forward(self, number: int, stage: Stage) -> Stage:
        peak = self._live()
        for event in self.events[number]:
            size = self.sizes[event.group].gathered
            if event.enters and event.group not in self.unsharded:
                gathering, self.last_buffer = self._live(self.copies * size), size
                self.unsharded.add(event.group)
                peak = max(peak, gathering, self._live())
            elif not event.enters:
                self.unsharded -= {event.group} if self.groups[event.group].reshards else set()
                self.last_buffer = 0 if event.is_outermost else self.last_buffer
        return replace(stage, fixed=stage.fixed._replace(forward_peak_bytes=stage.fixed.forward_peak_bytes + peak))

    def backward(self, number: int, stage: Stage) -> Stage:
        """Return the stage with FSDP2's buffers in its backward peak, and with shards for its gradients.

        A stage's own code runs once the backward has left the later blocks, and before it enters earlier ones.
        """
        events, own, self.new_shards = self.events[number][::-1], stage.fixed.backward_peak_bytes, 0
        before = max((n + 1 for n, event in enumerate(events) if event.enters != event.is_outermost), default=0)
        beside = max(own - stage.gradient_bytes, 0)
        peaks = [beside + self._backward_of(event) for event in events[:before]]
        peaks.append(own + self._live())
        self.gradients += stage.gradient_bytes
        peaks += [(0 if event.is_outermost else beside) + self._backward_of(event) for event in events[before:]]
        fixed = CallCost(*stage.fixed[:2], max(peaks))
        return replace(stage, fixed=fixed, gradient_bytes=self.new_shards)

    def _backward_of(self, event: Event) -> float:
        return self._reduce(event.group) if event.enters else self._gather_again(self.left.pop())

    def _gather_again(self, group: int) -> float:
        """Gather a group for its backward, start to gather the next one, and return the peak meanwhile."""
        peak = self._prefetch(group)
        if group in self.prefetched:
            self.unsharded.add(group)
            peak = max(peak, self._live())
            self.prefetched.remove(group)
        return max(peak, self._prefetch(self.left[-1])) if self.left else peak

    def _prefetch(self, group: int) -> float:
        if group in self.unsharded | self.prefetched:
            return self._live()
        self.prefetched.add(group)
        return self._live((self.copies - 1) * self.sizes[group].gathered)

    def _reduce(self, group: int) -> float:
        sizes = self.sizes[group]
        self.unsharded.discard(group)
        self.last_buffer = sizes.reduced
        copying = self._live()
        self.gradients = max(self.gradients - sizes.gradients, 0)
        reducing = self._live((self.copies - 1) * sizes.reduced + sizes.reduced // self.gpus)
        self.new_shards += 0 if group in self.reduced else sizes.shards
        self.reduced.add(group)
        return max(copying, reducing)
