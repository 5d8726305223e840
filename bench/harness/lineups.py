"""A lineup says which contenders run a workload. The uncompiled step comes first, and remat comes after its peers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bench.harness import methods


@dataclass(frozen=True)
class Contender:
    """A contender is a method with its options."""

    name: str
    method: Callable[..., methods.Forward]
    options: dict[str, object] = field(default_factory=dict)
    at_lowest_peak: bool = False  # Its budget is the lowest peak of the contenders before it.

    @property
    def is_compiled(self) -> bool:
        return self.method in (methods.inductor, methods.compiled_blocks, *methods.REMAT_METHODS)


UNCOMPILED = Contender("uncompiled", methods.eager)
CHECKPOINTS = Contender("checkpoints", methods.eager_blocks)
EVERY_SECOND = Contender("every second layer", methods.transformers_checkpoints, {"every_n_layers": 2})
OFFLOADED = Contender("offloaded checkpoints", methods.transformers_checkpoints, {"offload": True})
ATTENTION_SAVED = Contender("attention saved", methods.saving_attention)
CHUNKED = Contender("chunked loss", methods.chunked_loss)
INDUCTOR = Contender("Inductor", methods.inductor)
COMPILED_CHECKPOINTS = Contender("Inductor, checkpoints", methods.compiled_blocks)


def _stock(budget: float) -> Contender:
    return Contender(f"Inductor at {budget}", methods.inductor, {"activation_memory_budget": budget})


# Each stock budget is the setting that gave that workload its lowest peak. On a CPU, attention with dropout is not one
# op, so `bert` has no output of it to save. The ResNet of transformers has no checkpointing of its own.
PEERS = {
    "llama": [EVERY_SECOND, ATTENTION_SAVED, INDUCTOR, _stock(0.1), COMPILED_CHECKPOINTS],
    "bert": [EVERY_SECOND, INDUCTOR, _stock(0.5)],
    "resnet": [INDUCTOR, _stock(0.5), COMPILED_CHECKPOINTS],
    "lm": [CHUNKED, INDUCTOR],
    "llama_1b": [EVERY_SECOND, ATTENTION_SAVED, OFFLOADED, CHUNKED, INDUCTOR, _stock(0.5), COMPILED_CHECKPOINTS],
}


def remat_contenders(
    method: Callable[..., methods.Forward] = methods.remat_model, **options: object
) -> list[Contender]:
    return [
        Contender("remat, best peer's peak", method, options, at_lowest_peak=True),
        Contender('remat, `"min"`', method, {"budget": "min", **options}),
    ]


def lineup(workload: str, compiler: str) -> list[Contender]:
    """Return the contenders of a workload. Under remat's eager compiler, no peer is compiled either."""
    peers = [peer for peer in PEERS[workload] if compiler == "inductor" or not peer.is_compiled]
    # The chunked loss returns no logits, so remat's are lazy wherever it meets that peer.
    return [UNCOMPILED, CHECKPOINTS, *peers, *remat_contenders(compiler=compiler, lazy_outputs=CHUNKED in peers)]
