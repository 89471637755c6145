"""CatBoost's own file: a FlatBuffer of its trees, and then one for each table of counts.

Its JSON export would not do, since that keeps only one target's counts of several. The fields'
numbers are those of model.fbs, features.fbs and ctr_data.fbs in CatBoost's source.
"""

import struct
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.models.lowering.ctrs import KINDS, Counts, Ctr, Element

Array = NDArray[Any]
_NAN_GOES_RIGHT = 2
_BUCKET = np.dtype([("key", "<i8"), ("line", "<u4")])
_SUM_AND_COUNT = np.dtype([("sum", "<f4"), ("count", "<i4")])


class Saved(NamedTuple):
    """A model. Its splits are numbered through `tests`, and then through the borders of `ctrs`.

    Attributes:
        missing_right: The inputs whose missing value is above every border.
        splits: Of oblivious trees each level's, and else each node's.
        starts: `[trees]` where each begins in `splits`.
        steps: `[nodes, 2]` how far on each child is, or 0 for the node's own leaf. Oblivious trees
            have none.
        leaf_of: `[nodes]` its line of `values`.
    """

    categories: list[int]
    missing_right: set[int]
    tests: list[Element]
    ctrs: list[Ctr]
    splits: Array
    starts: Array
    steps: Array
    leaf_of: Array
    values: Array


class _Table(NamedTuple):
    """A FlatBuffers table that begins at `start`. A field that has its default is left out."""

    data: bytes
    start: int

    @classmethod
    def behind(cls, data: bytes, offset: int) -> "_Table":
        """The table that the offset at this place leads to."""
        return cls(data, offset + struct.unpack_from("<I", data, offset)[0])

    def number(self, field: int, code: str = "i", default: float = 0) -> Any:
        place = self._place(field)
        return struct.unpack_from(f"<{code}", self.data, place)[0] if place else default

    def table(self, field: int) -> "_Table":
        return self.behind(self.data, self._place(field))

    def array(self, field: int, dtype: Any) -> Array:
        return np.frombuffer(self.data, dtype, *self._vector(field))

    def tables(self, field: int) -> list["_Table"]:
        count, first = self._vector(field)
        return [self.behind(self.data, first + 4 * i) for i in range(count)]

    def _vector(self, field: int) -> tuple[int, int]:
        """Its length, and where its first entry is."""
        if not self._place(field):
            return 0, 0
        start = self.table(field).start
        return struct.unpack_from("<I", self.data, start)[0], start + 4

    def _place(self, field: int) -> int:
        fields = self.start - struct.unpack_from("<i", self.data, self.start)[0]
        if 4 + 2 * field >= struct.unpack_from("<H", self.data, fields)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self.data, fields + 4 + 2 * field)[0]
        return offset and self.start + offset


def read_cbm(data: bytes) -> Saved:
    trees = _Table.behind(data, 8).table(1)
    categories = {one.number(0, default=-1): one.number(1, default=-1) for one in trees.tables(4)}
    numbers, missing_right, tests = {}, set(), []
    for one in trees.tables(5):
        j = numbers[one.number(1, default=-1)] = one.number(2, default=-1)
        tests += [Element(j, border) for border in one.array(3, "<f4").tolist()]
        if one.number(0, "?") and one.number(5, "b") == _NAN_GOES_RIGHT:
            missing_right.add(j)
    for one in trees.tables(6):
        j = categories[one.number(0, default=-1)]
        tests += [Element(j, equals=value) for value in one.array(1, "<i4").tolist()]

    def identity(base: _Table) -> tuple[tuple[Element, ...], str, int]:
        """A table's elements and kind, and the target that it counts."""
        parts = base.table(0)
        elements = [Element(categories[j]) for j in parts.array(0, "<i4").tolist()]
        elements += [Element(numbers[j], above) for j, above in parts.array(1, "<i4,<f4").tolist()]
        for j, value in parts.array(2, "<i4,<i4").tolist():
            elements.append(Element(categories[j], equals=value))
        return tuple(elements), KINDS[base.number(1, "b")], base.number(2)

    counts: dict[Hashable, Counts] = {}
    for table in _tables_of_counts(data) if trees.tables(7) else ():
        key = identity(table.table(0))
        counts[key] = _counts(table, *key[:2])
    ctrs = []
    for feature in trees.tables(7):
        ctr = feature.table(0)
        defaults = {2: 0.0, 3: 1.0, 4: 0.0, 5: 1.0}
        constants = np.array([ctr.number(i, "f", one) for i, one in defaults.items()], np.float32)
        known = counts[identity(ctr.table(0))]
        ctrs.append(Ctr(known, ctr.number(1), feature.array(1, "<f4"), constants))
    width = trees.number(0)
    return Saved(
        list(categories.values()),
        missing_right,
        tests,
        ctrs,
        trees.array(1, "<i4"),
        trees.array(3, "<i4"),
        trees.array(10, ("<u2", 2)).astype(np.int64),
        trees.array(11, "<u4").astype(np.int64) // width,
        trees.array(8, "<f8").reshape(-1, width),
    )


def _tables_of_counts(data: bytes) -> Iterator[_Table]:
    place = 12 + struct.unpack_from("<I", data, 4)[0]
    for _ in range(struct.unpack_from("<I", data, place - 4)[0]):
        yield _Table.behind(data, place + 4)
        place += 4 + struct.unpack_from("<I", data, place)[0]


def _counts(table: _Table, elements: tuple[Element, ...], kind: str) -> Counts:
    buckets, blob = table.array(1, np.uint8).view(_BUCKET), table.array(2, np.uint8)
    # The others are free places of a hash table.
    buckets = buckets[buckets["key"] != -1]
    if kind == "mean":
        counts = np.column_stack([blob.view(_SUM_AND_COUNT)[name] for name in ("sum", "count")])
    else:
        counts = blob.view("<i4").reshape(-1, 1 if kind == "frequency" else table.number(4))
    counts = np.concatenate([counts[buckets["line"]], np.zeros_like(counts[:1])])
    return Counts(elements, kind, pd.Index(buckets["key"]), counts, table.number(3))
