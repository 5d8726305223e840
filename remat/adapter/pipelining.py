"""Finds which micro-batch of a pipeline is running. torch has no hook for the start of a schedule."""

import inspect
import sys


def running_micro_batch() -> int | None:
    """Return the number of the micro-batch whose forward `torch.distributed.pipelining` is running, or else None."""
    if not (stages := sys.modules.get("torch.distributed.pipelining.stage")):
        return None
    code, frame = stages.PipelineStage.forward_one_chunk.__code__, inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame.f_locals["fwd_chunk_id"] if frame else None
