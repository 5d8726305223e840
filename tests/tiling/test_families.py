"""Whether a model is tiled depends on neither its family nor its adapters, at real widths and lengths."""

import pytest

from tests.tiling.families import FAMILIES, analysed, whole_values

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("padded", [False, True], ids=["unpadded", "padded"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_lowest_plan_holds_no_whole_logits_and_nothing_for_each_pair_of_tokens(family, lora, padded):
    report, length, vocabulary = analysed(family, lora, padded)
    (graph,) = report.graphs
    assert graph.tiles
    assert whole_values(report, length, vocabulary) == []
