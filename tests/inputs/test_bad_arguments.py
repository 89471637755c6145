"""Nonsense in any argument of any public call raises no TypeError, IndexError or the like."""

import inspect
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import xai_torch as xt
from tests.text.models import Planted, word_pieces

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.integers(0, 4, (40, 3)) / 2, columns=list("abc"))
Y = (X.a + RANDOM.random(40) > 1.2).to_numpy(int)
ROWS, IMAGES = torch.tensor(X.to_numpy()).float(), torch.rand(12, 1, 2, 2)
CONCEPTS, TEXTS = torch.tensor([[0, 1], [1, 0], [1, 1]] * 4), ["not bad", "good film", "bad plot"]
NONSENSE = [None, True, 0, -1, 7, 1.5, np.nan, "", "?", object(), lambda *_: None]
NONSENSE += [[], ["?"], [7], [None], [[]], [[7]], [[1], [1, 2]], [{"a": 1}], ("?", "?"), {"a"}]
NONSENSE += [{}, {"?": 7}, {"a": None}, (X, None), (None, Y), X[:0], X[[]], X.a, np.zeros(3)]
NONSENSE += [np.zeros((2, 5)), np.full((2, 3), "?"), torch.zeros(3), torch.zeros(2, 3, 2)]


@cache
def made():
    model = DecisionTreeClassifier(max_depth=2).fit(X, Y)
    box, net = xt.wrap(model, X), nn.Linear(3, 1)
    paxp, shap = xt.PAXp(box, X), xt.LogicSHAP(box, X)
    anova = xt.MetaANOVA(box, X, samples=50)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    bottleneck = xt.ConceptBottleneck(encoder, nn.Linear(2, 2), ["round", "red"])
    reader = {"model": Planted(), "tokenizer": word_pieces()}
    words = xt.WordANOVA(**reader, sentences=TEXTS * 4, min_count=2)
    return SimpleNamespace(**locals())


def calls():
    """Each call's name, and a function that gives it with arguments that work."""
    row, terms = {"rows": X[:1]}, {"terms": [["a"]]}

    def data(m):
        return {"model": m.box, "data": X}

    def labelled(m):
        return {"model": m.box, "X_cal": X, "y_cal": Y}

    def concepts(m):
        labels = CONCEPTS[:, 0]
        given = {"images": IMAGES, "concepts": CONCEPTS, "labels": labels, "output": "logit"}
        return {"model": m.bottleneck, **given}

    def explaining(kind, **given):
        """Some arguments are first read by `explain`."""
        call = lambda **options: kind(**options).explain(X[:1])  # noqa: E731
        call.__signature__ = inspect.signature(kind)
        return call, given

    def saved(m):
        xt.save(m.shap, "bundle")
        return {"folder": "bundle"}

    def calibrated(m):
        return xt.CalibratedExplainer(**labelled(m))

    def fast(m):
        return xt.FastCalibratedExplainer(**labelled(m))

    def system():
        return xt.ConformalPredictiveSystem(X.a)

    def nim():
        return xt.NIM(xt.Schema.infer(X), [["a"]])

    return {
        "wrap": lambda m: (xt.wrap, {"model": m.model, "data": X}),
        "wrap a module": lambda m: (xt.wrap, {"model": nn.Linear(3, 2), "data": ROWS}),
        "wrap a function": lambda m: (xt.wrap, {"model": lambda t: t["a"], "data": X}),
        "BlackBox.predict": lambda m: (m.box.predict, {"table": X}),
        "BlackBox.forward": lambda m: (m.box.forward, {"rows": ROWS}),
        "Schema.infer": lambda m: (xt.Schema.infer, {"data": X}),
        "Schema.decode": lambda m: (m.box.schema.decode, {"rows": ROWS}),
        "explain": lambda m: (xt.explain, data(m) | row | {"methods": ["shapley"]}),
        "Report.save": lambda m: (
            xt.explain(**data(m), rows=X[:0], methods=["shapley"]).save,
            {"folder": "out"},
        ),
        "LogicSHAP": lambda m: explaining(xt.LogicSHAP, **data(m)),
        "LogicSHAP.explain": lambda m: (m.shap.explain, row),
        "LogicSHAP.interactions": lambda m: (m.shap.interactions, row),
        "LogicSHAP.robustness": lambda m: (m.shap.robustness, row),
        "LogicSHAP.two_stage": lambda m: (m.shap.two_stage, row),
        "LogicSHAP.check_ends": lambda m: (m.shap.check_ends, row),
        "Attribution.recovery": lambda m: (m.shap.explain(X[:1]).recovery, {"truth": [[1, 0, 0]]}),
        "IntegratedGradients": lambda m: explaining(xt.IntegratedGradients, model=m.net, data=X),
        "PAXp": lambda m: explaining(xt.PAXp, **data(m)),
        "PAXp.explain": lambda m: (m.paxp.explain, row),
        "PAXp.contrast": lambda m: (m.paxp.contrast, row),
        "PAXp.enumerate": lambda m: (m.paxp.enumerate, {"row": X[:1]}),
        "PAXp.precision": lambda m: (m.paxp.precision, row | {"mask": [[True] * 3]}),
        "PAXp.widen": lambda m: (m.paxp.widen, {"reasons": m.paxp.explain(X[:1])}),
        "PAXp.summary": lambda m: (m.paxp.summary, {"reasons": m.paxp.explain(X[:1]), "draws": 9}),
        "Contrast.option": lambda m: (m.paxp.contrast(X[:1]).option, {"number": 0}),
        "CalibratedExplainer": lambda m: explaining(xt.CalibratedExplainer, **labelled(m)),
        "CalibratedExplainer of values": lambda m: explaining(
            xt.CalibratedExplainer,
            model=m.net,
            X_cal=X[:30],
            y_cal=X.a[:30],
            task="regression",
            difficulty=None,
        ),
        "CalibratedExplainer.explain": lambda m: (calibrated(m).explain, row),
        "CalibratedExplainer.reliability": lambda m: (
            calibrated(m).reliability,
            {"X": X[:30], "y": Y[:30]},
        ),
        "FastCalibratedExplainer": lambda m: explaining(xt.FastCalibratedExplainer, **labelled(m)),
        "FastCalibratedExplainer.agreement": lambda m: (fast(m).agreement, row),
        "FastCalibratedExplainer.tune": lambda m: (
            xt.FastCalibratedExplainer.tune,
            labelled(m) | {"perturbation_factor": 1, "noise_type": "uniform", "severity": 0.5},
        ),
        "VennAbers": lambda m: (xt.VennAbers, {"scores": X.a, "labels": Y}),
        "VennAbers.forward": lambda m: (xt.VennAbers(X.a, Y).forward, {"scores": X.a}),
        "ConformalPredictiveSystem": lambda m: (xt.ConformalPredictiveSystem, {"residuals": X.a}),
        "ConformalPredictiveSystem.forward": lambda m: (system().forward, {"predictions": X.a}),
        "ConformalPredictiveSystem.cdf": lambda m: (
            system().cdf,
            {"predictions": X.a, "threshold": 1},
        ),
        "MetaANOVA": lambda m: (xt.MetaANOVA, data(m) | {"samples": 50}),
        "MetaANOVA.score": lambda m: (m.anova.score, terms),
        "MetaANOVA.stderr": lambda m: (m.anova.stderr, terms),
        "MetaANOVA.stability": lambda m: (m.anova.stability, {"runs": 2}),
        "MetaANOVA.fit": lambda m: (m.anova.fit, terms | {"steps": 1}),
        "NIM": lambda m: (xt.NIM, terms | {"schema": m.box.schema}),
        "NIM.explain": lambda m: (m.anova.fit([["a"]], steps=1).explain, {"table": X}),
        "NIM.forward": lambda m: (nim().forward, {"rows": ROWS}),
        "NIM.prune": lambda m: (m.anova.fit([["a"]], steps=1).prune, {"steps": 1}),
        "interaction_strength": lambda m: (
            xt.interaction_strength,
            {"model": m.net, "batch": ROWS, "terms": [[0, 1]]},
        ),
        "faithfulness": lambda m: (xt.faithfulness, data(m) | row | {"values": ROWS[:1]}),
        "Game": lambda m: (xt.Game, data(m)),
        "Game.outputs": lambda m: (
            xt.Game(**data(m)).outputs,
            {"x": X[:1], "masks": torch.ones(1, 3, dtype=torch.bool)},
        ),
        "SameDecision": lambda m: (xt.SameDecision, {"box": m.box}),
        "Players.mask": lambda m: (xt.Players.mask, {"ids": [0, 0, 1]}),
        "Players.axis": lambda m: (xt.Players.axis, {"dim": 1}),
        "Players.patches": lambda m: (xt.Players.patches, {"size": 1}),
        "Players.superpixels": lambda m: (xt.Players.superpixels, {"count": 4}),
        "Rules": lambda m: (xt.Rules, {}),
        "Rules.parse": lambda m: (xt.Rules.parse, {"text": "a >= 0"}),
        "Rules.from_cnf": lambda m: (xt.Rules.from_cnf, {"clauses": [[1, -2]]}),
        "suggest_rules": lambda m: (xt.suggest_rules, {"data": X}),
        "plot": lambda m: (xt.plot, {"result": m.shap.explain(X[:1])}),
        "save": lambda m: (xt.save, {"explainer": m.shap, "folder": "bundle"}),
        "load": lambda m: (xt.load, saved(m)),
        "ConceptBottleneck": lambda m: (
            xt.ConceptBottleneck,
            {"encoder": m.encoder, "head": m.net, "concepts": ["x", "y"]},
        ),
        "ConceptBottleneck.concept_table": lambda m: (
            m.bottleneck.concept_table,
            {"images": IMAGES},
        ),
        "ConceptEmbedding": lambda m: (xt.ConceptEmbedding, {"features": 2, "concepts": 2}),
        "concept_report": lambda m: (xt.concept_report, concepts(m)),
        "intervention_curve": lambda m: (xt.intervention_curve, concepts(m)),
        "explain_text": lambda m: (xt.explain_text, m.reader | {"sentence": TEXTS[0]}),
        "WordANOVA": lambda m: (xt.WordANOVA, m.reader | {"sentences": TEXTS, "min_count": 1}),
        "WordANOVA.fit": lambda m: (m.words.fit, {}),
        "WordSurrogate.predict": lambda m: (m.words.fit().predict, {"sentences": TEXTS}),
        "ExplainCallback": lambda m: (xt.ExplainCallback, {"data": ROWS}),
    }


QUICK = ("Rules.from_cnf",)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in calls()],
)
@pytest.mark.filterwarnings("ignore")
def test_nonsense_raises_no_raw_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call, working = calls()[name](made())
    call(**working)
    raw = []
    for parameter in inspect.signature(call).parameters.values():
        for value in () if parameter.kind is parameter.VAR_KEYWORD else NONSENSE:
            if value is parameter.default:
                continue
            try:
                with suppress(xt.InputError, RuntimeError, OSError):
                    call(**working | {parameter.name: value})
            except Exception as error:
                # NumPy and torch refuse an array for a flag in clear words, but no ragged list.
                if not isinstance(error, ValueError) or "inhomogeneous" in str(error):
                    raw.append(f"{parameter.name}={value!r:.30}: {error!r}")
    pyplot.close("all")
    assert not raw, "\n".join(raw)


@pytest.mark.parametrize("index", [5, "a", 1.5, None, [[0]]])
def test_a_row_that_a_result_lacks_is_named(index):
    report = xt.explain(made().box, X, rows=X[:2], methods=["shapley"])
    for result in (report, report.shapley):
        with pytest.raises(xt.InputError, match="row") as caught:
            result[index]
        assert isinstance(caught.value, IndexError)


RAGGED = {
    "data": lambda m, ragged: xt.wrap(m.model, ragged),
    "rows": lambda m, ragged: m.shap.explain(ragged),
    "index": lambda m, ragged: m.shap.explain(X[:2])[ragged],
    "baseline": lambda m, ragged: xt.LogicSHAP(m.box, X, baseline=ragged),
    "players": lambda m, ragged: xt.LogicSHAP(m.box, X, players=xt.Players.mask(ragged)),
    "labels": lambda m, ragged: xt.CalibratedExplainer(m.box, X[:2], ragged),
    "labels of a net": lambda m, ragged: xt.CalibratedExplainer(nn.Linear(3, 2), X[:2], ragged),
}


@pytest.mark.parametrize("call", RAGGED.values(), ids=RAGGED)
def test_a_ragged_list_is_named_as_the_cause(call):
    with pytest.raises(xt.InputError, match=r"ragged: entry 0 .* \[3\], and entry 1 has \[2\]"):
        call(made(), [[1.0, 0.0, 1.0], [1.0, 0.0]])
    with pytest.raises(xt.InputError, match="one shape"):
        call(made(), [np.ones((2, 3)), np.ones((2, 2))])
