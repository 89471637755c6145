"""Whether recent rows are still like the reference rows, and what the service tells Prometheus."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from scipy import special, stats
from torch import Tensor

from xai_torch.io.bundles.checks import DriftColumns, histogram

# The chance of any false flag in one window. It is small, as a service is asked about many windows.
FALSE_ALARM = 0.001
LEAST_ROWS = 50
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

Numbers = NDArray[np.float64]


class Window:
    """The last `size` explained rows. Threads may add to it and read it at once."""

    def __init__(
        self,
        columns: DriftColumns,
        reference: Mapping[str, Tensor],
        weights: Sequence[str],
        size: int,
    ) -> None:
        self._columns = columns
        self._reference = {name: tensor.numpy() for name, tensor in reference.items()}
        self._weights = weights
        self._lines = np.zeros((size, len(columns.names) + 1 + len(weights)))
        self._added = 0
        self._lock = threading.Lock()

    def add(self, line: Numbers) -> None:
        """A row's drift columns, its score, and its weights."""
        with self._lock:
            self._lines[self._added % len(self._lines)] = line
            self._added += 1

    def weights(self, statistic: Callable[..., Any]) -> dict[str, float]:
        """A statistic, such as `np.mean`, of each weight."""
        recent = self._recent()[:, len(self._columns.names) + 1 :]
        if not len(recent):
            return {}
        with np.errstate(all="ignore"):
            return dict(zip(self._weights, statistic(recent, axis=0), strict=True))

    def drift(self) -> dict[str, Any]:
        names = self._columns.names
        cells = self._recent()[:, : len(names) + 1]
        weights, effective_rows = self._row_weights(cells[:, :-1])
        tests: list[dict[str, Any]] = []
        for j, levels in enumerate([*self._columns.levels, None]):
            distance, p = None, 1.0
            if effective_rows >= LEAST_ROWS:
                counts = histogram(cells[:, j], self._reference[f"edges.{j}"], weights)
                distance, p = _compared(counts, self._reference[f"counts.{j}"], levels is not None)
            p = min(1.0, p * cells.shape[1])
            tests.append({"drift": p < FALSE_ALARM, "distance": distance, "p_value": p})
        score = tests.pop()
        columns = dict(zip(names, tests, strict=True))
        drifted = [name for name, test in columns.items() if test["drift"]]
        # A model is surer of its training rows, so against those any traffic's scores differ.
        score["drift"] &= bool(drifted or self._reference["is_unseen"])
        return {
            "drift": bool(drifted or score["drift"]),
            "drifted": drifted,
            "columns": columns,
            "score": score,
            "tested": effective_rows >= LEAST_ROWS,
            "rows": len(cells),
            "effective_rows": round(effective_rows),
            "window": len(self._lines),
        }

    def _recent(self) -> Numbers:
        with self._lock:
            return self._lines[: self._added].copy()

    def _row_weights(self, rows: Numbers) -> tuple[Numbers, float]:
        """Each row's weight, and their sum, which is the effective sample size.

        A row that is sent again is no news, unless rows coincide in the reference too.
        """
        reference = self._reference
        size = reference["counts.0"].sum()
        if not len(rows) or 2 * reference["distinct"] < size:
            return np.ones(len(rows)), len(rows)
        keys = [row.tobytes() for row in rows]
        _, places, repeats = np.unique(keys, return_inverse=True, return_counts=True)
        believed = np.minimum(repeats, 1 + 2 * len(rows) * (reference["most_repeats"] - 1) // size)
        effective = float(believed.sum() ** 2 / (believed**2).sum())
        return (believed / repeats * effective / believed.sum())[places], effective


def _compared(recent: Any, reference: Any, is_category: bool) -> tuple[float, float]:
    """The largest difference in a share, and a p-value, from two histograms.

    Each level and the missing values get Fisher's exact test. Numbers get Kolmogorov and
    Smirnov's, and Fisher's on what lies outside the reference's range.
    """
    n, m = recent.sum(), reference.sum()
    alone = slice(None) if is_category else [0, -2, -1]
    hits = np.round(recent[alone]).astype(int)
    law = stats.hypergeom(m + round(n), hits + reference[alone], round(n))
    tails = 2 * np.minimum(law.cdf(hits), law.sf(hits - 1))
    p = tails.min() * len(tails)
    differences = recent / n - reference / m
    if is_category:
        return float(np.abs(differences).max()), float(p)
    distance = float(np.abs(differences.cumsum()).max())
    return distance, 2 * float(min(p, special.kolmogorov(distance * (n * m / (n + m)) ** 0.5)))


class Metrics:
    def __init__(self, version: str, window: Window, cache_bytes: Callable[[], int]) -> None:
        self._version = version
        self._window = window
        self._cache_bytes = cache_bytes
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        timer = partial(Histogram, registry=self.registry, buckets=_SECONDS)
        self.latency = timer("xai_request_latency_seconds", "Time to answer.", ["route"])
        self.errors = counter("xai_errors", "Answers of status 400 or more.", ["route", "status"])
        self.hits = counter("xai_cache_hits", "Rows answered from the cache.")
        self.misses = counter("xai_cache_misses", "Rows sent to the explainer.")
        # A series that begins with the first error would hide that error from a rate.
        for status in (422, 500):
            self.errors.labels("/explain", status)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        drift = self._window.drift()
        gauge = GaugeMetricFamily
        yield _gauges(
            "xai_bundle_info", "The bundle that is served.", "version", {self._version: 1}
        )
        yield gauge("xai_cache_bytes", "Memory of the cached answers.", self._cache_bytes())
        yield gauge("xai_window_rows", "Recent rows behind drift and weights.", drift["rows"])
        for key, name, text in (
            ("drift", "drift", "1 if it has drifted."),
            ("distance", "drift_distance", "The largest difference in a share."),
        ):
            columns = {column: test[key] or 0 for column, test in drift["columns"].items()}
            yield _gauges(f"xai_column_{name}", text, "column", columns)
            yield gauge(f"xai_score_{name}", text, drift["score"][key] or 0)
        for name, statistic in (("mean", np.mean), ("variance", np.var)):
            text = f"The {name} of its weight in recent rows."
            values = self._window.weights(statistic)
            yield _gauges(f"xai_feature_weight_{name}", text, "feature", values)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
