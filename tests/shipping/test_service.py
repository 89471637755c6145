import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from sklearn.ensemble import RandomForestClassifier

import xai_torch as xt
from tests.samples import loan_risk, loans, on_raw_frame
from tests.shipping.cases import CASES, FRAME, ROWS, forest
from xai_torch.apps.cli import main
from xai_torch.apps.options import Serving
from xai_torch.apps.service import app
from xai_torch.io.bundles.checks import WEIGHTS
from xai_torch.io.bundles.explainers import open_bundle


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


ROW = records(ROWS)[0]


@contextmanager
def served(folder, model=None, token=None, **options):
    with TestClient(
        app.app_of(open_bundle(folder, model, None, {}), Serving(**options), token)
    ) as client:
        yield client


def explain(client, rows):
    return client.post(
        "/explain", json={"rows": records(rows) if isinstance(rows, pd.DataFrame) else rows}
    )


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (one.name, *one.labels.values()): one.value for family in families for one in family.samples
    }


@pytest.fixture(scope="module")
def model():
    return on_raw_frame(RandomForestClassifier(30, random_state=0), *loans(1500, 1))


@pytest.fixture(scope="module")
def fast(tmp_path_factory, model):
    return xt.save(
        xt.FastCalibratedExplainer(model, *loans(1000, 2)), tmp_path_factory.mktemp("fast")
    )


@pytest.mark.parametrize("name", ["reasons", "shapley", "calibrated", "fast", "nim"])
def test_each_local_explainer_is_served_with_its_own_answers(tmp_path, name):
    model, build, needs, _ = CASES[name]
    explainer, rows = build(model()), FRAME[FRAME["age"] > 19][:11]
    expected, field = explainer.explain(rows), WEIGHTS[type(explainer).__name__]
    with served(xt.save(explainer, tmp_path), None if needs is None else model()) as client:
        answer = explain(client, rows[rows.columns[::-1]].assign(id=1)).json()
        for result in answer["results"]:
            names = [" × ".join(term) for term in result.get("terms", zip(FRAME))]
            assert result["feature_names"] == names and len(names) == len(result[field])
        assert (
            answer["bundle_version"]
            == json.loads((tmp_path / "manifest.json").read_text())["checksum"][:12]
        )
        np.testing.assert_allclose(
            [one[field] for one in answer["results"]], getattr(expected, field), atol=1e-6
        )
        assert [
            one["predicted_class"] for one in answer["results"]
        ] == expected.predicted_class.tolist()
        assert [
            one["name"] for one in client.get("/schema").json()["features"]
        ] == expected.feature_names
        route = client.get("/openapi.json").json()["paths"]["/explain"]["post"]
        request, response = (
            one["content"]["application/json"]["schema"]
            for one in (route["requestBody"], route["responses"]["200"])
        )
        assert request["properties"]["rows"]["items"]["required"] == list(FRAME)
        assert response["properties"]["results"]["items"]["required"] == list(answer["results"][0])
        assert explain(client, []).json()["results"] == []


@pytest.mark.parametrize(
    ("change", "column", "words"),
    [
        ({"age": "31"}, "age", "finite number"),
        ({"age": True}, "age", "finite number"),
        ({"housing": "boat"}, "housing", "Known values: free, own, rent"),
        ({"housing": 3}, "housing", "such as 'free'"),
        ({"married": "yes"}, "married", "such as False"),
        ({"debt": ...}, "debt", "lacks the column"),
        ({"age": 18, "married": True}, "age, married", "Row 2 breaks the rule"),
    ],
)
def test_an_error_names_the_row_and_the_column(tmp_path, change, column, words):
    with served(xt.save(CASES["shapley"][1](forest()), tmp_path)) as client:
        explain(client, [ROW])
        bad = {name: value for name, value in (ROW | change).items() if value is not ...}
        answer = explain(client, [ROW, ROW | {"debt": 0.5}, bad, ROW])
        (problem,) = answer.json()["detail"]
        assert (answer.status_code, problem["row"], problem["column"]) == (422, 2, column)
        assert words in problem["message"] and "row 2" in problem["message"].lower()


def test_no_malformed_request_gives_a_500(tmp_path):
    frame = FRAME.assign(
        day=pd.date_range("2024-01-01", periods=len(FRAME)), rooms=FRAME["age"] % 3
    )
    frame = frame.assign(
        wait=frame["day"] - frame["day"][0], a=frame["married"] * 1, b=1 - frame["married"]
    )

    def model(table):
        return (
            loan_risk(table)
            + np.exp(table["debt"])
            + table["day"].dt.day.fillna(0)
            + table["rooms"].fillna(0)
        )

    box = xt.wrap(model, frame, categorical=["rooms"], one_hot={"ab": ["a", "b"]})
    good = ROW | {"day": "2024-02-03", "rooms": 1, "wait": "P1D", "a": 0, "b": 1}
    values = [
        "null",
        "true",
        "[]",
        "{}",
        '""',
        '"\\ud800"',
        '"\\u0000"',
        "NaN",
        "-Infinity",
        "1e999",
        "1e308",
        "-1e308",
        "9" * 400,
    ]
    values += [
        "0.5",
        "-1",
        '"now"',
        '"9999-12-31T23:59:59+14:00"',
        '"0001-01-01"',
        '"99999999 days"',
        f'"{"x" * 5000}"',
    ]
    bodies = [
        json.dumps({"rows": [good | {name: "@"}]}).replace('"@"', value)
        for name in good
        for value in values
    ]
    bodies += [
        *values,
        *(f'{{"rows": {value}}}' for value in values),
        *(f'{{"rows": [{value}]}}' for value in values),
    ]
    bodies += ["", "[" * 100_000, '{"rows": [', b"\xff\xfe\x00"]
    xt.save(xt.LogicSHAP(box, frame, background=2, budget=36), tmp_path)
    with served(tmp_path, model) as client, np.errstate(all="ignore"):
        assert explain(client, [good]).status_code == 200
        answers = [client.post("/explain", content=body) for body in bodies]
        assert {answer.status_code for answer in answers} == {200, 422}
        assert all(json.loads(answer.text, parse_constant=pytest.fail) for answer in answers)
        assert [
            client.get(path).status_code for path in ("/drift", "/metrics", "/explain", "/x")
        ] == [
            200,
            200,
            405,
            404,
        ]


def test_limits_on_rows_and_bytes(fast):
    with served(fast, max_rows=2, max_bytes=1000) as client:
        assert [explain(client, [ROW] * count).status_code for count in (2, 3)] == [200, 413]
        for content in (b" " * 1001, iter([b" " * 600] * 2)):
            assert "1,000 bytes" in client.post("/explain", content=content).text
        assert metrics(client)["xai_errors_total", "/explain", "413"] == 3


def test_the_cache_serves_repeated_rows_and_stays_within_its_size(fast):
    many = loans(3000, 5)[0]
    with served(fast, cache_mb=1) as client:
        first = explain(client, ROWS).json()["results"]
        assert explain(client, ROWS.iloc[[2, 0, 0]]).json()["results"] == [
            first[2],
            first[0],
            first[0],
        ]
        assert [metrics(client)[f"xai_cache_{name}_total",] for name in ("hits", "misses")] == [
            3,
            3,
        ]
        for start in range(0, 3000, 1000):
            explain(client, many[start : start + 1000])
        explain(client, ROWS)
        found, weights = (
            metrics(client),
            xt.load(fast).explain(pd.concat([many[2003:], ROWS])).feature_weights[:, 4],
        )
        assert (
            found["xai_cache_misses_total",] == 3006 and 2**19 < found["xai_cache_bytes",] <= 2**20
        )
        assert found["xai_feature_weight_mean", "debt"] == pytest.approx(weights.mean().item())
        assert found["xai_feature_weight_variance", "debt"] == pytest.approx(
            weights.var(correction=0).item()
        )
        assert found["xai_request_latency_seconds_count", "/explain"] == 6


def test_unseen_levels_are_taken_and_forgotten(tmp_path):
    def model(frame):
        return frame["housing"].str.len()

    bundle = open_bundle(xt.save(xt.LogicSHAP(model, FRAME), tmp_path), model, None, {})
    with TestClient(app.app_of(bundle, Serving(), None)) as client:
        assert [
            explain(client, [ROW | {"housing": "x" * n}]).json()["results"][0]["predictions"]
            for n in (7, 9)
        ] == [
            7,
            9,
        ]
    assert bundle.explainer._box.schema.features[2].unseen == {}


SHIFTS = {
    "age": lambda one: one + 12,
    "income": lambda one: one.mask(np.arange(len(one)) % 6 == 0),
    "housing": lambda one: one.mask(np.arange(len(one)) % 5 == 0, "free"),
    "married": lambda one: one | (np.arange(len(one)) % 3 == 0),
    "debt": lambda one: one.mask(np.arange(len(one)) % 25 == 0, 50),
}


def test_a_shift_raises_its_own_column_s_flag_until_it_leaves_the_window(fast):
    with served(fast) as client:
        assert client.get("/drift").json()["drift"] is False
        for seed, (name, shift) in enumerate(SHIFTS.items(), 10):
            traffic = loans(1000, seed)[0]
            explain(client, traffic.assign(**{name: shift(traffic[name])}))
            found = client.get("/drift").json()
            assert found["drifted"] == [name] and metrics(client)["xai_column_drift", name] == 1
            assert found["score"]["drift"] or name != "age"
            explain(client, traffic)
            assert client.get("/drift").json()["drift"] is False


def test_repeated_rows_and_a_model_s_own_training_rows_raise_no_flag(fast, model, tmp_path):
    with served(fast) as client:
        explain(client, loans(60, 3)[0].sample(1000, replace=True, random_state=0))
        assert client.get("/drift").json()["drift"] is False
    with served(xt.save(xt.LogicSHAP(model, loans(1500, 1)[0], background=1), tmp_path)) as client:
        explain(client, loans(400, 3)[0])
        found = client.get("/drift").json()
        assert found["score"]["p_value"] < 1e-3 and found["drift"] is False


def test_health_answers_while_a_request_is_slow_and_a_full_queue_is_refused(tmp_path, monkeypatch):
    entered, free = threading.Event(), threading.Event()

    def model(frame):
        entered.set()
        assert free.wait(60)
        return loan_risk(frame)

    free.set()
    monkeypatch.setattr(app, "MAX_WAITING", 1)
    with (
        served(xt.save(xt.LogicSHAP(model, FRAME), tmp_path), model) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        entered.clear(), free.clear()
        slow = pool.submit(explain, client, ROWS)
        assert entered.wait(60)
        assert [client.get(path).status_code for path in ("/health", "/metrics", "/drift")] == [
            200
        ] * 3
        assert explain(client, ROWS).status_code == 503 and not slow.done()
        free.set()
        assert slow.result().status_code == 200


def test_the_command_serves_many_clients_on_loopback_behind_a_token(fast, capsys):
    code = "import sys; sys.modules['pytorch_lightning'] = None; "
    code += "from xai_torch.apps.cli import main; sys.exit(main())"
    command, rows = [sys.executable, "-c", code, "serve", fast, "--port", "0"], loans(200, 7)[0]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"XAI_TORCH_TOKEN": "s3cret"}
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with (
                httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
                ThreadPoolExecutor(8) as pool,
            ):
                assert client.get("/health").status_code == 200
                for header in (
                    {},
                    {"Authorization": "Bearer s3cre"},
                    {"Authorization": "Bearer é".encode()},
                ):
                    assert {
                        client.get(path, headers=header).status_code
                        for path in ("/schema", "/metrics", "/docs")
                    } == {401}
                client.headers["Authorization"] = "Bearer s3cret"
                answers = list(
                    pool.map(lambda row: explain(client, [row]).json()["results"][0], records(rows))
                )
                assert (
                    sys.platform != "linux" or metrics(client)["process_resident_memory_bytes",] > 0
                )
            assert main(["serve", str(fast), "--port", url.split(":")[-1]]) == 2
        finally:
            server.terminate()
    assert "Cannot listen" in capsys.readouterr().err
    np.testing.assert_allclose(
        [one["feature_weights"] for one in answers], xt.load(fast).explain(rows).feature_weights
    )


def test_a_bundle_without_rows_and_an_empty_token_are_refused(fast, tmp_path, capsys, monkeypatch):
    assert main(["serve", str(xt.save(xt.MetaANOVA(forest(), FRAME), tmp_path))]) == 2
    monkeypatch.setenv("XAI_TORCH_TOKEN", "")
    assert main(["serve", str(fast)]) == 2
    assert ["no single row" in (told := capsys.readouterr().err), "not empty" in told] == [
        True,
        True,
    ]
