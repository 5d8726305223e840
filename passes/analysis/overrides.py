"""This module applies the user's checkpoint regions, selective policies, and `keep` and `recompute` patterns."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from remat.adapter.ops import op_name
from remat.adapter.triton import is_triton_kernel, kernel_name
from remat.passes.analysis.legality import Legality
from remat.passes.dynamo.module_paths import module_path
from remat.passes.fx.nodes import NAMES_CACHED, in_backward, is_getitem, producer, viewed
from remat.plan.graph import Override

OFFLOAD_POLICIES = (CheckpointPolicy.MUST_CPU_OFFLOAD, CheckpointPolicy.PREFER_CPU_OFFLOAD)
NOWHERE_TO_OFFLOAD = "A CPU_OFFLOAD policy saves in place, since the `offload` option is not set."


@dataclass
class Overrides:
    of: dict[fx.Node, Override] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)  # These patterns matched some op.
    overruled: dict[str, None] = field(default_factory=dict)  # The keys are an ordered set of warnings.


def find_overrides(
    graph: fx.Graph, keep: tuple[str, ...], recompute: tuple[str, ...], can_offload: bool, legality: Legality
) -> Overrides:
    """Return the values to recompute or offload, and ban in `legality` the ops that the user wants saved."""
    overrides = Overrides()
    for node in graph.nodes:
        if node.op != "call_function" or in_backward(node):
            continue
        op = producer(node)
        keeping, recomputing = matching(op, keep), matching(op, recompute)
        overrides.matched.update(keeping + recomputing)
        if viewed(node):
            continue
        policy = op.meta.get("recompute")
        request = f"recompute pattern {recomputing[0]!r}" if recomputing else _checkpoint_request(node, policy)
        if keeping or policy is CheckpointPolicy.MUST_SAVE:
            legality.bans.setdefault(
                op, f"keep pattern {keeping[0]!r} names it" if keeping else "its policy is MUST_SAVE"
            )
            request = request if recomputing else None
        elif policy in OFFLOAD_POLICIES and not recomputing:
            legality.bans.setdefault(op, "its policy is CPU_OFFLOAD")
            if can_offload:
                overrides.of[node] = Override.OFFLOAD
            else:
                overrides.overruled[NOWHERE_TO_OFFLOAD] = None
        if request and (reason := legality.bans.get(op) or legality.kept.get(node)):
            overrides.overruled[f"The {request} is overruled for {op_name(op.target)}: {reason}."] = None
        elif request:
            overrides.of[node] = Override.RECOMPUTE
    return overrides


def matching(node: fx.Node, patterns: tuple[str, ...]) -> list[str]:
    if not patterns:
        return []
    ops = (node.target, node.meta.get("original_aten", node.target))
    names = (kernel_name(node),) if is_triton_kernel(node) else tuple(n for op in ops for n in (op_name(op), str(op)))
    return _matching(names, module_path(node), patterns)


@lru_cache(maxsize=NAMES_CACHED)
def _matching(ops: tuple[str, ...], module: str, patterns: tuple[str, ...]) -> list[str]:
    parts = module.split(".") if module else []
    names = [*ops, *(op.partition(".")[2] for op in ops), *(".".join(parts[: n + 1]) for n in range(len(parts)))]
    return [pattern for pattern in patterns if any(fnmatchcase(n, pattern.replace("::", ".")) for n in names if n)]


def _checkpoint_request(node: fx.Node, policy: CheckpointPolicy | None) -> str | None:
    if policy is CheckpointPolicy.MUST_RECOMPUTE:
        return "MUST_RECOMPUTE policy"
    op = producer(node)
    inside = policy is CheckpointPolicy.PREFER_RECOMPUTE and not _leaves_region(node, op.meta.get("ac_graph_id"))
    return "checkpoint" if inside else None


def _leaves_region(node: fx.Node, region: object) -> bool:
    """Return whether an op outside the checkpoint reads this value, which is then saved, as it is in eager."""
    for user in node.users:
        if user.op != "output" and in_backward(user):
            continue
        if viewed(user) is node:
            if _leaves_region(user, region):
                return True
        elif not is_getitem(user) and user.meta.get("ac_graph_id") != region:
            return True
    return False
