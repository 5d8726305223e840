"""The callback for Hugging Face's Trainer, and for TRL's trainers."""

import inspect
from functools import cached_property, partial
from types import FrameType
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from remat.adapter import dynamo, modules
from remat.backend import compile_graph, coordinator_for
from remat.errors import RematError
from remat.options import parse_options
from remat.reporting.messages import nothing_compiled
from remat.step.observe import ObservedStep
from remat.step.reports import step_line

__all__ = ["RematCallback"]

# One model is compiled with and without gradients, for training and evaluation, and as its own reference with the
# adapters off, each at several sizes. Past Dynamo's limit of 8 it would run with neither a budget nor checkpoints.
MOST_COMPILATIONS = 32
SHARDING = (DistributedType.FSDP, DistributedType.DEEPSPEED)  # these free the weights that a lazy output is made from
CHECKPOINTING_HOOK = "make_inputs_require_grad"  # starts its name in both transformers and PEFT


class RematCallback(TrainerCallback):
    """Compiles the trainer's model with remat, in place of the model's own checkpointing.

    The options are the backend's. `lazy_outputs` is on by default, unless the weights are sharded.
    """

    def __init__(self, **options: Any) -> None:
        parse_options(options)  # so that a mistake is found before a model is loaded
        self._given = options
        self._options: dict[str, Any] | None = None  # once the trainer is known
        self._logged: tuple[ObservedStep | None, str] = (None, "")

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """For an evaluation that comes before any training."""
        self._compile(kwargs["model"], args)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """By now the trainer has its final model, and has turned checkpointing on."""
        _turn_checkpointing_off(kwargs["model"])
        self._compile(kwargs["model"], args)
        self._logged = (None, "")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        coordinator = coordinator_for(self._options or {})
        if coordinator.latest_step is None:
            coordinator.warn_once([nothing_compiled(dynamo.latest_obstacle())])

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Adds the plan's line, if it is new."""
        coordinator = coordinator_for(self._options or {})
        if (step := coordinator.latest_step) is None or step is self._logged[0]:
            return
        line = step_line(step)
        if line != self._logged[1]:
            for logs in (kwargs["logs"], *state.log_history[-1:]):  # the history has a copy
                logs["remat"] = line  # type: ignore[assignment]
        self._logged = (step, line)

    def _compile(self, model: nn.Module, args: TrainingArguments) -> None:
        if args.torch_compile:
            raise RematError("RematCallback compiles the model itself. Leave out torch_compile and its settings.")
        if args.n_gpu > 1 and not _is_quantized(model):
            raise RematError(
                "with several GPUs in one process, Trainer uses DataParallel, which cannot run a compiled model. "
                "Start it with torchrun or accelerate launch, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        self._options = {"lazy_outputs": AcceleratorState().distributed_type not in SHARDING, **self._given}
        modules.replace_call(model, _CompiledCall(model, self._options))


def _is_quantized(model: nn.Module) -> bool:
    """Trainer makes no replicas of such a model."""
    return any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))


def _turn_checkpointing_off(model: nn.Module) -> None:
    """Also removes the hooks that make a frozen embedding's result need a gradient, which only checkpoints want."""
    for module in model.modules():
        if vars(module).get("gradient_checkpointing") is True:
            module.gradient_checkpointing = False  # type: ignore[assignment]
        modules.remove_forward_hooks(module, named=CHECKPOINTING_HOOK)


class _CompiledCall:
    """Takes the calls of a model."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        self.model, self.compile = model, partial(torch.compile, backend=compile_graph, options=options)
        self.plain = modules.plain_call(model)
        self.whole = self.compile(self.plain)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() and _is_generating(inspect.currentframe()):
            return self.plain(*args, **kwargs)
        with dynamo.allowing_compilations(MOST_COMPILATIONS):
            if not kwargs.get("fused_lm_head"):
                return self.whole(*args, **kwargs)
            # Dynamo would give up at TRL's head, trace all the layers again for each wrapper around the model, and
            # then compile pieces of the head's loop.
            with modules.call_replaced(*self._backbone):
                return self.plain(*args, **kwargs)

    @cached_property
    def _backbone(self) -> tuple[nn.Module, modules.Call]:
        """All that comes before the head, and its compiled call."""
        backbone = next(module for module in self.model.modules() if isinstance(module, PreTrainedModel)).base_model
        return backbone, self.compile(modules.plain_call(backbone))


def _is_generating(frame: FrameType | None) -> bool:
    """The stack tells. A wrapper around `generate` would go into copies of the model, and call the original."""
    while frame and not (frame.f_code.co_name == "generate" and isinstance(frame.f_locals.get("self"), nn.Module)):
        frame = frame.f_back
    return frame is not None
