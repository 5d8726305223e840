"""How far each workload's plans are from the lower bound: `python -m bench.suites.bound`. Times are predicted."""

import argparse

import remat
from bench.workloads.models import WORKLOADS
from remat.reporting import summary

BUDGET_SHARES = (0.6, 0.4, 0.25, 0)  # of the peak with nothing recomputed; at 0, the lowest plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["llama", "lm", "tune", "bert", "resnet", "t5", "unet", "lora", "moe", "gat"]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=default)
    for name in parser.parse_args().workloads:
        workload = WORKLOADS[name]()
        graph = remat.analyze(workload.model, workload.batch, budget="min").graphs[0]
        points, once, cells = summary.frontier(graph), graph.baseline.seconds, []
        for share in BUDGET_SHARES:
            budget = int(share * graph.baseline_peak_bytes) or points[-1].peak_bytes
            plan = next((point for point in points if point.peak_bytes <= budget), None)
            least = summary.share(graph.least_seconds(budget) - once, once)
            cells.append(f"{plan.extra_time:.1%}, {least:.1%}" if plan else "no plan")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
