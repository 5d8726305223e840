"""Says what the files of earlier versions meant. Any other field that a version lacks has its default.

Version 1 has only the total of the trained parameters, and does not say what autograd did with their gradients.
Versions 1 to 3 count a stage's outputs among its gradients, which gives the same peak in a step with one backward.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from remat.plan.graph import Graph, Kind
from remat.plan.stages import CallCost, Stage
from remat.serialize.schema import GradientsRecord, GraphOutline, StageRecord, StepFile

ITEMSIZES = {"bfloat16": 2, "float16": 2, "float64": 8}  # Any other dtype is taken to have 4 bytes.
MOST_GUESSED_PARAMETERS = 1000
NO_SIZES = (
    "A file of version 1 has only the total of the trained parameters. For the optimizer's temporaries and 8-bit "
    "state, each is taken to be like the largest gradient."
)
NO_EARLY_GRADIENTS = (
    "A file of version 1 does not say which gradients can leave the backward early, so all are counted until it ends. "
    "The real peak may be lower by as much as they take. Capture the step again to plan for that."
)


class Migrated(NamedTuple):
    trained_sizes: Sequence[tuple[int, int]]
    gradients: Sequence[GradientsRecord]
    notes: Sequence[str] = ()
    notes_for_another_loop: Sequence[str] = ()


def migrated(
    file: GraphOutline | StepFile, graphs: Iterable[Graph], gradients: Sequence[GradientsRecord], stages: int
) -> Migrated:
    """Return what a step's files say of its parameters. The `graphs` are read only if the files do not say it."""
    if file.version > 1:
        return Migrated(file.trained_sizes, gradients)
    # The gradients belong to no stage, so no loop is taken to free them.
    unplaced = GradientsRecord(stage=stages, bytes=file.trained_bytes)
    return Migrated(_guessed_sizes(file.trained_bytes, graphs), [unplaced], [NO_SIZES], [NO_EARLY_GRADIENTS])


def stage_of(record: StageRecord) -> Stage:
    """Return the planner's stage for a record.

    Early files list the gradients that wait for a later call's share apart from the rest of a backward's peak.
    """
    fixed = CallCost(record.forward_peak_bytes, record.held_bytes, record.backward_peak_bytes + record.waiting_bytes)
    return Stage(record.graph, fixed, record.output_bytes, record.left_bytes, record.retained, record.shares_plan)


def _guessed_sizes(total: int, graphs: Iterable[Graph]) -> list[tuple[int, int]]:
    values = (value for graph in graphs for value in graph.values)
    size, dtype = max(((v.bytes, v.dtype) for v in values if v.kind is Kind.GRADIENT), default=(0, ""))
    itemsize = ITEMSIZES.get(dtype, 4)
    elements = max(size, total // MOST_GUESSED_PARAMETERS, itemsize) // itemsize
    count, rest = divmod(total // itemsize, elements)
    return [*[(elements, itemsize)] * count, (rest, itemsize)]
