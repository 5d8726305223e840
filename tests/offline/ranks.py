"""Real FSDP2 jobs on two ranks, beside their predictions."""

import json
import os
import socket

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import remat
from tests.offline.jobs import LOOPS, job_peak
from tests.offline.llamas import backward, held_bytes, llama, tokens

# Each job has the model's sizes, the batch's shape, the loop, the budget, and the arguments of `fully_shard`.
JOBS = {
    "parameters": ({}, (1, 16), "plain", "min", {}),
    "activations": ({"vocab_size": 2048}, (2, 256), "plain", "min", {}),
    "tied": ({"vocab_size": 2048, "tie_word_embeddings": True}, (1, 64), "hooks", "100%", {}),
    "accumulate": ({}, (1, 64), "accumulate", "min", {}),
    "own settings": (
        {},
        (1, 16),
        "plain",
        "min",
        {"reshard_after_forward": False, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    ),
}


def figures(name):
    sizes, shape, loop, budget, settings = JOBS[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch, options = llama(4, **sizes), tokens(*shape), {"budget": budget, "compiler": "eager"}
    job = {"optimizer": "adamw-fused", **LOOPS[loop], **options}
    found = {} if settings else {"flag": job_peak(remat.analyze(model, batch, gpus=2, **job))}
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        module.compile(backend="remat", options=options)
        fully_shard(module, mesh=mesh, **settings)
    if name in ("parameters", "own settings"):
        found["sharded"] = job_peak(remat.analyze(model, batch, **job))
    parameters = list(model.parameters())
    groups = [[parameter] for parameter in parameters] if loop == "hooks" else [parameters]
    optimizers = {group[0]: torch.optim.AdamW(group, fused=True) for group in groups}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    def step():
        for _ in range(1 + (loop == "accumulate")):
            backward(model, batch)
        if loop != "hooks":
            update(parameters[0])

    for parameter in parameters if loop == "hooks" else ():
        parameter.register_post_accumulate_grad_hook(update)
    for _ in range(3):
        step()
    # The profiler misses a free that happens to fall on one of gloo's threads, which can only raise a reading.
    peak = min(remat.measure(step).peak_bytes for _ in range(10))
    return found | {"measured": held_bytes(model, batch, optimizers.values()) + peak}


def run_rank(rank, folder, names):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    (folder / f"{rank}.json").write_text(json.dumps({name: figures(name) for name in names}))
    dist.destroy_process_group()


def on_two_ranks(folder, names):
    torch.multiprocessing.spawn(run_rank, (folder, names), nprocs=2)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
