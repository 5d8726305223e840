import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SETUPS = ["ddp", "uneven ddp", "fsdp2", "tensor parallel"]
ROOT = Path(__file__).parents[2]


def on_two_ranks(folder, compiler, names, module="tests.step.ranks"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, *torchrun, "-m", module, folder, compiler, *names]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr[-6000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module", params=["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def ranks(request, tmp_path_factory):
    return on_two_ranks(tmp_path_factory.mktemp("ranks"), request.param, SETUPS)


@pytest.mark.parametrize("name", SETUPS)
def test_two_ranks_hold_the_budget_and_match_the_gradients_without_remat(ranks, name):
    for figures in (rank[name] for rank in ranks):
        assert figures["peak"] <= figures["budget"]
        assert figures["recomputed"]
        assert figures["error"] < 1e-5
        assert figures["compilations"] == 0
        assert (figures["calls"] == 1) == (name == "tensor parallel")


@pytest.mark.parametrize("name", SETUPS)
def test_no_collective_is_repeated_or_reordered(ranks, name):
    first, second = (rank[name] for rank in ranks)
    assert first["collectives"]
    assert first["collectives"] == second["collectives"] == first["plain collectives"]


def test_a_refusal_on_one_rank_leaves_no_other_waiting_in_the_backward(ranks):
    assert [rank["refusals"] for rank in ranks] == [[False, True]] * 2


def test_micro_batches_that_are_not_synchronised_add_up_as_they_do_without_remat(ranks):
    assert max(error for rank in ranks for error in rank["accumulation"]) < 1e-5


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_each_stage_of_a_pipeline_holds_the_budget_that_it_is_given(tmp_path, compiler):
    ranks = on_two_ranks(tmp_path, compiler, ["GPipe", "1F1B"], "tests.step.pipeline_ranks")
    for figures in (found for rank in ranks for found in rank.values()):
        assert figures["peak"] <= figures["budget"] and figures["error"] < 1e-4
    assert all(found["recomputed"] for found in ranks[0].values()) and ranks[1]["GPipe"]["recomputed"]
