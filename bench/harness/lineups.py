"""Who meets whom on each workload."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from bench.harness import methods

FLOPS_REFERENCE = "eager"
TIME_REFERENCE = "inductor"
BLOCKS = ("blocks-eager", "blocks")
PEERS_PEAK = "the peer's measured peak"

# Each holds the setting with the lowest peak, and a neighbour or two to show the curve.
STOCK_BUDGETS = {"llama": (0.7, 0.5, 0.1), "bert": (0.5, 0.2), "resnet": (0.5, 0.2), "lm": (0.5, 0.05)}
OTHER_STOCK_BUDGETS = (0.5,)
LARGE_VOCABULARY = ("lm", "llama_1b", "tune")


@dataclass(frozen=True)
class Contender:
    """A method with its options. Its time is compared with that of whichever of `peers` has the lowest peak."""

    name: str
    method: Callable[..., methods.Forward]
    options: dict[str, object] = field(default_factory=dict)
    peers: Sequence[str] = (TIME_REFERENCE,)

    @property
    def kind(self) -> str:
        return self.name.partition("@")[0]

    @property
    def is_remat(self) -> bool:
        return self.method in methods.REMAT_METHODS


def lineup(workload: str, *, fixed_budgets: bool, offload: str) -> list[Contender]:
    """Every contender, each after its peers. Fixed budgets suit only the full size on the CPU."""
    fixed = _at_fixed_budgets(offload).get(workload) if fixed_budgets else None
    return [
        *_peers(workload),
        Contender("remat", methods.remat_model),
        *(fixed or _at_equal_peaks(workload, offload)),
        _remat("min", BLOCKS),
    ]


def job_lineup(compiler: str) -> list[Contender]:
    """Those of the whole job, where every forward returns only the loss. "chunked" is what people do by hand."""
    peers = [
        peer if peer.method is methods.chunked_loss else replace(peer, method=methods.returning_loss(peer.method))
        for peer in _peers("tune")
    ]
    return [
        *peers,
        Contender("remat-loss@chunked", methods.remat_loss, {"budget": PEERS_PEAK, "compiler": compiler}, ["chunked"]),
        Contender("remat-loss@min", methods.remat_loss, {"budget": "min", "compiler": compiler}, ["chunked"]),
    ]


def add_contenders_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=["*"],
        metavar="GLOB",
        help="such as 'remat*' or 'peers'; those that they are compared with run too",
    )


def select(
    contenders: Sequence[Contender],
    patterns: Sequence[str],
    references: Sequence[str] = (FLOPS_REFERENCE, TIME_REFERENCE),
) -> list[Contender]:
    """Those that match a glob pattern (or "peers", for all but remat), and those that they are compared with."""
    matches = [
        contender
        for contender in contenders
        if any(fnmatchcase(contender.name, pattern) for pattern in patterns)
        or ("peers" in patterns and not contender.is_remat)
    ]
    names = {name for contender in matches for name in (contender.name, *references)}
    names.update(peer for contender in matches if contender.is_remat for peer in contender.peers)
    return [contender for contender in contenders if contender.name in names]


def _stock(workload: str) -> list[Contender]:
    return [
        Contender(f"inductor@{budget}", methods.inductor, {"activation_memory_budget": budget})
        for budget in STOCK_BUDGETS.get(workload, OTHER_STOCK_BUDGETS)
    ]


def _peers(workload: str) -> list[Contender]:
    return [
        Contender(FLOPS_REFERENCE, methods.eager),
        Contender(TIME_REFERENCE, methods.inductor),
        *_stock(workload),
        Contender("blocks-eager", methods.eager_blocks),
        Contender("blocks", methods.compiled_blocks),
        Contender("selective", methods.selective),
        *([Contender("chunked", methods.chunked_loss)] if workload in LARGE_VOCABULARY else []),
    ]


def _remat(budget: str, peers: Sequence[str]) -> Contender:
    return Contender(f"remat@{budget}", methods.remat_model, {"budget": budget}, peers)


def _at_fixed_budgets(offload: str) -> dict[str, list[Contender]]:
    return {
        "llama": [
            _remat("357MiB", ["inductor@0.1"]),
            _remat("200MiB", ["blocks"]),
            _remat("140MiB", BLOCKS),
            Contender("remat-offload@140MiB", methods.remat_model, {"budget": "140MiB", "offload": offload}, BLOCKS),
            Contender("remat-offload@min", methods.remat_model, {"budget": "min", "offload": offload}, BLOCKS),
        ],
        "bert": [_remat("427MiB", ["inductor@0.5"]), _remat("250MiB", ["blocks"]), _remat("165MiB", BLOCKS)],
        "resnet": [_remat("180MiB", ["inductor@0.5"]), _remat("160MiB", ["blocks"]), _remat("140MiB", BLOCKS)],
        "lm": [
            _remat("400MiB", BLOCKS),
            Contender("remat-loss@108MiB", methods.remat_loss, {"budget": "108MiB"}, ["chunked"]),
            Contender(
                "remat-lazy@108MiB", methods.remat_model, {"budget": "108MiB", "lazy_outputs": True}, ["chunked"]
            ),
        ],
    }


def _at_equal_peaks(workload: str, offload: str) -> list[Contender]:
    equal = {"budget": PEERS_PEAK}
    contenders = [Contender("remat@blocks", methods.remat_model, equal, BLOCKS)]
    if workload in LARGE_VOCABULARY:
        contenders.append(Contender("remat-loss@chunked", methods.remat_loss, equal, ["chunked"]))
    if workload.startswith("llama"):
        contenders += [
            Contender("remat@inductor", methods.remat_model, equal, [stock.name for stock in _stock(workload)]),
            Contender("remat@selective", methods.remat_model, equal, ["selective"]),
            Contender("remat-offload@blocks", methods.remat_model, {**equal, "offload": offload}, BLOCKS),
        ]
    return contenders
