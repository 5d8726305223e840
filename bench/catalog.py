"""This is the list of suites. `python -m bench all` runs them in this order, which puts the most telling first."""

from bench.harness.results import Suite
from bench.suites import analyze, compare, first_step, job, lengths, optimum, overhead, prices, published, trainers

SUITES: dict[str, Suite] = {
    "smollm": trainers.suite(trainers.SHORT_ROWS),
    "smollm_long": trainers.suite(trainers.LONG_ROWS),
    "overhead": overhead.SUITE,
    "page": analyze.PAGE_SUITE,
    "prices": prices.SUITE,
    "lengths": lengths.SUITE,
    "tune": job.SUITE,
    **{name: compare.peers_suite(name) for name in ("llama", "lm", "resnet", "bert")},
    "first_step": first_step.SUITE,
    "torchtune": analyze.TORCHTUNE_SUITE,
    **{name: compare.lowest_suite(name) for name in ("vae_decoder", "unet_3d")},
    "optimum": optimum.SUITE,
    "published": published.SUITE,
    "llama_1b": compare.peers_suite("llama_1b", "cuda"),
}
