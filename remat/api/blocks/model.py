"""`remat.compile`, which decides at each call which parts of a model run compiled, and runs them.

The *top* is the module whose forward runs the head, and a *backbone* is a module between the top and the blocks.

Dynamo traces into a child even if that was compiled. So when a model runs by blocks, the `forward` of a backbone calls
a function that Dynamo may not trace.
"""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from remat.adapter import dynamo, modules, sharded
from remat.api.blocks import checkpointing, forwards
from remat.api.blocks.arguments import Arguments
from remat.api.blocks.forwards import own_forward
from remat.api.blocks.key_value_cache import call_without_default_cache
from remat.api.blocks.kinds import kinds_of
from remat.api.blocks.one_graph import OneGraph
from remat.api.blocks.state import ModuleState
from remat.api.blocks.structure import structure_of
from remat.backend import compile_graph, coordinator_for
from remat.errors import RematError
from remat.options import Options, parse_options
from remat.reporting.messages import not_one_graph, nothing_compiled
from remat.step.model_call import ModelCall, Strategy, current_call

Module = TypeVar("Module", bound=nn.Module)

# One model is compiled with and without gradients, for training and evaluation, and as its own reference with the
# adapters off, each at several sizes. Past Dynamo's limit of 8 it would run with neither a budget nor checkpoints.
MOST_COMPILATIONS = 32
MOST_PER_BLOCK = 4  # A block that reads its own index is compiled apart from the others of its kind.
FUSED_HEAD_COLUMNS = 32768  # TRL's head has a buffer this wide, whatever the vocabulary.
LOGIT_BYTES = 4  # A loss takes its logits in fp32.


def compile(model: Module, **options: Any) -> Module:
    """Compile a module in place so that its training steps fit a budget, and return it.

    Each kind of repeated block is traced once, and the head is compiled with its loss. For `"min"`, `offload` or a
    budget that blocks cannot meet, the model is compiled whole. Its own checkpointing is turned off.
    """
    if not isinstance(model, nn.Module):
        raise RematError(
            f"remat.compile takes an nn.Module, and this is a {type(model).__name__}. "
            "For a function, use torch.compile(function, backend='remat')."
        )
    CompiledModel(modules.unwrapped(model), options).take_forwards()
    return model


def _asks_for_the_whole(options: Options) -> bool:
    """Return whether the options need the model to be compiled as one graph.

    "min" and `offload` ask for the lowest peak, and CUDA graphs would otherwise be recorded for each block.
    """
    from remat.adapter import inductor

    config = inductor.config_of(options.mode, options.inductor) if options.compiler == "inductor" else None
    uses_cuda_graphs = config is not None and inductor.uses_cuda_graphs(config)
    return bool(options.budget.kind == "min" or options.offload or uses_cuda_graphs)


class _CallByBlocks(ModelCall):
    """One call of a compiled model, with the state that only this file needs."""

    has_fused_head = False  # TRL's head is running, which Dynamo cannot trace and which makes no whole logits.
    allows_breaks = False  # Dynamo has been given the whole model, to break as it must.
    # This is true while a backbone's forward is running.
    in_backbone = False
    # While the top's forward runs compiled, this is called with what each of its backbones returns.
    after_backbone: Callable[[Any], Any] | None = None


class CompiledModel(forwards.ForwardReplacer):
    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        parsed = parse_options(options)
        self.model, self.options, self.structure = model, options, structure_of(model)
        self.strategy = Strategy(is_whole=_asks_for_the_whole(parsed) or len(self.structure.blocks) < 2)
        self.compile = partial(torch.compile, backend=compile_graph, options=options)
        self.kinds = kinds_of(model, self.structure.blocks, parsed, self.compile)
        self.graphs = {module: OneGraph(module, self.compile) for module in (model, *self.structure.backbones)}
        self.with_breaks = cache(lambda module: self.compile(forwards.earlier_forward(module)))
        self.switches = checkpointing.with_own_checkpointing(model)
        self.has_run = False
        self.most_elements = 0  # This is the most elements that the inputs of a training call have had.

    def take_forwards(self) -> None:
        checkpointing.turn_own_checkpointing_off(self.model)
        taken = {self.model, self.structure.top, *self.structure.backbones, *self.structure.blocks}
        for module in self.model.modules():
            modules.undo_compile(module)
            if module in taken:
                forwards.take_forward(module, self)
            else:
                forwards.release_forward(module)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        before = self.strategy, self.has_run, self.most_elements
        self.strategy = replace(self.strategy, notes=dict(self.strategy.notes))
        try:
            yield
        finally:
            self.strategy, self.has_run, self.most_elements = before

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, arguments = current_call.get(), Arguments(args, kwargs)
        if isinstance(call, _CallByBlocks) and call.strategy is self.strategy:
            return self._run(call, module, arguments)
        if not torch.is_grad_enabled() and (module is not self.model or _is_generating(inspect.currentframe())):
            return own_forward(module, *args, **kwargs)
        if module is self.model:
            return self._run_model(arguments)
        with self._calling(arguments) as call:  # The user's code calls a part of the model, or a checkpoint does.
            return self._run(call, module, arguments)

    @contextmanager
    def _calling(self, arguments: Arguments) -> Iterator[_CallByBlocks]:
        call = _CallByBlocks(self.model, self.strategy)
        call.has_fused_head = bool(arguments.kwargs.get("fused_lm_head"))
        token = current_call.set(call)
        try:
            with dynamo.allowing_compilations(MOST_COMPILATIONS + MOST_PER_BLOCK * len(self.kinds)):
                yield call
        finally:
            current_call.reset(token)

    def _run_model(self, arguments: Arguments) -> Any:
        if checkpointing.is_switched_on(self.switches):  # A trainer turns checkpointing on as it starts.
            checkpointing.turn_own_checkpointing_off(self.model)
        if not self.has_run:  # A trainer shards the model only as it starts.
            sharded.refuse_unsupported_sharding(self.model)
        self.has_run = True
        if torch.is_grad_enabled():
            coordinator_for(self.options).model_call_starts(self.strategy)
        if before := self._state_if_blocks_may_not_fit(arguments):
            are_untouched = arguments.watched()
            try:
                return self._run_once(arguments, may_restart=are_untouched)
            except (RematError, torch.OutOfMemoryError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    self.strategy.give_up_blocks()
                if not (self.strategy.is_whole and are_untouched()):
                    raise
            before.restore()
            gc.collect()  # The traceback's frames hold the dropped forward's tensors.
        return self._run_once(arguments, may_restart=None)

    def _state_if_blocks_may_not_fit(self, arguments: Arguments) -> ModuleState | None:
        """Return the model's state if this forward may have to be dropped and run again as one graph, or else None.

        Whether blocks fit shows only as they compile, in the middle of a forward with inputs larger than before. That
        forward is then dropped, unless other ranks take part in it or its arguments have state of their own.
        """
        elements = sum(tensor.numel() for tensor in arguments.tensors)
        if self.strategy.is_whole or elements <= self.most_elements:
            return None
        self.most_elements = elements if torch.is_grad_enabled() else self.most_elements
        if not arguments.are_plain or sharded.communicates_in_its_forward(self.model):
            return None
        return ModuleState(self.model, with_torchs_generators=True)

    def _run_once(self, arguments: Arguments, may_restart: Callable[[], bool] | None) -> Any:
        strategy = self.strategy
        strategy.may_restart, strategy.started_by_blocks = may_restart, not strategy.is_whole
        try:
            with self._calling(arguments) as call:
                result = self._run(call, self.model, arguments)
        finally:
            strategy.may_restart = None
        if not call.compiled_calls and any(tensor.requires_grad for tensor in Arguments((result,), {}).tensors):
            coordinator_for(self.options).misses.warn_once(
                [nothing_compiled(strategy.block_obstacle, strategy.obstacle)]
            )
        return result

    def _run(self, call: _CallByBlocks, module: nn.Module, arguments: Arguments) -> Any:
        if module in self.kinds:
            return self._run_block(call, module, arguments)
        return call_without_default_cache(partial(self._run_around_blocks, call, module), module, arguments)

    def _run_around_blocks(self, call: _CallByBlocks, module: nn.Module, arguments: Arguments) -> Any:
        structure = self.structure
        if call.allows_breaks:
            return self._run_with_breaks(module, arguments)
        if module in structure.backbones:
            return self._run_backbone(call, module, arguments)
        if call.has_fused_head:
            return own_forward(module, *arguments.args, **arguments.kwargs)
        if module is self.model and self.strategy.is_whole:
            graph = self.graphs[module]
            return graph.call(module, arguments, otherwise=partial(self._run_broken_model, call, graph, arguments))
        return self._run_by_blocks(call, module, arguments)

    def _run_broken_model(self, call: _CallByBlocks, graph: OneGraph, arguments: Arguments) -> Any:
        """Run a model that Dynamo cannot trace as one graph.

        A break inside a backbone would leave many small graphs, so the backbone is then compiled apart.
        """
        if self.structure.backbones and not self.structure.top_has_loop and graph.breaks_in(self.structure.backbones):
            self.strategy.notes |= {not_one_graph(graph.obstacle): None} if graph.obstacle else {}
            return self._run_by_blocks(call, self.model, arguments)
        call.allows_breaks, self.strategy.obstacle = True, graph.obstacle
        return self._run_with_breaks(self.model, arguments)

    def _run_with_breaks(self, module: nn.Module, arguments: Arguments) -> Any:
        return self.with_breaks(module)(*arguments.args, **arguments.kwargs)

    def _run_by_blocks(self, call: _CallByBlocks, module: nn.Module, arguments: Arguments) -> Any:
        """Run the top compiled, with a graph break at each backbone, so that the head and the loss share a graph.

        A wrapper around the top, or a top that calls the blocks itself, runs uncompiled.
        """
        if module is not self.structure.top or self.structure.top_has_loop:
            return own_forward(module, *arguments.args, **arguments.kwargs)
        with ExitStack() as until_the_end:
            head = until_the_end.enter_context(sharded.HeadHooks(self.structure.head))

            def after_backbone(result: Any) -> Any:
                outputs = Arguments((result := head.run_before(result),), {})
                tensors = [*outputs.tensors, *arguments.tensors]
                until_the_end.enter_context(dynamo.sizes_may_change(tensors, outputs.lengths))
                return result

            until_the_end.enter_context(self._inlining(False))
            until_the_end.enter_context(dynamo.without_cuts_at_buckets())
            call.after_backbone = after_backbone
            until_the_end.callback(setattr, call, "after_backbone", None)
            return head.run_after(self._run_with_breaks(module, arguments))

    def _run_backbone(self, call: _CallByBlocks, module: nn.Module, arguments: Arguments) -> Any:
        uncompiled = partial(own_forward, module, *arguments.args, **arguments.kwargs)
        was_in_backbone, call.in_backbone = call.in_backbone, True
        try:
            if self.strategy.is_whole:
                with self._inlining(True), dynamo.sizes_may_change(arguments.tensors, arguments.lengths):
                    result = self.graphs[module].call(module, arguments, otherwise=uncompiled)
            else:
                result = uncompiled()
        finally:
            call.in_backbone = was_in_backbone
        return call.after_backbone(result) if call.after_backbone and not was_in_backbone else result

    def _run_block(self, call: _CallByBlocks, block: nn.Module, arguments: Arguments) -> Any:
        if (hidden := arguments.hidden_state) is not None and call.has_fused_head:
            call.fused_head_bytes = hidden.shape[:-1].numel() * FUSED_HEAD_COLUMNS * LOGIT_BYTES
        elif hidden is not None and (head := self.structure.head):
            call.logits_bytes = hidden.numel() // head.in_features * head.out_features * LOGIT_BYTES
        call.is_head_compiled = call.in_backbone
        try:
            return self.kinds[block].run(call, block, arguments)
        finally:
            call.is_head_compiled = True

    @contextmanager
    def _inlining(self, inlines: bool) -> Iterator[None]:
        before, self.inlines = self.inlines, inlines
        try:
            yield
        finally:
            self.inlines = before


def _is_generating(frame: FrameType | None) -> bool:
    """Return whether a module's `generate` is on the stack.

    A wrapper around `generate` would not do: it would go into copies of the model, and call the original.
    """
    while frame and not (frame.f_code.co_name == "generate" and isinstance(frame.f_locals.get("self"), nn.Module)):
        frame = frame.f_back
    return frame is not None
