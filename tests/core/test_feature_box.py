"""Boxes against the plain sets of the values that they hold."""

import math
from itertools import product

import pandas as pd
import torch

import xai_torch as xt
from xai_torch.data.feature_box import FeatureBox, Regions, above, below

VALUES = [-1.0, 0.0, below(1.0), 1.0, above(1.0), 2.0, 3.0, math.nan]
NUMBERS = [
    FeatureBox(low, high, missing)
    for low, high, missing in product([-math.inf, 1.0, above(1.0)], [1.0, 2.0], [False, True])
]
LEVELS = [FeatureBox.of_codes(codes, len(codes) == 2) for codes in ([], [0], [0, 2], [0, 2, 3])]


def held(box, values):
    return [i for i, value in enumerate(values) if box.holds(value)]


def test_both_ends_are_included():
    assert held(FeatureBox(0.0, 1.0), VALUES) == [1, 2, 3]
    assert held(FeatureBox(above(1.0), math.inf, missing=True), VALUES) == [4, 5, 6, 7]
    assert FeatureBox.of_codes([70, 2]).codes == [2, 70]


def test_a_part_and_the_pieces_outside_it_hold_each_value_once():
    for boxes, values in ((NUMBERS, VALUES), (LEVELS, [0.0, 1.0, 2.0, 3.0, math.nan])):
        for box, part in product(boxes, repeat=2):
            common = held(box.intersection(part), values)
            rest = [i for piece in box.outside(part) for i in held(piece, values)]
            assert set(common) == set(held(box, values)) & set(held(part, values))
            assert sorted(common + rest) == held(box, values)


def test_regions_as_tensors_hold_what_their_boxes_do():
    table = pd.DataFrame(product([0.5, 1.5, 2.5, None], ["a", "b", "c", None]), columns=["x", "c"])
    schema = xt.Schema.infer(table)
    rows = schema.encode(table)
    regions = Regions.at(schema, rows)
    regions.high[:, 0] += 1
    regions.levels[::2, 1] = regions.missing[::3] = True
    expected = [
        [all(map(FeatureBox.holds, regions.region(i), row)) for row in rows.tolist()]
        for i in range(len(rows))
    ]
    assert regions.hold(rows, torch.ones_like(regions.missing)).tolist() == expected
    assert regions.hold_each(rows.roll(-1, 0)).all(1).tolist() == [
        line[(i + 1) % len(rows)] for i, line in enumerate(expected)
    ]
