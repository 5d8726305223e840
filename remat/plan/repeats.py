"""Where to cut a sequence so that most of it is a few stretches, repeated. The longest and most frequent go first."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate, pairwise

# In nodes of a graph, by the time that Inductor takes for one.
FUNCTION_COST = 20  # of compiling any function at all
CALL_COST = 10  # a call takes time in every step, and may leave a function on either side of it
LONGEST = 256  # items in a stretch; a layer with more is cut into several, which bounds the search
WORTH_IT = 0.6  # of the cost of the whole


def cuts_at_repeats(items: Sequence[Hashable], costs: Sequence[int], required: Collection[int]) -> list[int] | None:
    """The indices at which stretches start, among them 0 and the `required`. None if too little is repeated."""
    numbers: dict[Hashable, int] = {}
    sequence, before = [numbers.setdefault(item, len(numbers)) for item in items], [0, *accumulate(costs)]
    cuts, free = {0, len(items), *required}, set(range(len(items)))
    while repeat := _best_repeat(sequence, before, cuts, sorted(free)):
        length, starts = repeat
        cuts.update(starts, (start + length for start in starts))
        free.difference_update(start + offset for start in starts for offset in range(length))
    distinct = {tuple(sequence[start:end]): before[end] - before[start] for start, end in pairwise(sorted(cuts))}
    cost = sum(distinct.values()) + FUNCTION_COST * len(distinct)
    return sorted(cuts)[:-1] if cost < WORTH_IT * before[-1] else None


def _best_repeat(
    sequence: list[int], before: list[int], cuts: set[int], free: list[int]
) -> tuple[int, list[int]] | None:
    """Its length, and where it starts. Each round sorts equal stretches by their next item."""
    best, most_saved, equal = None, 0, [free]
    for length in range(1, LONGEST + 1):
        longer = defaultdict(list)
        for number, starts in enumerate(equal):
            for start in starts:
                if length == 1 or start + length - 1 not in cuts:
                    longer[number, sequence[start + length - 1]].append(start)
        equal = [starts for starts in longer.values() if len(starts) > 1]
        for starts in equal:
            cost = before[starts[0] + length] - before[starts[0]]
            if _saved(cost, len(starts)) > most_saved:
                apart = _not_overlapping(starts, length)
                if (saved := _saved(cost, len(apart))) > most_saved:
                    best, most_saved = (length, apart), saved
    return best


def _saved(cost: int, count: int) -> int:
    return (count - 1) * cost - count * CALL_COST


def _not_overlapping(starts: list[int], length: int) -> list[int]:
    apart = starts[:1]
    for start in starts:
        if start >= apart[-1] + length:
            apart.append(start)
    return apart
