import copy

import numpy as np
import pytest
import torch
from crepes import ConformalPredictiveSystem as Crepes
from venn_abers import VennAbers as PeerVennAbers

import xai_torch as xt
from tests.oracles.calibration import top_label, venn_abers
from tests.samples import exact, golden
from xai_torch.calibration.conformal import (
    Context,
    Residuals,
    ThresholdCalibrator,
    halves,
    interval_ranks,
    rows_needed,
)
from xai_torch.calibration.venn_abers import StepTables, fitted_steps

pytestmark = pytest.mark.filterwarnings("ignore:With only", "ignore:A .* interval needs")


def queries(kind):
    return [
        (case, query)
        for case in golden("calibration")
        if case["kind"] == kind
        for query in case["queries"]
    ]


def tensor(values):
    return torch.tensor(exact(values), dtype=torch.float64)


def assert_equal(actual, query, keys):
    np.testing.assert_allclose(
        actual, [exact(query["expect"][key]) for key in keys], atol=1e-12, rtol=0
    )


@pytest.mark.parametrize(("case", "query"), queries("venn_abers"))
def test_golden_venn_abers(case, query):
    scores, labels, score = (
        tensor(case["scores"]),
        torch.tensor(case["labels"]),
        tensor([[query["score"]]]),
    )
    copies = query.get("copies", 1)
    copied = StepTables(
        [fitted_steps(scores.repeat(copies), labels.repeat(copies), query.get("test_weight", 1))]
    )(score)[0, 0]
    assert_equal(copied, query, ["p0", "p", "p1"])
    public = xt.VennAbers(scores, labels)(score[0])
    if copies == 1:
        assert_equal(torch.cat(public), query, ["p0", "p", "p1"])
    else:
        point = public.point
        assert_equal(point - copied, query, ["weight_high", "weight", "weight_low"])


@pytest.mark.parametrize(("case", "query"), queries("cps"))
def test_golden_predictive_systems(case, query):
    confidence = round(exact(query["hi"]) - exact(query["lo"]), 12)
    residuals = tensor(case["alphas"]) * exact(query.get("sigma", "1"))
    for copies in (1, 4, 5):
        offsets = Residuals(residuals.expand(copies, -1), Context.plain(residuals), 1).offsets(
            confidence
        )
        assert_equal(offsets[0] + exact(query["y_hat"]), query, ["low", "median", "high"])
    system = xt.ConformalPredictiveSystem(exact(case["alphas"]), difficulty=[1] * len(residuals))
    found = system([exact(query["y_hat"])], confidence, difficulty=[exact(query.get("sigma", "1"))])
    assert_equal(torch.cat(found), query, ["low", "median", "high"])
    assert_equal(interval_ranks(len(residuals), confidence), query, ["rank_low", "rank_high"])


@pytest.mark.parametrize(("case", "query"), queries("threshold"))
def test_golden_thresholded_regression(case, query):
    predictions, y = tensor(["0"] * 4 + case["va_y_hat"]), tensor(case["alphas"] + case["va_y"])
    raw, threshold, first = tensor([[query["y_hat"]]]), exact(query["t"]), torch.arange(8) < 4
    # With a second, empty group the residuals are kept, and with one they are folded into the
    # tables.
    for groups in (1, 2):
        calibrator = ThresholdCalibrator(
            [predictions[None]], y, threshold, first, Context.plain(y), groups, 0
        )
        assert_equal(
            calibrator(raw, torch.tensor([0]), Context.plain(raw))[0, 0], query, ["p0", "p", "p1"]
        )
    assert_equal(xt.ConformalPredictiveSystem(y[:4]).cdf(raw, threshold), query, ["cdf"])


def test_tables_equal_isotonic_regression_refitted_for_each_score():
    random = np.random.default_rng(0)
    for _ in range(40):
        count, weight = random.integers(1, 80), int(random.integers(1, 4))
        scores = random.integers(random.integers(1, 30), size=count) * 1.0
        labels = random.random(count) < random.choice(
            [scores / 30, 1 - scores / 30, scores * 0, scores * 0 + 1]
        )
        asked = random.integers(-2, 62, 12) / 2
        tables = StepTables(
            [fitted_steps(torch.from_numpy(scores), torch.from_numpy(labels), weight)]
        )
        expected = [venn_abers(scores, labels, score, weight) for score in asked]
        np.testing.assert_allclose(
            tables(torch.from_numpy(asked)[:, None])[:, 0], expected, atol=1e-12
        )


def test_rows_needed_is_where_the_interval_turns_finite():
    assert [rows_needed(confidence) for confidence in (0.8, 0.9, 0.95, 0.99)] == [9, 19, 39, 199]
    assert (interval_ranks(19, 0.9), interval_ranks(18, 0.9)) == ((1, 19), (0, 19))


@pytest.mark.parametrize("decimals", [1, 2, 9])
def test_probabilities_equal_those_of_venn_abers(decimals):
    scores, asked = np.random.default_rng(decimals).random((2, 300)).round(decimals)
    labels = 1 * (np.random.default_rng(0).random(300) < scores**2)
    peer = PeerVennAbers()
    peer.fit(np.c_[1 - scores, scores], labels)
    points, ends = peer.predict_proba(np.c_[1 - asked, asked])
    low, point, high = xt.VennAbers(np.c_[1 - scores, scores], labels)(np.c_[1 - asked, asked])
    np.testing.assert_allclose(point, points, atol=1e-12)
    np.testing.assert_allclose(np.c_[low[:, 1], high[:, 1]], ends, atol=1e-12)


@pytest.mark.parametrize("logits", [False, True])
def test_of_several_classes_the_top_one_is_calibrated_and_the_others_share_the_rest(logits):
    random = np.random.default_rng(0)
    raw = torch.from_numpy(random.normal(size=(90, 4)) * 2)
    labels, shares = (
        (raw.numpy() + random.gumbel(size=(90, 4))).argmax(1)[:60],
        raw.softmax(1).numpy(),
    )
    scores = raw if logits else shares
    found = xt.VennAbers(scores[:60], np.array(list("abcd"))[labels], classes=list("abcd"))(
        scores[60:]
    )
    expected = [top_label(shares[:60], labels, row) for row in shares[60:]]
    np.testing.assert_allclose(torch.stack(found, -1), expected, atol=1e-12)
    np.testing.assert_allclose(found.point.sum(1), 1)


def test_a_certain_model_leaves_the_rest_to_the_other_classes_alike():
    certain = np.eye(3)[np.arange(60) % 3]
    labels = np.where(np.arange(60) < 48, certain.argmax(1), (certain.argmax(1) + 1) % 3)
    np.testing.assert_allclose(
        xt.VennAbers(certain, labels)(certain[:1]).point, [[49 / 62, 6.5 / 62, 6.5 / 62]]
    )


def test_a_state_with_a_table_for_each_class_is_read_at_the_top_class():
    random = np.random.default_rng(0)
    shares, labels = random.dirichlet([1, 1, 1], 70), random.integers(3, size=60)
    module = xt.VennAbers(shares[:60], labels)
    columns = [
        fitted_steps(torch.from_numpy(shares[:60, c]), torch.from_numpy(labels == c), 1)
        for c in range(3)
    ]
    state = module.state_dict() | StepTables(columns).state_dict(prefix="calibrator.tables.")
    del state["_extra_state"]["top_label"]
    with pytest.warns(UserWarning, match="Build the VennAbers again"):
        module.load_state_dict(state)
    for row, point in zip(shares[60:], module(shares[60:]).point, strict=True):
        top = row.argmax()
        assert point[top] == pytest.approx(venn_abers(shares[:60, top], labels == top, row[top])[1])
        assert point.sum() == pytest.approx(1)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("normalised", [False, True])
def test_intervals_equal_those_of_crepes(normalised, grouped):
    random = np.random.default_rng(0)
    residuals, predictions = random.normal(size=(2, 402)).round(1)
    difficulty = random.choice([0.5, 1, 2], (2, 402)) if normalised else [None] * 2
    groups = random.choice(3, (2, 402), p=[0.2, 0.3, 0.5]) if grouped else [None] * 2
    system = xt.ConformalPredictiveSystem(residuals, difficulty=difficulty[0], groups=groups[0])
    peer = Crepes().fit(residuals, sigmas=difficulty[0], bins=groups[0])
    asked = {"lower_percentiles": [12.5, 50], "higher_percentiles": [50, 87.5]}
    theirs = peer.predict(predictions, sigmas=difficulty[1], bins=groups[1], **asked)
    found = system(predictions, 0.75, difficulty=difficulty[1], groups=groups[1])
    np.testing.assert_allclose(
        found, [theirs[:, 0], theirs[:, 1:3].mean(1), theirs[:, 3]], atol=1e-12
    )


@pytest.mark.parametrize("group_count", [1, 3])
def test_thresholds_agree_with_a_naive_loop_and_are_cached(group_count, monkeypatch):
    random = np.random.default_rng(0)
    predictions, residuals = random.integers(-5, 6, (2, 120)) * 1.0
    difficulty, groups = random.choice([0.5, 1, 2], 120), random.integers(group_count, size=120)
    system = xt.ConformalPredictiveSystem(
        residuals, difficulty=difficulty, groups=groups, predictions=predictions
    )
    first = halves(system.group, 0).numpy()

    def score(i, t):
        scaled = (residuals / difficulty)[first & (groups == groups[i])]
        return (1 + (predictions[i] + difficulty[i] * scaled <= t).sum()) / (len(scaled) + 1)

    for t in (-3, 0, 2.5, 0):
        scores = np.array([score(i, t) for i in range(120)])
        expected = [
            venn_abers(scores[~first], (predictions + residuals <= t)[~first], score)
            for score in scores[:30]
        ]
        found = system.probability(
            predictions[:30], t, difficulty=difficulty[:30], groups=groups[:30]
        )
        np.testing.assert_allclose(torch.stack(found, 1), expected, atol=1e-12)
        if t == 2.5:
            monkeypatch.setattr(ThresholdCalibrator, "__init__", None)


def test_they_are_modules_that_can_be_copied_saved_and_used_in_training(tmp_path):
    scores = torch.linspace(-2, 2, 50, requires_grad=True)
    modules = (
        xt.VennAbers(scores, scores.sin() > 0.3),
        xt.ConformalPredictiveSystem(scores.sin(), predictions=scores),
    )
    for module in modules:
        torch.save(module, tmp_path / "module.pt")
        for twin in (copy.deepcopy(module), torch.load(tmp_path / "module.pt", weights_only=False)):
            twin.load_state_dict(module.state_dict())
            torch.testing.assert_close(twin(scores), module(scores))
        assert not any(buffer.requires_grad for buffer in module.buffers())
        assert module(scores[:0]).point.shape == (0,)


SCORES, LABELS = np.linspace(0, 1, 40), np.arange(40) % 2
GROUPED = xt.ConformalPredictiveSystem(SCORES, groups=["north", "south"] * 20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xt.VennAbers(SCORES, LABELS * 0), "All of `labels` is of one class"),
        (lambda: xt.VennAbers([0.5], [1]), "at least 2 rows"),
        (lambda: xt.VennAbers(np.r_[SCORES[1:], np.nan], LABELS), "`scores` has NaN in row 39"),
        (lambda: xt.VennAbers(SCORES, LABELS)([0.1, np.nan]), "`scores` has NaN in row 1"),
        (
            lambda: xt.VennAbers(SCORES, LABELS)(np.ones((3, 2))),
            "2 columns, but those of the calibration rows had 1",
        ),
        (lambda: xt.VennAbers(np.c_[SCORES, 1 - SCORES], LABELS)([[2, -1]]), "Are these logits"),
        (lambda: GROUPED.cdf([1], "a", groups=["north"]), "`threshold` must be numbers"),
        (lambda: xt.VennAbers(SCORES, LABELS[1:]), "needs a label for each"),
        (lambda: xt.VennAbers(SCORES, LABELS + 1), "has 2, but the model's classes are 0, 1"),
        (lambda: xt.ConformalPredictiveSystem([]), "`residuals` is empty"),
        (lambda: xt.ConformalPredictiveSystem([1, np.nan]), "`residuals` has NaN in row 1"),
        (
            lambda: xt.ConformalPredictiveSystem(SCORES, difficulty=SCORES),
            "`difficulty` has 0 in row 0",
        ),
        (
            lambda: GROUPED([1, 2], groups=["north", "east"]),
            "Row 1 is in the group 'east'.*'north', 'south'",
        ),
        (lambda: GROUPED([1, 2]), "`groups` must be given for both"),
        (lambda: GROUPED([1, 2], groups=["north"]), "one entry for each of 2 rows"),
        (lambda: GROUPED.probability([1], 0.5, groups=["north"]), "Pass predictions="),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(xt.InputError, match=message):
        call()


def test_too_few_rows_are_warned_of():
    with pytest.warns(UserWarning, match=r"needs 39 calibration rows in a group.*'north' \(20\)"):
        assert GROUPED([1], 0.95, groups=["north"]).high == np.inf
    with pytest.warns(UserWarning, match="With only 10 calibration rows"):
        xt.VennAbers(SCORES[:10], LABELS[:10])


def test_a_state_replaces_tables_of_any_size_and_their_groups(tmp_path):
    other = xt.ConformalPredictiveSystem(100 * SCORES[:30], groups=["south", "west", "north"] * 10)
    pairs = (
        (GROUPED, other, {"groups": ["north"]}),
        (xt.VennAbers(SCORES, SCORES > 0.3), xt.VennAbers(SCORES, LABELS), {}),
    )
    for source, target, options in pairs:
        torch.save(torch.nn.Sequential(source).state_dict(), tmp_path / "state.pt")
        torch.nn.Sequential(target).half().load_state_dict(torch.load(tmp_path / "state.pt"))
        torch.testing.assert_close(
            target([0.5], **options), source([0.5], **options), atol=0, rtol=0
        )
    with pytest.raises(xt.InputError, match="for other scores"):
        xt.VennAbers(np.c_[SCORES, -SCORES], LABELS).load_state_dict(source.state_dict())


def test_ties_survive_float32_and_rounding():
    tenths = np.arange(400) % 11 / 10
    labels = np.random.default_rng(0).random(400) < tenths
    for fitted, asked in (
        (tenths, torch.tensor(tenths).float()),
        (tenths.astype(np.float32), tenths),
    ):
        torch.testing.assert_close(
            xt.VennAbers(fitted, labels)(asked), xt.VennAbers(tenths, labels)(tenths)
        )
    assert xt.ConformalPredictiveSystem([3 - 4.3]).cdf([11.3], torch.tensor(10)) == 1
