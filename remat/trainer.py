"""The callback for Hugging Face's Trainer, and for TRL's trainers."""

from typing import Any

from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from remat.adapter.sharded import keeps_gathered
from remat.api.blocks.model import compile as compile_model
from remat.api.blocks.structure import structure_of
from remat.backend import coordinator_for
from remat.errors import RematError
from remat.options import parse_options
from remat.reporting.messages import NOTHING_REACHED, nothing_compiled

__all__ = ["RematCallback"]


class RematCallback(TrainerCallback):
    """Compiles the trainer's model with `remat.compile`, in place of the model's own checkpointing.

    The options are the backend's. `lazy_outputs` is on by default, unless the head's weights are freed after a forward.
    """

    def __init__(self, **options: Any) -> None:
        parse_options(options)  # This finds a mistake in the options before a model is loaded.
        self._given = options
        self._options: dict[str, Any] = {}  # The full options depend on the trainer, so `_compile` sets them.
        self._line = ""

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Compile the model already, since an evaluation may come before any training."""
        self._compile(kwargs["model"], args)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Compile again, now that the trainer has its final model, has sharded it, and has turned checkpointing on."""
        self._compile(kwargs["model"], args)
        coordinator_for(self._options).measurer.highest_peak = 0
        self._line = ""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Warn if no compiled step has run. The model warns of its own calls, but a trainer may go around it."""
        coordinator = coordinator_for(self._options)
        misses = coordinator.misses
        if coordinator.history.latest is None and not any(gist.startswith(NOTHING_REACHED) for gist in misses.warned):
            misses.warn_once([nothing_compiled(None, None)])

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Add a line that sums up the plan to the logs, if that line has changed."""
        coordinator = coordinator_for(self._options)
        if (line := coordinator.summary()) is None:
            return
        if line != self._line:
            for logs in (kwargs["logs"], *state.log_history[-1:]):  # The history has its own copy of the logs.
                logs["remat"] = line  # type: ignore[assignment]
        self._line = line

    def _compile(self, model: nn.Module, args: TrainingArguments) -> None:
        if args.torch_compile:
            raise RematError("RematCallback compiles the model itself. Leave out torch_compile and its settings.")
        if args.n_gpu > 1 and not _is_quantized(model):
            raise RematError(
                "with several GPUs in one process, Trainer uses DataParallel, which cannot run a compiled model. "
                "Start it with torchrun or accelerate launch, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        is_sharded = AcceleratorState().distributed_type is DistributedType.FSDP
        self._options = {"lazy_outputs": not is_sharded or keeps_gathered(model, structure_of(model).head)}
        self._options |= self._given
        compile_model(model, **self._options)


def _is_quantized(model: nn.Module) -> bool:
    """Return whether the model was loaded in 4 or 8 bits. Trainer makes no replicas of such a model."""
    return any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
