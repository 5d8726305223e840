"""What FSDP2 makes of a step on each card: shards of the parameters, and buffers to gather and reduce them.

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
    """A parameter."""

    rows: int  # along the dimension that is sharded
    row_elements: int
    itemsize: int
    gathered_itemsize: int  # which is also its whole gradient's
    reduced_itemsize: int
    is_trained: bool

    def shard(self, gpus: int) -> Parameter:
        """Each is padded to the size of the first card's."""
        return Parameter(-(-self.rows // gpus) * self.row_elements, self.itemsize)


class ShardGroup(NamedTuple):
    """The parameters of one call of `fully_shard`."""

    parameters: Sequence[Sharded]
    reshards: bool  # after its forward


class Event(NamedTuple):
    """The forward enters or leaves a group's module."""

    group: int
    enters: bool
    is_outermost: bool
    stage: int


@dataclass(frozen=True)
class Layout:
    groups: Sequence[ShardGroup]
    events: Sequence[Event]  # in the forward's order
    gpus: int  # that the model was sharded over, or 1
    returned_bytes: int  # of the outputs that the model's caller gets


class _GroupBytes(NamedTuple):
    """Of a group, in bytes."""

    gathered: int
    gradients: int  # whole
    reduced: int  # the buffer that they are copied into
    shards: int  # of the gradients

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
    """`step` counts none of the layout's parameters."""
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
    """Stages count every call's outputs to the end. A block's are freed, which a live run finds to offset buffers."""
    kept = max(returned_bytes, stages[-2].output_bytes)  # a lazy output holds others of the last call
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
        self.copies = 2 if on_gloo else 1  # of a collective's buffer while it runs: gloo works on one of its own
        self.events: defaultdict[int, list[Event]] = defaultdict(list)
        for event in layout.events:
            self.events[event.stage].append(event)
        self.left = [event.group for event in layout.events if not event.enters]  # the backward takes them from the end
        self.unsharded: set[int] = set()
        self.prefetched: set[int] = set()
        self.reduced: set[int] = set()
        self.last_buffer = 0  # a collective's buffer is kept until the next group needs one
        self.gradients = 0.0  # whole ones, which wait for the end of their group's backward
        self.new_shards = 0  # of gradients, in this stage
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
        """A stage's own code runs once the backward has left the later blocks, and before it enters earlier ones."""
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
        """Also starts to gather the group that is next."""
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
