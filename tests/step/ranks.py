"""Runs the distributed setups as one rank under torchrun, and writes its figures to `<folder>/<rank>.json`."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import remat
from tests.step.models import ROWS, UNIT, Stack, batch, by_block, gradients, peak, train, whole
from tests.support import recomputed_ops


def ddp(model):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2**15  # Dynamo allows no bucket to be smaller than the first.
    return DistributedDataParallel(model, bucket_cap_mb=2**-5)  # A bucket holds two blocks.


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


# Each setup says how to spread the model and how to compile it, and has its depth, its budget, and the rows of each
# step on each rank.
SETUPS = {
    "ddp": (ddp, whole, 4, 19 * UNIT, [[ROWS] * 3, [ROWS] * 3]),
    "uneven ddp": (ddp, whole, 4, 19 * UNIT, [[ROWS] * 4, [200, 400, 300, 500]]),
    "fsdp2": (fsdp2, by_block, 8, 34 * UNIT, [[ROWS] * 3, [ROWS] * 3]),
    "tensor parallel": (tensor_parallel, whole, 4, 13 * UNIT, [[ROWS] * 3, [ROWS] * 3]),
}


def local_gradients(model):
    return torch.cat([(grad.to_local() if isinstance(grad, DTensor) else grad).flatten() for grad in gradients(model)])


def collectives(model, x):
    with torch.autograd.profiler.profile() as profile:
        train(model, x)
    return [event.name for event in profile.function_events if event.name.startswith("c10d::")]


def figures(name, compiler):
    spread, compile_, depth, budget, rows = SETUPS[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    plain, model = Stack(depth), Stack(depth)
    model.load_state_dict(plain.state_dict())
    plain, ours = spread(plain), spread(model)
    compile_(model, budget=budget, compiler=compiler)
    torch.manual_seed(0 if spread is tensor_parallel else dist.get_rank())
    for x in map(batch, rows[dist.get_rank()]):
        train(ours, x)
        train(plain, x)
    return {
        "error": ((local_gradients(ours) - local_gradients(plain)).norm() / local_gradients(plain).norm()).item(),
        "compilations": train(ours, x),
        # The profiler misses a free that happens to fall on one of gloo's threads, which can only raise a reading.
        "peak": min(peak(ours, x) for _ in range(20)),
        "budget": budget,
        "calls": sum(graph.calls for graph in remat.report().graphs),
        "recomputed": recomputed_ops(),
        "collectives": collectives(ours, x),
        "plain collectives": collectives(plain, x),
    }


def accumulation_error(name, compiler):
    """Return the relative error in the gradients of three micro-batches, of which only the last is synchronised."""
    spread, compile_, *_ = SETUPS[name]
    torch.compiler.reset()
    found = []
    for uses_remat in (False, True):
        torch.manual_seed(0)
        model = Stack(4)
        ours = spread(model)
        if uses_remat:
            compile_(model, budget="min", compiler=compiler)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            ours.zero_grad()
            for is_last in (False, False, True):
                if spread is fsdp2:
                    ours.set_requires_gradient_sync(is_last)
                with ours.no_sync() if spread is ddp and not is_last else nullcontext():
                    ours(batch()).backward()
        found.append(local_gradients(ours))
    assert recomputed_ops()
    return ((found[1] - found[0]).norm() / found[0].norm()).item()


def refusals(compiler):
    """Return whether each rank was refused, when only the second rank's batch is too large."""
    torch.compiler.reset()
    model = ddp(by_block(Stack(), budget=14 * UNIT, compiler=compiler))
    x, refused = batch(ROWS if dist.get_rank() else ROWS // 4), [False, False]
    for _ in range(3):
        try:
            train(model, x)
            own = False
        except remat.BudgetError:
            own = True
        dist.all_gather_object(refused, own)
        if any(refused):
            break
    return refused


if __name__ == "__main__":
    folder, compiler, *names = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    found = {name: figures(name, compiler) for name in names} | {"refusals": refusals(compiler)}
    found["accumulation"] = [accumulation_error(name, compiler) for name in ("ddp", "fsdp2")]
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
