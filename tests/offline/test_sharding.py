"""Tests FSDP2, both as a flag and in a model that is sharded already."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import remat
from remat.offline.layers import blocks_of
from remat.offline.replay import analyze_files
from tests.offline import jobs, ranks
from tests.offline.jobs import job_peak, memory_of
from tests.offline.llamas import llama
from tests.step.models import Stack, batch
from tests.support import mlp

JOB = {"optimizer": "adamw-fused", "compiler": "eager", "budget": "min"}
LAYER = 513 * 512 * 4


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return ranks.on_two_ranks(tmp_path_factory.mktemp("ranks"), list(ranks.JOBS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ranks.JOBS)
def test_the_prediction_is_that_of_a_real_job_on_two_ranks(two_ranks, name):
    measured = min(rank[name].pop("measured") for rank in two_ranks)
    predicted = [size for rank in two_ranks for size in rank[name].values()]
    assert predicted and predicted == [pytest.approx(measured, rel=0.05)] * len(predicted)


def test_each_card_has_its_shards_and_the_buffers_of_a_few_blocks():
    report = remat.analyze(*jobs.heavy(1), gpus=" 4 ", device="h100", **JOB)
    memory = memory_of(report)
    assert (memory["resident_bytes"], memory["optimizer_bytes"]) == (LAYER + 512 * 4, 2 * LAYER)
    assert max(graph.calls for graph in report.graphs) >= 3
    assert memory["peak_bytes"] >= 4 * LAYER  # One block is gathered, the next is on its way, and two have gradients.
    assert "each of 4 x h100" in str(report) and not dist.is_initialized()


def test_a_model_with_no_blocks_is_gathered_whole_and_its_files_give_the_same_job(tmp_path):
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))
    report = remat.analyze(model, torch.randn(1, 512), gpus=8, compiler="eager", budget="min", capture=tmp_path)
    assert memory_of(report)["resident_bytes"] == 2 * LAYER // 8 + 512 * 4
    assert memory_of(report)["peak_bytes"] >= 2 * 2 * LAYER
    assert job_peak(analyze_files(tmp_path, None, None)) == job_peak(report)


def test_blocks_are_the_outermost_repeated_modules():
    model = llama(2)
    assert blocks_of(model) == list(model.model.layers)
    model = nn.Sequential(nn.Embedding(2, 2), body := mlp(3), nn.Linear(2, 2))
    assert blocks_of(model) == list(body)
    parts = nn.ModuleDict({"words": nn.Embedding(2, 2), "places": nn.Embedding(2, 2), "h": nn.ModuleList(body)})
    assert blocks_of(parts) == list(body)


@pytest.fixture
def mesh():
    """Yield a mesh of four ranks whose collectives do nothing."""
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield init_device_mesh("cpu", (4,))
    dist.destroy_process_group()


def test_a_sharded_model_gives_what_the_flag_does_and_still_trains(mesh):
    model, x = Stack(2), batch()
    expected = memory_of(remat.analyze(model, x, gpus=4, **JOB))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    loss = model(x)  # This leaves the root's parameters gathered.
    assert memory_of(remat.analyze(model, x, **JOB)) == expected
    loss.backward()
    assert all(isinstance(parameter.grad, DTensor) for parameter in model.parameters())
    on_two = remat.analyze(lambda x: model(x), x, gpus=2, **JOB)
    assert memory_of(on_two)["optimizer_bytes"] == 2 * expected["optimizer_bytes"]


def test_what_cannot_be_predicted_of_a_distributed_model_is_refused(mesh):
    with pytest.raises(remat.RematError, match="only FSDP2's can be analysed offline"):
        remat.analyze(parallelize_module(nn.Linear(32, 32), mesh, ColwiseParallel()), batch())
    with pytest.raises(remat.RematError, match="FSDP2 with CPUOffloadPolicy"):
        remat.analyze(fully_shard(Stack(1), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)), batch())
    with pytest.raises(remat.RematError, match="lora and quantize come before sharding"):
        remat.analyze(fully_shard(Stack(1), mesh=mesh), batch(), lora=2)
