"""The emulator reports the races and runs out of memory where a GPU would, and nowhere else."""

import random

import pytest
import torch

from remat.plan.memory.allocator import Allocator, Cache
from tests import emulator
from tests.gpu.support import MIB, card

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]


def start_copy(source, waits=True):
    side, target = torch.cuda.Stream(), torch.empty(source.shape, pin_memory=True)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    return target, side.record_event()


def test_a_copy_that_is_waited_for_is_no_race():
    source = torch.ones(64, device="cuda")
    target, done = start_copy(source)
    done.wait()
    source.zero_()
    done.synchronize()
    assert target.sum() == 64 and emulator.take_faults() == []


def test_a_copy_that_does_not_wait_for_its_source_is_a_race():
    torch.cuda.Stream()
    source = torch.ones(64, device="cuda")
    start_copy(source, waits=False)
    assert "neither waits" in emulator.take_faults()[0]


def test_writing_to_a_source_in_flight_is_a_race():
    source = torch.ones(64, device="cuda")
    start_copy(source)
    source.zero_()
    assert "neither waits" in emulator.take_faults()[0]


def test_freeing_a_source_in_flight_is_a_race():
    _, done = start_copy(torch.ones(64, device="cuda"))
    done.wait()
    assert "freed while" in emulator.take_faults()[0]


def test_the_cpu_reading_what_only_the_gpu_has_waited_for_is_a_race():
    source = torch.ones(64, device="cuda")
    target, done = start_copy(source)
    done.wait()
    target.numpy().sum()
    assert "the CPU touched pinned memory" in emulator.take_faults()[0]


@pytest.mark.parametrize("expandable", [False, True])
def test_a_small_block_pins_its_whole_segment_unless_segments_are_expandable(expandable):
    def allocate(size):
        return torch.empty(size * MIB, dtype=torch.uint8, device="cuda")

    with card(expandable=expandable):
        reserved = torch.cuda.memory_reserved()
        with card(capacity=reserved + 400 * MIB, expandable=expandable):
            allocate(300)
            small = allocate(40)
            if expandable:
                assert allocate(320).nbytes + small.nbytes == 360 * MIB
            else:
                with pytest.raises(torch.OutOfMemoryError):
                    allocate(320)


def test_remats_model_of_the_allocator_agrees_with_the_emulators():
    """The two were written separately, in two languages.

    The test uses the second card, which has had no large tensor.
    """
    draws, cache, live = random.Random(0), Cache(Allocator()), []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(1), torch.cuda.memory_reserved(1)
    for _ in range(2000):
        if live and draws.random() < 0.48:
            cache.free(live.pop(draws.randrange(len(live)))[0])
        else:
            size = int(MIB * 2 ** draws.uniform(0.01, 7))
            live.append((cache.allocate(size), torch.empty(size, dtype=torch.uint8, device="cuda:1")))
            assert cache.used[live[-1][0]] <= Allocator().largest_block(size)
        found = torch.cuda.memory_allocated(1) - before[0], torch.cuda.memory_reserved(1) - before[1]
        assert found == (sum(cache.used.values()), cache.reserved)
