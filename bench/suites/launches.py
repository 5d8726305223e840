"""The host's time for a launch and for a call of a graph: `python -m tests.nullgpu -m bench.suites.launches`.

Kernels take no time on the null GPU, so a step's time there is the host's.
"""

import time
import timeit
from collections.abc import Callable

import torch
import transformers
from scipy.optimize import nnls

import remat
from remat.plan.cost.launches import launches_of

WIDTH, ROWS, STEPS = 512, 2048, 100


def _llama(layers: int, budget: str) -> Callable[[], None]:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4, "vocab_size": 1024}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.zeros(1, ROWS, dtype=torch.long)
    remat.compile(model, budget=budget, tile=False)

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()

    return step


def main() -> None:
    counts, seconds = [], []
    for layers, budget in ((4, "100%"), (12, "100%"), (12, "55%"), (3, "min")):
        step = _llama(layers, budget)
        for _ in range(4):
            step()
        seconds.append(min(timeit.repeat(step, timer=time.process_time, number=1, repeat=STEPS)))
        report = remat.report()
        launches = sum(launches_of(graph.graph, graph.plan) * graph.calls for graph in report.plans)
        counts.append((launches, calls := sum(graph.calls for graph in report.plans)))
        print(f"{layers} layers at {budget}: {launches} launches in {calls} calls take {1e3 * seconds[-1]:.1f} ms")
        torch.compiler.reset()
    (launch, call), _ = nnls(counts, seconds)
    print(f"a launch takes {1e6 * launch:.0f} us, and a call {1e6 * call:.0f} us more")


if __name__ == "__main__":
    main()
