from remat.plan.allot import Allotment, Cost, Stage, most_frugal

# Forward peak, held, backward peak, seconds.
SAVING, RECOMPUTING = Cost(10, 10, 12, 1.0), Cost(4, 1, 12, 2.0)


def test_every_call_but_the_last_adds_what_it_holds():
    allotment = Allotment([Stage("block")] * 4, {"block": [SAVING, RECOMPUTING]})
    assert allotment.peak({"block": 0}) == 3 * 10 + 12
    assert allotment.peak({"block": 1}) == 3 * 1 + 12
    assert allotment.pick(42) == {"block": 0}
    assert allotment.pick(41) == {"block": 1}


def test_gradients_of_later_stages_are_live_in_the_backward_of_earlier_ones():
    allotment = Allotment([Stage("first"), Stage(None, gradient_bytes=100)], {"first": [SAVING]})
    assert allotment.peak({"first": 0}) == 100 + 12


def test_memory_goes_to_the_graph_that_saves_most_time_with_it():
    dear = Cost(4, 1, 12, 9.0)
    costs = {"cheap": [SAVING, RECOMPUTING], "dear": [SAVING, dear], "last": [SAVING, RECOMPUTING]}
    picks = Allotment([Stage(name) for name in costs], costs).pick(1 + 10 + 12)
    assert picks == {"cheap": 1, "dear": 0, "last": 0}


def test_a_graph_whose_step_is_unknown_holds_little_even_at_a_higher_peak():
    assert most_frugal([SAVING, Cost(4, 1, 15, 2.0)]) == 1
