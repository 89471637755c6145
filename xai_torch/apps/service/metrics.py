"""What the service tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric

from xai_torch.apps.drift import Window
from xai_torch.apps.service.cache import Cache

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, version: str, window: Window, cache: Cache) -> None:
        self._version, self._window, self._cache = version, window, cache
        self.registry = own = CollectorRegistry()
        self.latency = Histogram(
            "xai_request_latency_seconds",
            "Time to answer.",
            ["route"],
            buckets=_SECONDS,
            registry=own,
        )
        self.errors = Counter(
            "xai_errors", "Answers with a status of 400 or more.", ["route", "status"], registry=own
        )
        self.hits = Counter("xai_cache_hits", "Rows answered from the cache.", registry=own)
        self.misses = Counter("xai_cache_misses", "Rows sent to the explainer.", registry=own)
        # A series that begins with the first error would hide that error from a rate.
        for status in (422, 500):
            self.errors.labels("/explain", status)
        ProcessCollector(registry=own)
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        drift, weights = self._window.drift(), self._window.weights()
        yield _gauges(
            "xai_bundle_info", "The bundle that is served.", "version", {self._version: 1}
        )
        yield GaugeMetricFamily(
            "xai_cache_bytes", "Memory of the cached answers.", self._cache.size
        )
        yield GaugeMetricFamily(
            "xai_window_rows", "Recent rows behind drift and weights.", drift["rows"]
        )
        for key, name, text in (
            ("drift", "drift", "1 if it has drifted."),
            ("distance", "drift_distance", "The largest gap in a share."),
        ):
            columns = {column: test[key] or 0 for column, test in drift["columns"].items()}
            yield _gauges(f"xai_column_{name}", text, "column", columns)
            yield GaugeMetricFamily(f"xai_score_{name}", text, drift["score"][key] or 0)
        for place, moment in enumerate(("mean", "variance")):
            values = {feature: own[place] for feature, own in weights.items()}
            yield _gauges(
                f"xai_feature_weight_{moment}",
                f"The {moment} of its weight in recent rows.",
                "feature",
                values,
            )


def _gauges(name: str, text: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
