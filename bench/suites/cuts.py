"""What the minimum cuts add to the search: `python -m bench.suites.cuts`.

Each workload's graph is planned with and without the seeds that the cuts give. All times are predicted ones.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import remat
from bench.workloads.models import WORKLOADS
from remat.plan.graph import Graph
from remat.plan.memory.allocator import MIB
from remat.plan.search.frontier import Frontier, default_effort

BUDGET_SHARES = (0.8, 0.6, 0.4, 0.3, 0.2)  # of the peak with nothing recomputed


def compare(graph: Graph) -> Iterator[str]:
    seeded = Frontier(graph)
    unseeded = Frontier(graph, effort=replace(default_effort(graph), seeds=False))
    for share in BUDGET_SHARES:
        budget = int(share * seeded.baseline.peak_bytes)
        first, second = seeded.within(budget), unseeded.within(budget)
        if first and second:
            yield f"budget {share:.0%}: {second.seconds / first.seconds - 1:+.2%} time without the cuts"
        else:
            met = "only with the cuts" if first else "only without the cuts" if second else "by neither"
            yield f"budget {share:.0%}: met {met}"
    with_cuts, without = (frontier.lowest.peak_bytes / MIB for frontier in (seeded, unseeded))
    yield f"lowest peak: {with_cuts:.1f} MiB with the cuts, {without:.1f} MiB without"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["llama", "bert", "resnet"])
    for name in parser.parse_args().workloads:
        workload = WORKLOADS[name]()
        graph = remat.analyze(workload.model, workload.batch).graphs[0].graph
        print(f"{name}, {len(graph.ops)} ops", *compare(graph), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
