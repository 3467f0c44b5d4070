import collections
import itertools
import random

import pytest

from fxpasses.planning.min_cut import Prices, cheapest_cut

Costs = collections.namedtuple("Costs", "save compute operands")


def random_problem(seed):
    choose = random.Random(seed)

    def cost():
        return choose.choice([None, *range(9)])

    costs = [
        Costs(cost(), cost() if i else None, choose.sample(range(i), min(i, choose.randint(1, 2))))
        for i in range(choose.randint(3, 9))
    ]
    return choose.sample(range(len(costs)), choose.randint(1, 3)), costs


def price(needed, costs, computed):
    """None if this choice is ruled out."""
    wanted = {*needed, *(operand for value in computed for operand in costs[value].operands)}
    terms = [costs[v].compute for v in computed] + [costs[v].save for v in wanted - set(computed)]
    return None if None in terms else sum(terms)


@pytest.mark.parametrize("seeds", [range(150), range(150, 300)])
def test_the_cut_is_the_cheapest_of_all_choices(seeds):
    solved = 0
    for needed, costs in map(random_problem, seeds):
        values = range(len(costs))
        choices = (c for n in range(len(costs) + 1) for c in itertools.combinations(values, n))
        prices = [p for choice in choices if (p := price(needed, costs, choice)) is not None]
        saves, times, operands = zip(*costs, strict=True)
        sizes = [save if save is None else save - 1 for save in saves]  # Each save costs one more.
        prices_of = Prices(1, sizes.__getitem__, times.__getitem__, operands.__getitem__, {})
        cut = cheapest_cut(needed, prices_of)
        assert (cut and price(needed, costs, cut.computed)) == min(prices, default=None)
        if cut is not None:
            operands = {operand for value in cut.computed for operand in costs[value].operands}
            assert {*needed, *operands} <= {*cut.saved, *cut.computed}
            solved += 1
    assert 100 < solved < len(seeds)
