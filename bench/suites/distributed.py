"""One budget under DDP, FSDP2 and tensor parallelism: `torchrun --nproc-per-node 2 -m bench.suites.distributed`."""

import argparse
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from bench.harness import methods, results
from bench.harness.results import MIB, Row
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS, Workload, token_batch

BUDGET_BYTES, SMALL_BUDGET_BYTES = 250 * MIB, 5 * MIB
BUCKET_MIB = 12  # cuts the full size into four graphs


def ddp(workload: Workload) -> nn.Module:
    return nn.parallel.DistributedDataParallel(workload.model, bucket_cap_mb=BUCKET_MIB)


def uneven_ddp(workload: Workload) -> nn.Module:
    length = workload.batch["labels"].size(1) * 3 // (3 + dist.get_rank())
    workload.batch = {name: tokens[:, :length].clone() for name, tokens in workload.batch.items()}
    return ddp(workload)


def fsdp2(workload: Workload) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*workload.blocks, workload.model):
        fully_shard(module, mesh=mesh)
    return workload.model


def tensor_parallel(workload: Workload) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles = {name: ColwiseParallel() for name in columns}
    styles |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for block in workload.blocks:
        parallelize_module(block, mesh, styles)
    dist.broadcast(workload.batch["input_ids"], 0)
    workload.batch["labels"] = workload.batch["input_ids"].clone()
    return workload.model


SETUPS = {
    "ddp": (ddp, methods.remat_model),
    "ddp-uneven": (uneven_ddp, methods.remat_model),
    "fsdp2": (fsdp2, methods.remat_blocks),
    "tensor-parallel": (tensor_parallel, methods.remat_model),
}


def _trial(small: bool, spread: Callable[[Workload], nn.Module]) -> Trial:
    workload = WORKLOADS["llama"](small)
    torch.manual_seed(dist.get_rank())
    workload.batch = token_batch(workload.model.config.vocab_size, *workload.batch["labels"].shape)
    return Trial(workload, spread(workload))


def _gradients(trial: Trial) -> Tensor:
    gradients = [parameter.grad for parameter in trial.workload.model.parameters()]
    return torch.cat([(grad.to_local() if isinstance(grad, DTensor) else grad).flatten() for grad in gradients])


def _row(name: str, args: argparse.Namespace) -> Row:
    """Every rank takes the same number of steps, whatever it has to compile."""
    (spread, method), budget = SETUPS[name], SMALL_BUDGET_BYTES if args.small else BUDGET_BYTES
    forget_compiled_code()
    plain, ours = _trial(args.small, spread), _trial(args.small, spread)
    plain.time_step()  # DTensor first runs each op on fake tensors of the global size, which would count as FLOPs.
    flops = plain.figures()["flops"]
    method(ours.workload, budget=budget, compiler=args.compiler)
    ours.uses_remat = True
    for _ in range(2):
        ours.time_step()
    figures = min((ours.figures(flops) for _ in range(args.readings)), key=lambda found: found["peak_bytes"])
    row = {"name": f"{name}, rank {dist.get_rank()}", "budget_bytes": budget, **figures}
    row["gradient_error"] = ((_gradients(ours) - _gradients(plain)).norm() / _gradients(plain).norm()).item()
    return row | ({"error": "over the budget"} if row["peak_bytes"] > budget else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--small", action="store_true", help="a quick size")
    # The profiler misses a free that happens to fall on one of gloo's threads, which can only raise a reading.
    parser.add_argument("--readings", type=int, default=10, help="measured steps, of which the lowest counts")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    failed = False
    for name in args.setups:
        rows: list[Row] = [{} for _ in range(dist.get_world_size())]
        dist.all_gather_object(rows, _row(name, args))
        if dist.get_rank() == 0:
            results.show(f"{name}-{args.compiler}", rows)
        failed |= any("error" in row for row in rows)
    dist.destroy_process_group()
    return int(failed)


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints two lines for each measurement.
    torch.set_num_threads(1)
    sys.exit(main())
