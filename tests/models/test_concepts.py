import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import xai_torch as xt
from tests.explainers import assert_same

NAMES = ["red wing", "beak", "tail"]
IMAGES = torch.rand(80, 3, 4, 5, generator=torch.Generator().manual_seed(0))
LABELS = (IMAGES[:, 0, 0, 0] > 0.5).long().numpy()


@pytest.fixture
def model():
    torch.manual_seed(0)
    encoder = nn.Sequential(
        nn.Flatten(), nn.Dropout(0.5), nn.Linear(60, 3), nn.BatchNorm1d(3, eps=0.01), nn.Tanh()
    )
    return xt.ConceptBottleneck(
        encoder, nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), NAMES
    )


def test_every_method_explains_the_head_on_the_encoder_s_outputs(model, method):
    result, table = (
        method.build(model, IMAGES, LABELS).explain(IMAGES[:3]),
        model.concept_table(IMAGES),
    )
    assert model.encoder.training and model.encoder[3].num_batches_tracked == 0
    assert result.feature_names == NAMES
    assert_same(result, method.build(model.head, table, LABELS).explain(table[:3]))


def test_images_and_concepts_come_in_any_form(model):
    box, values = xt.wrap(model, IMAGES, output="logit"), model.eval().encoder(IMAGES).detach()
    table = model.concept_table(DataLoader(TensorDataset(IMAGES, torch.tensor(LABELS)), 7))
    for given in (
        IMAGES,
        IMAGES.double().numpy(),
        table,
        table[NAMES[::-1]],
        values,
        values.numpy(),
    ):
        for wrapped in (box, xt.wrap(model, given, output="logit")):
            np.testing.assert_allclose(
                wrapped.predict_proba(given), model(IMAGES).softmax(1).detach(), atol=1e-6
            )


def test_a_table_that_the_encoder_takes_is_its_input():
    model, x = xt.ConceptBottleneck(nn.Linear(3, 3), nn.Linear(3, 1), NAMES), IMAGES[:, :, 0, 0]
    np.testing.assert_allclose(xt.wrap(model, x).predict(x), model(x)[:, 0].detach(), atol=1e-6)


def test_a_report_obeys_rules_on_concepts_and_reads_each_image_once(model):
    read = []
    model.encoder.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0])))
    rules = ["beak > 0 -> `red wing` > tail - 0.3", "known(beak) -> known(tail)"]
    report = xt.explain(
        model,
        IMAGES[:50],
        calibration=(IMAGES[50:], LABELS[50:]),
        rules=rules,
        methods=["reasons", "shapley", "calibration"],
    )
    assert sum(read) == len(IMAGES) and "red wing" in str(report)


def test_a_rebuilt_bottleneck_makes_no_row_that_breaks_a_rule(model):
    def impossible(rows):
        return rows[(rows[:, 1] > 0) & (rows[:, 0] <= rows[:, 2] - 0.3)]

    sent, real = [], torch.tensor(model.concept_table(IMAGES).to_numpy())
    shap = xt.LogicSHAP(model, IMAGES, rules="beak > 0 -> `red wing` > tail - 0.3")
    rows = IMAGES[real[:, 1] < 0][:5]
    # The hook is a change of the model, which is then wrapped again.
    model.head.register_forward_pre_hook(lambda _, inputs: sent.append(inputs[0]))
    shap.explain(rows)
    # As at first, `wrap` tries it on rows of the data, whatever the rules say of those.
    tried = impossible(torch.cat(sent))
    assert len(tried) and (tried[:, None] == real).all(2).any(1).all()
    sent.clear()
    shap.explain(rows)
    assert not len(impossible(torch.cat(sent)))


def test_gradients_reach_the_encoder_and_the_pixels(model):
    images = IMAGES[:2].clone().requires_grad_()
    total = xt.LogicSHAP(model, IMAGES).explain(images, differentiable=True).values.sum()
    wanted = [images, model.encoder[2].weight]
    torch.testing.assert_close(
        *(torch.autograd.grad(value, wanted) for value in (total, model.eval()(images)[:, 1].sum()))
    )


def test_a_plot_shows_the_image_beside_the_contributions(model):
    row, pixels = (
        xt.LogicSHAP(model, IMAGES).explain(IMAGES[:2]),
        IMAGES[0].permute(1, 2, 0).numpy(),
    )
    for image in (
        IMAGES[0],
        IMAGES[:1],
        pixels,
        IMAGES[0] * 4 - 2,
        Image.fromarray((pixels * 255).astype(np.uint8)),
    ):
        picture, bars = xt.plot(row[0], image=image).axes
        np.testing.assert_allclose(picture.images[0].get_array(), pixels, atol=0.05)
        assert {label.get_text().split(" = ")[0] for label in bars.get_yticklabels()} == set(NAMES)
    for result, image, message in [
        (row, IMAGES[0], "one row"),
        (row[0], IMAGES, "one picture"),
        (row[0], "a.png", "one picture"),
    ]:
        with pytest.raises(xt.InputError, match=message):
            xt.plot(result, image=image)


def test_the_page_shows_each_explained_image(model, tmp_path):
    report = xt.explain(model, IMAGES, methods=["shapley"], output="logit")
    assert all(torch.equal(row.image, IMAGES[row.name]) for row in report)
    assert report.save(tmp_path).read_text().count("<image") >= len(report) == 5


def test_an_embedding_is_one_player(tmp_path):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Flatten(), xt.ConceptEmbedding(60, 3, 4))
    model = xt.ConceptBottleneck(encoder, nn.Sequential(nn.Flatten(), nn.Linear(12, 1)), NAMES)
    embeddings, table = encoder(IMAGES).detach(), model.concept_table(IMAGES)
    weights = model.head[1].weight.detach().view(3, 4)
    expected = ((embeddings[:2] - embeddings.mean(0)) * weights).sum(2)
    explainer = xt.LogicSHAP(model, IMAGES, background=80)
    loaded = xt.load(xt.save(explainer, tmp_path), model)
    assert table.columns[5] == "beak[1]"
    for one in (explainer, loaded, xt.LogicSHAP(model, table, background=80)):
        for rows in (IMAGES[:2], table[:2]):
            result = one.explain(rows)
            assert result.feature_names == NAMES
            np.testing.assert_allclose(result.values, expected, atol=1e-6)


def test_its_encoder_is_a_layer_like_any_other(model):
    plain = nn.Sequential(model.encoder, model.head)
    boxes = xt.wrap(model, IMAGES, layer="encoder"), xt.wrap(plain, IMAGES, layer="0")
    values = [xt.LogicSHAP(box, IMAGES).explain(IMAGES[:2]).values for box in boxes]
    torch.testing.assert_close(*values, atol=1e-6, rtol=0)
    assert len(xt.wrap(model, IMAGES, layer="head.1").schema.names) == 8


def test_mistakes_are_named(model):
    with pytest.raises(xt.ModelError, match="2 concepts are named"):
        xt.wrap(xt.ConceptBottleneck(model.encoder, model.head, NAMES[:2]), IMAGES)
    with pytest.raises(xt.ModelError, match=r"shape \[80, 3, 4, 2\]"):
        xt.wrap(model, IMAGES[..., :2])
    with pytest.raises(xt.InputError, match="lacks these concepts: 'tail'"):
        xt.wrap(model, model.concept_table(IMAGES)[NAMES[:2]])
    for names in ("beak", [], ["beak", "beak"]):
        with pytest.raises(xt.InputError, match=r"concepts|more than once"):
            xt.ConceptBottleneck(model.encoder, model.head, names)


def test_it_is_never_explained_in_pixels(model):
    expected = xt.interaction_strength(model.head, model.eval().encoder(IMAGES), [(0, 1)])
    for variant in (model, torch.compile(model, backend="eager")):
        torch.testing.assert_close(xt.interaction_strength(variant, IMAGES, [(0, 1)]), expected)
        assert xt.wrap(variant, IMAGES).schema.names == NAMES
