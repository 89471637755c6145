"""Defaults for images and for models that cost much to call."""

import math
import re

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import xai_torch as xt
from tests.costs import long

RESNET_FLOPS, RESNET_CALLS = 3.93e9, 320
PATCHES = xt.Players.patches(2)


class Counting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.sizes = model, []

    def forward(self, x):
        self.sizes.append(len(x))
        return self.model(x)


def costly(model, data, **options):
    """A quick model that passes for a ResNet-18, and the list of its batches' sizes."""
    counting = Counting(model)
    box = xt.wrap(counting, data, **options)
    box.core.flops = RESNET_FLOPS
    counting.sizes.clear()
    return box, counting.sizes


@pytest.fixture(scope="module")
def digits():
    """A small net, and 8 × 8 images with their labels."""
    torch.manual_seed(0)
    found = load_digits()
    images, labels = torch.tensor(found.images[:, None] / 16).float(), torch.tensor(found.target)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net.eval(), images, labels


@torch.no_grad()
def real_precision(net, rows, reasons, images):
    kept = reasons.to_input().bool()
    masked = torch.where(kept[:, None], rows[:, None], images)
    decisions = net(masked.flatten(0, 1)).argmax(1).view(len(rows), -1)
    return (decisions == net(rows).argmax(1)[:, None]).double().mean(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1, 0]


def test_operations_are_counted_as_torch_counts_them_and_for_an_lstm_too():
    net = nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.Flatten(), nn.Linear(6 * 36, 2))
    images = torch.rand(3, 4, 8, 8)
    with FlopCounterMode(display=False) as counter:
        net(images[:1])
    assert xt.wrap(net, images).core.flops == counter.get_total_flops()
    weights = 4 * 5 * (3 + 5 + 2)
    assert xt.wrap(Recurrent(), torch.rand(3, 7, 3)).core.flops == 2 * 7 * weights


def test_a_reason_among_pixels_holds_on_real_digits(digits):
    net, images, _ = digits
    reasons = xt.PAXp(net, images, output="logit").explain(images[:3])
    assert (real_precision(net, images[:3], reasons, images) >= reasons.precision).all()
    on_noise = xt.PAXp(net, images, distribution="marginals", output="logit").explain(images[:3])
    assert real_precision(net, images[:3], on_noise, images).min() < 0.95


@pytest.mark.parametrize("count", [1797, 20])
def test_a_costly_models_reasons_hold_and_take_few_calls(digits, count):
    net, images, _ = digits
    data, rows = images[:count], images[100:112]
    box, sizes = costly(net, data, output="logit")
    paxp = xt.PAXp(box, data, players=PATCHES)
    reasons = paxp.explain(rows)
    assert sum(sizes) < 1.5 * RESNET_CALLS * len(rows)
    real = real_precision(net, rows, reasons, data)
    assert (reasons.precision >= 0.95).all() and (real >= reasons.precision).all()
    assert reasons.mask.sum(1).double().mean() < 0.8 * 16
    if count == 20:
        assert reasons.exact.all() and torch.equal(real, reasons.precision)
        assert torch.equal(paxp.precision(rows, reasons.mask), real)
    assert torch.equal(paxp.explain(rows[5:6]).mask, reasons.mask[5:6])


def test_with_a_baseline_no_player_of_a_costly_reason_can_go(digits):
    net, images, _ = digits
    box, _ = costly(net, images, output="logit")
    paxp = xt.PAXp(box, images, players=PATCHES, baseline=0)
    reasons = paxp.explain(images[:4])
    assert set(reasons.minimality) == {"local"}
    assert real_precision(net, images[:4], reasons, images[:1] * 0).tolist() == [1] * 4
    for j in range(16):
        less = reasons.mask & (torch.arange(16) != j)
        assert torch.equal(paxp.precision(images[:4], less) == 0, reasons.mask[:, j])


@pytest.mark.parametrize("baseline", [long(None), 0])
def test_a_costly_models_shapley_values_have_honest_errors(digits, baseline):
    net, images, _ = digits
    data, rows = images[:12], images[100:110]
    players = xt.Players.mask(torch.arange(64).view(8, 8) * 11 // 64)
    options = {"players": players, "baseline": baseline}
    exact = xt.LogicSHAP(net, data, output="logit", **options).explain(rows)
    assert exact.exact
    box, sizes = costly(net, data, output="logit")
    runs = [
        xt.LogicSHAP(box, data, random_state=seed, **options).explain(rows) for seed in range(8)
    ]
    assert sum(sizes) < 1.05 * RESNET_CALLS * 8 * len(rows) and max(sizes) <= 4
    errors = torch.stack([run.values - exact.values for run in runs])
    stderr = torch.stack([run.stderr for run in runs])
    assert 0.9 < (errors.abs() < 2 * stderr).double().mean() < 0.995
    assert errors.mean(0).norm() < 1.5 * errors.norm() / 8
    torch.testing.assert_close(runs[0].base_values, exact.base_values, rtol=1e-4, atol=1e-5)


def test_a_curve_in_the_number_of_players_costs_a_costly_model_little_error():
    def model(x):
        return (x.flatten(1).mean(1) - 0.8).mul(12).sigmoid()

    images = torch.ones(2, 1, 7, 7)
    values = xt.LogicSHAP(costly(model, images, output="value")[0], images, baseline=0)
    found = values.explain(images[:1]).values
    assert (found / found.mean() - 1).abs().max() < 0.15


def test_an_images_terms_rest_on_whole_real_inputs():
    """The pixels of a real input are equal, and the model misbehaves where three differ."""

    def model(x):
        x = x.flatten(1)
        is_collage = (x[:, 0] != x[:, 1]) & (x[:, 1] != x[:, 2]) & (x[:, 0] != x[:, 2])
        return 3 * x[:, 0] * x[:, 3] + x[:, 1] + 100 * is_collage

    images = torch.randn(200, 1, 1, 1).expand(-1, 1, 2, 2)
    screening = xt.MetaANOVA(model, images, output="value").screen()
    assert [term for term in screening.terms if len(term) > 1] == [
        ("pixel (row 0, column 0)", "pixel (row 1, column 1)")
    ]


def test_independent_pixels_get_their_shares_of_the_variance():
    images = torch.randn(4000, 1, 2, 2)
    anova = xt.MetaANOVA(lambda x: x[:, 0, 0].prod(1) + x[:, 0, 1, 0], images, samples=20_000)
    first, second, third = anova.screen().terms[:3]
    scores = anova.score([first, third, first + second])
    torch.testing.assert_close(scores, torch.full_like(scores, 0.5), atol=0.05, rtol=0)


def test_pixels_that_matter_only_a_little_each_are_kept():
    images = torch.randn(50, 1, 1, 1).expand(-1, 1, 8, 8)
    anova = xt.MetaANOVA(lambda x: x[:, 0, :6].sum((1, 2)), images, max_order=1, samples=50)
    assert len(anova.screen().terms) == 48


def test_a_costly_screening_is_bounded_and_finds_the_strongest_pair():
    def model(x):
        x = x.flatten(1)
        return 6 * x[:, 3] * x[:, 12] + x.sum(1)

    images = torch.randn(100, 1, 4, 4)
    box, sizes = costly(model, images, output="value")
    terms = xt.MetaANOVA(box, images).screen().terms
    assert ("pixel (row 0, column 3)", "pixel (row 3, column 0)") in terms
    assert sum(sizes) < 10 * RESNET_CALLS


def test_a_report_on_a_costly_model_has_three_local_parts_from_few_calls(digits):
    net, images, labels = digits
    box, sizes = costly(net, images[:50], output="logit")
    calibration = images[200:300], labels[200:300]
    options = {"rows": images[60:61], "calibration": calibration, "check_labels": False}
    report = xt.explain(box, images[:50], players=PATCHES, **options)
    assert sum(sizes) < 4 * RESNET_CALLS
    assert report.screening is None and "too costly" in str(report)
    torch.testing.assert_close(report.interactions.values.sum(2), report.shapley.values)
    assert report.calibrated.feature_weights.shape == (1, 16)
    assert real_precision(net, images[60:61], report.reasons, images[:50]) >= 0.95


def test_a_report_by_superpixels_passes_its_checks(digits):
    net, images, _ = digits
    players = xt.Players.superpixels(5)
    report = xt.explain(net, images[:60], rows=images[70:72], players=players, output="logit")
    assert all(check.passed for check in report._findings.checks)
    assert (real_precision(net, images[70:72], report.reasons, images[:60]) >= 0.95).all()
    assert not torch.equal(*(torch.tensor(row.players.ids) for row in report.interactions))


def test_one_image_alone_is_explained_against_its_blur(digits):
    net, images, _ = digits
    report = xt.explain(net, images[:1], players=PATCHES, methods=["shapley"], output="logit")
    assert report.shapley.values.abs().sum() > 0 and "blurred" in str(report.shapley)


@pytest.mark.parametrize("method", [xt.LogicSHAP, xt.PAXp])
def test_an_explainer_refuses_to_mask_an_image_with_itself(digits, method):
    net, images, _ = digits
    explainer = method(net, images[:1], players=PATCHES, output="logit")
    with pytest.raises(ValueError, match="only the explained input"):
        explainer.explain(images[:1])
    assert len(explainer.explain(images[1:2])) == 1


def failed_checks(report):
    return [check.finding for check in report._findings.checks if not check.passed]


@pytest.mark.parametrize("count", [6, 59])
def test_a_reason_names_its_real_inputs_and_says_if_they_are_too_few(digits, count):
    net, images, _ = digits
    options = {"rows": images[100:101], "players": PATCHES, "methods": ["reasons"]}
    report = xt.explain(net, images[:count], output="logit", **options)
    assert f"completed from one of the data's {count} " in str(report.reasons[0])
    assert ("takes at least 59" in str(report.reasons[0])) == (count == 6)
    assert len(failed_checks(report)) == (count == 6)


@pytest.mark.parametrize("is_varied", [True, False])
def test_a_report_tries_reasons_on_held_out_images(digits, is_varied):
    net, images, labels = digits
    data = images[:1000] if is_varied else images[:1000][labels[:1000] == labels[1001]]
    rows, held_out = images[1001:1002], images[1200:]
    options = {"players": PATCHES, "methods": ["reasons"], "output": "logit"}
    report = xt.explain(net, data, rows=rows, calibration=(held_out, labels[1200:]), **options)
    held = round(float(real_precision(net, rows, report.reasons, held_out)) * len(held_out))
    (check,) = [one for one in report._findings.checks if "held-out images" in one.finding]
    assert f"held for {held} of {len(held_out)}" in check.finding
    assert check.passed == is_varied


def test_a_costly_report_explains_logits_and_fails_values_that_are_noise(digits):
    net, images, _ = digits
    options = {"rows": images[100:101], "players": PATCHES, "methods": ["shapley"]}
    report = xt.explain(costly(net, images, output="logit")[0], images, **options)
    assert report.shapley.scale == "raw" and not failed_checks(report)
    assert xt.explain(net, images, output="logit", **options).shapley.scale == "probability"

    def erratic(x):
        return (1000 * x.sum((1, 2, 3))).sin()

    report = xt.explain(costly(erratic, images, output="value")[0], images, **options)
    assert "mostly noise" in failed_checks(report)[0]


def test_a_heat_map_leaves_blank_what_is_within_its_error(digits):
    net, images, _ = digits
    box, _ = costly(net, images, output="logit")
    values = xt.LogicSHAP(box, images, players=PATCHES).explain(images[:1])
    is_sure = values.values.abs() >= 2 * values.stderr
    assert 0 < is_sure.sum() < 16
    drawn = xt.plot(values).axes[0].images[-1].get_array()
    torch.testing.assert_close(torch.tensor(drawn[::2, ::2]).view(1, 16), values.values * is_sure)


def test_many_large_images_are_sampled_and_keep_their_numbers(monkeypatch):
    monkeypatch.setattr("xai_torch.data.conversion._MOST_CELLS", 10 * 3 * 28 * 28)
    images = torch.arange(40.0).view(-1, 1, 1, 1).expand(-1, 3, 28, 28)
    players = xt.Players.patches(14)
    model = lambda x: x.mean((1, 2, 3))  # noqa: E731
    report = xt.explain(model, images, players=players, methods=["shapley"], output="value")
    assert "40 images of 3 × 28 × 28, of which a random 10 stand for all" in str(report)
    assert all(math.isclose(row.name, row.prediction, abs_tol=1e-3) for row in report)


def test_a_patch_that_equals_the_baseline_gets_exactly_nothing(digits):
    net, images, _ = digits
    rows = images[:3].clone()
    rows[..., :2] = 0
    is_blank = rows.view(3, 4, 2, 4, 2).sum((2, 4)).view(3, 16) == 0
    found = xt.LogicSHAP(net, images, players=PATCHES, baseline=0, budget=200).interactions(rows)
    values = found.attribution
    assert not found.values[is_blank].any() and not values.values[is_blank].any()
    assert values.values[~is_blank].all() and not values.residual.any()
    torch.testing.assert_close(found.values.sum(2), values.values)


@pytest.mark.long
def test_a_report_s_failed_check_of_errors_names_sure_regions_and_a_budget_that_passes(digits):
    net, images, _ = digits
    box, _ = costly(net, images, output="logit")
    options = {"rows": images[:1], "methods": ["shapley"]}
    failed = xt.explain(box, images, **options)._findings.checks[-1]
    assert not failed.passed and "In this image, " in failed.doubt
    budget = int(re.search(r"budget=(\d+)", failed.finding)[1])
    assert "Caution" not in str(xt.explain(box, images, budget=budget, **options))


@pytest.mark.long
def test_a_small_net_s_many_pixels_get_small_and_honest_errors(digits):
    net, images, _ = digits
    framed = nn.functional.pad(images, [5] * 4)
    box, _ = costly(lambda x: net(x[..., 5:-5, 5:-5]), framed, output="logit")
    box.core.flops = RESNET_FLOPS / 700
    report = xt.explain(box, framed, rows=framed[:4], methods=["shapley"])
    assert "standard errors are up to" in report._findings.checks[-1].finding
    assert "Caution" not in str(report)
    values, errors = (
        part.view(4, 18, 18) for part in (report.shapley.values, report.shapley.stderr)
    )
    assert not values[:, :5].any(), "the frame is the same in every image"
    full = xt.LogicSHAP(net, images, output="logit", scale="probability").explain(images[:4])
    distance = (values[:, 5:-5, 5:-5].flatten(1) - full.values).abs()
    stderr = errors[:, 5:-5, 5:-5].flatten(1).hypot(full.stderr)
    assert (distance <= 2 * stderr).double().mean() > 0.88
    assert distance.norm() < 1.25 * stderr.norm()
