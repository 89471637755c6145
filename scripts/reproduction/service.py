"""The service under load from another process on this machine. The memory column needs Linux."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import xai_torch as xt
from scripts.reproduction.teachers import Lines

_CLIENTS, _ROUNDS, _REQUESTS = 8, 5, 10_000


def load() -> Lines:
    X, X_cal, y, y_cal = train_test_split(
        *load_breast_cancer(return_X_y=True, as_frame=True), test_size=0.4, random_state=0
    )
    forest, random = RandomForestClassifier(100, random_state=0).fit(X, y), np.random.default_rng(0)
    yield [
        "Requests so far",
        "A second",
        "Median",
        "P99",
        "Errors",
        "Resident memory",
        "Of that, the cache",
    ]
    with tempfile.TemporaryDirectory() as folder:
        xt.save(xt.FastCalibratedExplainer(forest, X_cal, y_cal), folder)
        for port in _served(folder):
            for done in range(_REQUESTS, (_ROUNDS + 1) * _REQUESTS, _REQUESTS):
                # No row repeats, so the cache only costs.
                rows = X_cal.sample(_REQUESTS, replace=True, random_state=done) * random.normal(
                    1, 0.01, (_REQUESTS, X.shape[1])
                )
                bodies = [json.dumps({"rows": [row]}).encode() for row in rows.to_dict("records")]
                start = time.perf_counter()
                with ThreadPoolExecutor(_CLIENTS) as pool:
                    shares = pool.map(
                        _timed, [port] * _CLIENTS, (bodies[i::_CLIENTS] for i in range(_CLIENTS))
                    )
                    seconds, statuses = np.concatenate(list(shares)).T
                rate = f"{_REQUESTS / (time.perf_counter() - start):,.0f}"
                times = [
                    f"{1000 * quantile:.1f} ms" for quantile in np.quantile(seconds, [0.5, 0.99])
                ]
                yield [f"{done:,}", rate, *times, int((statuses != 200).sum()), *_megabytes(port)]


def _served(folder: str) -> Iterator[int]:
    command = [sys.executable, "-m", "xai_torch", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            yield int(server.stdout.readline().split(":")[-1])
        finally:
            server.terminate()


def _timed(port: int, bodies: list[bytes]) -> list[tuple[float, int]]:
    results = []
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            start = time.perf_counter()
            connection.request("POST", "/explain", body, {"Content-Type": "application/json"})
            (answer := connection.getresponse()).read()
            results.append((time.perf_counter() - start, answer.status))
    return results


def _megabytes(port: int) -> list[str]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        values = dict(
            re.findall(r"^(\w+) (\S+)$", connection.getresponse().read().decode(), re.MULTILINE)
        )
    return [
        f"{float(values.get(name, 'nan')) / 1e6:.0f} MB"
        for name in ("process_resident_memory_bytes", "xai_cache_bytes")
    ]
