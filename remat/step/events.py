"""A step is a sequence of events, and two steps are of one kind if their events are equal."""

from collections.abc import Sequence
from typing import NamedTuple

from remat.plan.stages import Moment, Phase, stage_of


class Forward(NamedTuple):
    """A graph is called."""

    frame: object  # This is the history of its frame, which Dynamo's static and dynamic traces share.
    owner: object  # This is the id of one of its parameters, which tells models and blocks apart.
    has_hooks: bool  # Saved-tensor hooks will see its saved values.


class Backward(NamedTuple):
    """Autograd reaches a call."""

    call: int
    is_first: bool  # This `backward()` has reached no other call so far.
    retains: bool


class Freed(NamedTuple):
    """A call's autograd node is freed before any backward has reached it."""

    call: int


Event = Forward | Backward | Freed


def order_of(events: Sequence[Event]) -> list[Moment]:
    """Return the order in which a step's stages run."""
    order, upcoming = list[Moment](), 0  # The uncompiled code that runs next has the stage `upcoming`.
    for event in events:
        if isinstance(event, Forward):
            order += [Moment(upcoming, Phase.FORWARD), Moment(upcoming + 1, Phase.FORWARD)]
            upcoming += 2
        elif isinstance(event, Backward):
            order += [Moment(upcoming, Phase.FORWARD), Moment(upcoming, Phase.BACKWARD)] if event.is_first else []
            order += [Moment(stage_of(event.call), Phase.BACKWARD), Moment(stage_of(event.call) - 1, Phase.BACKWARD)]
        else:
            order.append(Moment(stage_of(event.call), Phase.FREED))
    return order
