"""By default, screening goes past pairs where the higher-order scores call for it."""

import numpy as np
import pytest

import xai_torch as xt
from tests.samples import uniform

TRIPLE = ("x0", "x1", "x2")


@pytest.mark.parametrize(
    ("model", "largest"),
    [
        (lambda x: x[:, 0] * x[:, 1] * x[:, 2], [TRIPLE]),
        (lambda x: np.sign(x[:, :3]).prod(1), [TRIPLE]),
        (lambda x: 1.0 * (x[:, :3] > 0).all(1), [TRIPLE]),
        (lambda x: x[:, 0] * x[:, 1] * x[:, 2] + 4 * x[:, 3], [TRIPLE]),
        (lambda x: x[:, :4].prod(1), [(*TRIPLE, "x3")]),
        (
            lambda x: x[:, 0] * x[:, 1] + x[:, 1] * x[:, 2] + x[:, 0] * x[:, 2],
            [TRIPLE[:2], TRIPLE[::2], TRIPLE[1:]],
        ),
    ],
    ids=["product", "parity", "conjunction", "beside a strong feature", "four", "three true pairs"],
)
def test_the_largest_planted_terms_are_found(model, largest):
    for seed in range(3):
        screening = xt.MetaANOVA(model, uniform(5), random_state=seed).screen()
        assert [term for term in screening.terms if len(term) == screening.order] == largest
        assert max(map(len, screening.candidates)) == len(largest[0])


def test_a_triple_is_printed_in_place_of_its_pairs_unless_an_order_is_asked_for():
    def lines(**options):
        screening = xt.MetaANOVA(lambda x: x[:, :3].prod(1), uniform(4), **options).screen()
        return sorted(line.count("×") for line in str(screening).splitlines()[1:])

    assert lines() == [0, 0, 0, 2]
    assert lines(max_order=2) == [0, 0, 0, 1, 1, 1]
