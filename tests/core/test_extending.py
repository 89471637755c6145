"""A new kind of player and a new distribution, from public classes alone, in every method."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import xai_torch as xt
from tests.costs import brief_training
from tests.explainers import METHODS, assert_same
from tests.samples import loans, net, on_raw_frame


class Quadrants(xt.Players):
    names = ("top left", "top right", "bottom left", "bottom right")

    def assign(self, shape):
        height, width = shape[-2:]
        is_low = torch.arange(height)[:, None] >= height // 2
        return 2 * is_low + (torch.arange(width) >= width // 2)


class Static(xt.Distribution):
    """Uniform noise in [-1, 1]."""

    def sample(self, x, mask, generator):
        return 2 * torch.rand(x.shape, generator=generator) - 1


def logit(images):
    """Reads one pixel of each quadrant but the last."""
    a, b, c = images[:, 0, 0, 0], images[:, 0, 1, 3], images[:, 0, 3, 0]
    return 3 * a * b + c


RANDOM = np.random.default_rng(0)
IMAGES = torch.from_numpy(RANDOM.uniform(-1, 1, (400, 1, 4, 4))).float()
LABELS = RANDOM.random(400) < logit(IMAGES).sigmoid().numpy()
ROW = torch.zeros(1, 1, 4, 4)
ROW[0, 0, 0, 0], ROW[0, 0, 1, 3], ROW[0, 0, 3, 0] = 0.8, 0.9, 0.3
SHARED = {"players": Quadrants(), "distribution": Static(), "output": "logit"}


def test_shapley_values_split_the_product_between_its_two_quadrants():
    result = xt.LogicSHAP(logit, IMAGES, background=4000, **SHARED).explain(ROW)
    assert result.feature_names == list(Quadrants.names)
    np.testing.assert_allclose(result.values[0], [1.08, 1.08, 0.3, 0], atol=0.05)
    assert result.values[0, 3].abs() < 1e-12
    heat = result.to_input()
    assert heat.shape == ROW.shape
    assert torch.equal(heat[0, 0, ::2, ::2].flatten(), result.values[0])


def test_the_two_quadrants_of_the_product_are_a_sufficient_reason():
    # They give 2.16, which the third cannot undo. Either alone leaves the sign to chance.
    reasons = xt.PAXp(logit, IMAGES, delta=0.9, **SHARED).explain(ROW)
    assert reasons.mask[0].tolist() == [True, True, False, False]


def test_screening_finds_the_product_with_its_share_of_the_variance():
    anova = xt.MetaANOVA(logit, IMAGES, samples=4000, **SHARED)
    pair = ("top left", "top right")
    assert [term for term in anova.screen().terms if len(term) > 1] == [pair]
    # The variances are 9 / 9 and 1 / 3.
    np.testing.assert_allclose(anova.score([pair, ("bottom left",)]), [0.75, 0.25], atol=0.08)


def test_calibrated_weights_are_the_change_when_a_quadrant_is_noise():
    result = xt.CalibratedExplainer(logit, IMAGES, LABELS, **SHARED).explain(ROW)
    calibrator = xt.VennAbers(logit(IMAGES), LABELS)
    noise = torch.linspace(-1, 1, 201)
    without = [3 * noise * 0.9 + 0.3, 3 * 0.8 * noise + 0.3, 2.16 + noise, logit(ROW)]
    expected = [calibrator(logit(ROW)).point[0] - calibrator(one).point.mean() for one in without]
    np.testing.assert_allclose(result.feature_weights[0], expected, atol=0.1)
    fast = xt.FastCalibratedExplainer(logit, IMAGES, LABELS, **SHARED).explain(IMAGES)
    sizes = fast.feature_weights.abs().mean(0)
    assert sizes[:2].min() > sizes[2] > sizes[3] == 0


def test_a_used_explainer_with_a_blurred_baseline_can_be_pickled():
    options = {"players": xt.Players.mask(torch.arange(4) // 2), "baseline": "blur"}
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 1))
    explainer = xt.CalibratedExplainer(model, IMAGES, LABELS, output="logit", **options)
    result = explainer.explain(ROW)
    assert_same(pickle.loads(pickle.dumps(explainer)).explain(ROW), result)
    with pytest.raises(xt.InputError, match="regions of an image or a sequence have none"):
        explainer.alternatives(ROW)


def test_a_result_is_indexed_by_a_mask_or_a_list(method):
    data = IMAGES[:60, 0, 0]
    explainer = method.build(net(4, 3), data, np.arange(60) % 3, output="logit")
    result = explainer.explain(data[:5])
    is_odd = np.arange(5) % 2 == 1
    for index in ([1, 3], [-4, -2], is_odd, torch.from_numpy(is_odd), torch.tensor([1, 3])):
        assert_same(result[index], result[1::2])
    assert_same(result[np.int64(2)], result[2])
    assert_same(result[::-2], result[[4, 2, 0]])
    assert len(result[[]]) == 0
    for index in ([5], is_odd[:4], [0.5], "a"):
        with pytest.raises(IndexError):
            result[index]


@pytest.mark.parametrize("name", ["shapley", "calibrated", "factual", "fast"])
def test_each_row_may_have_its_own_class_as_target(name):
    data, y = IMAGES[:60, 0, 0], np.array(["a", "b", "c"])[np.arange(60) % 3]
    box = xt.wrap(net(4, 3), data, classes=["a", "b", "c"])
    result = METHODS[name].build(box, data, y).explain(data[:3], target=["c", "a", "c"])
    for target, rows in (("a", [1]), ("c", [0, 2])):
        expected = METHODS[name].build(box, data, y, target=target).explain(data[rows])
        assert_same(result[rows], expected)
    with pytest.raises(xt.InputError, match="one for each of the 3 rows"):
        METHODS[name].build(box, data, y).explain(data[:3], target=["c", "a"])


@brief_training()
@pytest.mark.parametrize("baseline", [None, "mean"])
@pytest.mark.long
def test_a_report_of_groups_passes_its_checks_and_scores_the_data_once(baseline, tmp_path):
    # More rows than the overall charts explain, or their sample would look like the table.
    (X, y), calibration = loans(500), loans(200, 1)
    box, sizes = xt.wrap(on_raw_frame(LogisticRegression(), X, y), X), []
    box.core.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape))
    players = {"person": ["age", "housing"]}
    report = xt.explain(box, X, calibration=calibration, players=players, baseline=baseline)
    for part in (report.reasons, report.contrast, report.shapley, report.calibrated):
        assert part.feature_names == xt.Game(box, players).players.names
    assert "Caution" not in str(report) and not report.skipped
    assert sizes.count(X.shape) == 1
    assert "person (age = " in report.save(tmp_path).read_text()


def test_a_report_of_a_large_image_explains_its_regions(tmp_path):
    images = IMAGES[:80].repeat_interleave(12, 2).repeat_interleave(12, 3)
    report = xt.explain(
        lambda x: logit(x[..., ::12, ::12]),
        images[:40],
        rows=images[:1],
        calibration=(images[40:], LABELS[40:80]),
        players=Quadrants(),
        baseline=0,
        output="logit",
        scale="raw",
    )
    a, b, c = IMAGES[0, 0, 0, 0], IMAGES[0, 0, 1, 3], IMAGES[0, 0, 3, 0]
    expected = [1.5 * a * b, 1.5 * a * b, c, 0]
    np.testing.assert_allclose(report.shapley.values[0], expected, atol=1e-6)
    assert list(report.skipped) == ["surrogate"] and "Caution" not in str(report)
    assert "top left" in report.save(tmp_path).read_text()
