"""Reads what torch is doing: the frame that is being compiled, and the step that is running."""

from remat.step.observe.frame import compiled_model, has_own_checkpointing, observe_frame
from remat.step.observe.gradients import GradientHistory
from remat.step.observe.stages import ObservedStep, observe_step

__all__ = [
    "GradientHistory",
    "ObservedStep",
    "compiled_model",
    "has_own_checkpointing",
    "observe_frame",
    "observe_step",
]
