"""Whether recent rows, and the model's score on them, are still like the reference rows."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special, stats
from torch import Tensor

from xai_torch.data.schema import Schema

# The chance of any false flag in one window. It is small, since a service is asked about many windows.
FALSE_ALARM = 0.001
LEAST_ROWS = 50
_QUANTILES = 101

Numbers = NDArray[np.float64]


def reference_of(
    schema: Schema, rows: Tensor, scores: Tensor, is_unseen: bool
) -> dict[str, Tensor]:
    """For each feature and then the score, the `edges` of bins and the `counts` of reference rows in them."""
    cells = torch.column_stack([rows, scores]).cpu().numpy()
    repeats = np.unique([row.tobytes() for row in cells[:, :-1]], return_counts=True)[1]
    tensors = {
        "distinct": np.array(len(repeats)),
        "most_repeats": np.array(repeats.max()),
        "is_unseen": np.array(is_unseen),
    }
    for j, column in enumerate(cells.T):
        levels, present = (
            schema.features[j].levels if j < rows.shape[1] else None,
            column[~np.isnan(column)],
        )
        if levels is not None:
            edges = np.arange(len(levels), dtype=np.float64)
        elif len(present):
            quantiles = np.unique(
                np.quantile(present, np.linspace(0, 1, _QUANTILES), method="nearest")
            )
            # Many rows may share one value, and float32 or another batch must not carry them over an edge.
            slack = np.minimum(1e-6 * np.abs(quantiles), np.diff(quantiles, append=np.inf) / 4)
            edges = np.concatenate(
                [quantiles[:1] - slack[:1].clip(min=np.finfo(float).tiny), quantiles + slack]
            )
        else:
            edges = present
        tensors |= {f"edges.{j}": edges, f"counts.{j}": _counts(column, edges)}
    return {name: torch.from_numpy(own) for name, own in tensors.items()}


class Window:
    """The last `size` explained rows. Threads may add to it and read it at once."""

    def __init__(
        self, schema: Schema, reference: Mapping[str, Tensor], weights: Sequence[str], size: int
    ) -> None:
        self._schema, self._weights, self.size = schema, weights, size
        self._reference = {name: own.numpy() for name, own in reference.items()}
        self._lines, self._added = np.zeros((size, len(schema.features) + 1 + len(weights))), 0
        self._lock = threading.Lock()

    def add(self, line: Numbers) -> None:
        """An encoded row, its score, and its weights."""
        with self._lock:
            self._lines[self._added % self.size] = line
            self._added += 1

    def weights(self) -> dict[str, tuple[float, float]]:
        """Each weight's mean and variance."""
        own = self._recent()[:, len(self._schema.features) + 1 :]
        with np.errstate(all="ignore"):
            return (
                dict(zip(self._weights, zip(own.mean(0), own.var(0), strict=True), strict=True))
                if len(own)
                else {}
            )

    def drift(self) -> dict[str, Any]:
        names, reference = self._schema.names, self._reference
        cells = self._recent()[:, : len(names) + 1]
        weights, evidence = self._evidence(cells[:, :-1])
        tests = []
        for j, column in enumerate(cells.T):
            is_category = j < len(names) and self._schema.features[j].levels is not None
            counts = _counts(column, reference[f"edges.{j}"], weights)
            distance, p = (
                _compared(counts, reference[f"counts.{j}"], is_category)
                if evidence >= LEAST_ROWS
                else (None, 1.0)
            )
            corrected = min(1.0, p * cells.shape[1])
            tests.append(
                {"drift": corrected < FALSE_ALARM, "distance": distance, "p_value": corrected}
            )
        columns = dict(zip(names, tests, strict=False))
        drifted = [name for name, test in columns.items() if test["drift"]]
        # A model is surer of the rows that it was trained on, so against those any traffic's scores differ.
        score = {
            **tests[-1],
            "drift": bool(tests[-1]["drift"] and (drifted or reference["is_unseen"])),
        }
        sizes = {
            "tested": evidence >= LEAST_ROWS,
            "rows": len(cells),
            "effective_rows": round(evidence),
            "window": self.size,
        }
        return {
            "drift": bool(drifted or score["drift"]),
            "drifted": drifted,
            "columns": columns,
            "score": score,
            **sizes,
        }

    def _recent(self) -> Numbers:
        with self._lock:
            return self._lines[: self._added].copy()

    def _evidence(self, rows: Numbers) -> tuple[Numbers, float]:
        """Each row's weight, which sum to the number of independent rows that they are worth.

        A row that is sent again is no news, unless rows coincide in the reference too.
        """
        reference, size = self._reference, self._reference["counts.0"].sum()
        if not len(rows) or 2 * reference["distinct"] < size:
            return np.ones(len(rows)), len(rows)
        _, places, repeats = np.unique(
            [row.tobytes() for row in rows], return_inverse=True, return_counts=True
        )
        believed = np.minimum(repeats, 1 + 2 * len(rows) * (reference["most_repeats"] - 1) // size)
        worth = float(believed.sum() ** 2 / (believed**2).sum())
        return (believed / repeats * worth / believed.sum())[places], worth


def _counts(column: Numbers, edges: Numbers, weights: Numbers | None = None) -> NDArray[Any]:
    """Up to each edge, beyond the last, and missing."""
    bins = np.where(np.isnan(column), len(edges) + 1, np.searchsorted(edges, column))
    return np.bincount(bins, weights, minlength=len(edges) + 2)


def _compared(recent: Any, reference: Any, is_category: bool) -> tuple[float, float]:
    """The largest gap in a share, and a p-value.

    Each level and the gaps get Fisher's exact test. Numbers get Kolmogorov and Smirnov's, and Fisher's on what lies
    outside the reference's range.
    """
    n, m = recent.sum(), reference.sum()
    alone = slice(None) if is_category else [0, -2, -1]
    hits, others, drawn = np.round(recent[alone]).astype(int), reference[alone], round(n)
    law = stats.hypergeom(m + drawn, hits + others, drawn)
    tails = 2 * np.minimum(law.cdf(hits), law.sf(hits - 1))
    p, gaps = tails.min() * len(tails), recent / n - reference / m
    if is_category:
        return float(np.abs(gaps).max()), float(p)
    distance = float(np.abs(gaps.cumsum()).max())
    return distance, 2 * float(min(p, special.kolmogorov(distance * (n * m / (n + m)) ** 0.5)))
