"""The shares of its nominal rates that each card's kernels reach. `python -m bench prices` fits them.

They are fitted to timings that others have published: NVIDIA's aiconfigurator (Apache-2.0) and cudnn-frontend (MIT),
and NeuSight (MIT). docs/benchmarks.md has the sources, and the errors on rows that were kept back.
"""

from collections.abc import Mapping
from statistics import median
from typing import NamedTuple


class Prices(NamedTuple):
    """The constants that turn a device's nominal rates into a kernel's time. The defaults are a CPU's."""

    tensor_cores: float = 0.75  # Products in TF32 and narrower types reach this share of their nominal rate.
    single: float = 0.75  # Products in fp32 and fp64 reach this share.
    attention: float = 0.5  # Fused attention reaches this share, on the scores that its mask leaves.
    bandwidth: float = 1.0  # Any kernel reaches this share of the memory's bandwidth.
    # A product takes the p-norm of its compute and its traffic. They do not overlap at 1, and do wholly at infinity.
    overlap: float = float("inf")
    attention_passes: float = 0.0  # Beside its compute, attention waits for this many passes over its bytes.
    launch_seconds: float = 2e-6  # The device takes this for any kernel, however small.


Fitted = Mapping[str, Mapping[str, float]]

FITTED: Fitted = {
    "a100": {
        "tensor_cores": 0.778,
        "bandwidth": 0.709,
        "overlap": 3.21,
        "launch_seconds": 5.06e-06,
        "attention": 0.595,
        "attention_passes": 2.2,
    },
    "a100-40gb": {"bandwidth": 0.837, "single": 0.765},
    "a100-pcie": {"bandwidth": 0.781, "single": 0.86, "attention": 0.561, "attention_passes": 0.722},
    "b200": {"tensor_cores": 0.708, "bandwidth": 0.804, "overlap": 2.78, "launch_seconds": 2.6e-06},
    "h100": {
        "tensor_cores": 0.81,
        "bandwidth": 0.871,
        "overlap": 3.99,
        "launch_seconds": 3.08e-06,
        "single": 0.703,
        "attention": 0.624,
        "attention_passes": 3.55,
    },
    "h200": {
        "tensor_cores": 0.793,
        "bandwidth": 0.824,
        "overlap": 4.26,
        "launch_seconds": 3.18e-06,
        "attention": 0.621,
        "attention_passes": 4.74,
    },
    "l4": {"bandwidth": 0.777, "single": 0.29},
    "l40s": {
        "tensor_cores": 0.616,
        "bandwidth": 0.806,
        "overlap": 2.98,
        "launch_seconds": 2.01e-06,
        "attention": 0.53,
        "attention_passes": 1.19,
    },
    "t4": {"bandwidth": 0.766, "single": 0.476},
}
# A card takes the median of these cards' constants for any that it has no timings for. Consumer cards go with the A100,
# since neither is held back by its power limit as much as the cards for inference are.
FAMILIES = {
    "ampere": ("a100", "a100-pcie", "a100-40gb"),
    "hopper": ("h100", "h200"),
    "inference": ("t4", "l4", "l40s"),
}


def prices_of(card: str, family: str, fitted: Fitted = FITTED) -> Prices:
    relatives = [fitted[name] for name in FAMILIES[family] if name in fitted]
    found = {field: [each[field] for each in relatives if field in each] for field in Prices._fields}
    return Prices(**{field: median(values) for field, values in found.items() if values} | {**fitted.get(card, {})})
