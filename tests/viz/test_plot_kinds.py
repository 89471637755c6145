"""Dependence and cohort plots, the user's own axes, and names in any script."""

import io
import warnings
from functools import cache

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

import xai_torch as xt
from xai_torch.viz import fonts
from xai_torch.wording import plus_minus

RANDOM = np.random.default_rng(0)
# matplotlib cannot parse this as a formula.
ODD = "$x^$"
X = pd.DataFrame(
    {
        "age": np.where(RANDOM.random(120) < 0.1, np.nan, RANDOM.uniform(20, 70, 120).round(1)),
        ODD: RANDOM.choice(["_own", "rent"], 120),
        "debt": RANDOM.random(120),
        "noise": RANDOM.random(120),
    }
)


def model(frame):
    return (frame["age"].fillna(0) * (frame[ODD] == "rent") + 9 * frame["debt"]).to_numpy(float)


@cache
def values():
    return xt.LogicSHAP(model, X, background=8).explain(X)


def texts(figure):
    figure.savefig(io.BytesIO())
    return [text.get_text() for text in figure.findobj(Text)]


def test_a_dependence_plot_has_each_row_and_finds_the_interaction():
    (axes,) = xt.plot(values(), kind="dependence", feature="age").axes
    dots, is_known = axes.collections[0].get_offsets(), X["age"].notna()
    np.testing.assert_allclose(dots[:, 1], values().values[:, 0], atol=1e-4)
    np.testing.assert_allclose(dots[is_known, 0], X["age"][is_known])
    assert (dots[~is_known, 0] > X["age"].max()).all()
    assert axes.get_xticklabels()[-1].get_text() == "missing"
    legend = axes.get_legend()
    assert legend.get_title().get_text() == ODD
    for text, mark in zip(legend.get_texts(), legend.legend_handles, strict=True):
        colours = axes.collections[0].get_facecolors()[X[ODD] == text.get_text()]
        assert len(colours) and (colours == mpl.colors.to_rgba(mark.get_color())).all()


def test_an_additive_feature_gets_no_colours_and_an_unused_one_lies_flat():
    debt, noise = xt.plot(values(), feature=["debt", "noise"]).axes
    assert debt.get_legend() is None and not debt.child_axes
    assert not noise.collections[0].get_offsets()[:, 1].any()


def test_a_group_is_drawn_along_the_column_that_tells_most():
    grouped = xt.LogicSHAP(model, X, players={"g": ["noise", "debt"]}, background=2).explain(X)
    assert xt.plot(grouped, feature="g").axes[0].get_xlabel() == "debt"
    dots = xt.plot(grouped, feature="noise").axes[0].collections[0].get_offsets()
    expected = grouped.values[:, grouped.feature_names.index("g")]
    np.testing.assert_allclose(dots, np.c_[X["noise"], expected], atol=1e-4)


@pytest.mark.parametrize(
    ("cohorts", "labels"),
    [
        (ODD, X[ODD]),
        ("debt", pd.qcut(X["debt"], 4)),
        (X["age"].isna().to_numpy(), X["age"].isna()),
        (X[ODD].where(X["debt"] < 0.8), X[ODD].where(X["debt"] < 0.8, "z")),
    ],
)
def test_a_cohort_s_bars_are_its_means(cohorts, labels):
    (axes,) = xt.plot(values(), kind="cohorts", cohorts=cohorts).axes
    means = pd.DataFrame(values().values.numpy(), columns=list(X)).groupby(labels).mean()
    order = [label.get_text() for label in axes.get_yticklabels()]
    np.testing.assert_allclose([bars.datavalues for bars in axes.containers], means[order])


def test_a_report_draws_its_own_cohorts():
    report = xt.explain(model, X, output="value", methods=["shapley"], cohorts=[ODD])
    (axes,) = xt.plot(report, kind="cohorts").axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [
        f"{level} (n = {(X[ODD] == level).sum()})" for level in ("_own", "rent")
    ]
    line = [label.get_text() for label in axes.get_yticklabels()].index(ODD)
    own, rent = (bars.datavalues[line] for bars in axes.containers)
    assert own < 0 < rent


@pytest.mark.parametrize("kind", ["bar", "waterfall", "beeswarm", "dependence", "cohorts"])
def test_in_the_user_s_axes_names_stay_text_and_nothing_else_changes(kind):
    figure, before = Figure(), dict(mpl.rcParams)
    mine, other = figure.subplots(1, 2)
    other.set_title("$y$")
    options = {"dependence": {"feature": ODD}, "cohorts": {"cohorts": ODD}}.get(kind, {})
    result = values()[0] if kind == "waterfall" else values()
    assert xt.plot(result, kind=kind, ax=mine, **options) is figure
    shown = " ".join(texts(figure))
    assert ODD in shown and ("_own" in shown or kind in ("bar", "waterfall"))
    assert other.title.get_parse_math() and not other.has_data() and dict(mpl.rcParams) == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"feature": "height"}, "'height', which is no column"),
        ({"by": "height"}, "`by` names"),
        ({"cohorts": [1, 2]}, "each of the 120 rows"),
        ({"kind": "bar", "cohorts": "age"}, 'goes with kind="cohorts"'),
    ],
)
def test_a_wrong_argument_is_named(options, words):
    with pytest.raises(xt.InputError, match=words):
        xt.plot(values(), **options)


@pytest.mark.parametrize("is_listed", [True, False])
def test_letters_come_from_a_font_that_has_them(tmp_path, monkeypatch, is_listed):
    # A letter that no real font has.
    letter, path = "\U0003134a", str(tmp_path / "own.ttf")
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((0, 700))
    pen.lineTo((700, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "shape"], pen.glyph())
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(letter): "shape"})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (800, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Own", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    manager = font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", list(manager.ttflist))
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [path])
    if is_listed:
        manager.addfont(path)
    fonts._fonts_with.cache_clear()
    frame, count = X[["debt"]].set_axis([letter], axis=1), len(manager.ttflist)
    result = xt.LogicSHAP(lambda rows: rows[letter].to_numpy(), frame).explain(frame[:3])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for axes in (None, Figure().add_subplot()):
            assert letter in texts(xt.plot(result, ax=axes))
    assert len(manager.ttflist) == count
    fonts._fonts_with.cache_clear()


def test_an_error_that_rounds_to_nothing_is_left_out():
    assert list(map(plus_minus, ["0.0", "0.0%", "0.1", "100"])) == ["", "", "± 0.1", "± 100"]


def test_a_beeswarm_does_not_paint_a_constant_as_missing():
    table = pd.DataFrame({"a": [1.0, 2, 3, 4], "b": [0.0, 1, 5, 5]})
    explainer = xt.LogicSHAP(lambda t: t["a"] + t["b"], table, output="value")
    dots = xt.plot(explainer.explain(table[2:]), kind="beeswarm").axes[0].collections[0]
    assert sorted(np.ma.filled(dots.get_array(), -1)) == [0, 0.5, 0.5, 1]


def test_a_figure_shows_itself_in_a_notebook_and_a_matrix_keeps_its_labels_inside():
    names = ["hr", "workingday", "temperature outside", "yr", "rain"]
    table = pd.DataFrame(RANDOM.random((20, 5)), columns=names)
    shap = xt.LogicSHAP(lambda t: t["hr"] * t["rain"], table, output="value")
    figure = xt.plot(shap.interactions(table[:2]), kind="interactions")
    assert figure._repr_png_().startswith(b"\x89PNG")
    drawn = figure.get_tightbbox()
    assert (drawn.min >= 0).all() and (drawn.max <= figure.get_size_inches()).all()
