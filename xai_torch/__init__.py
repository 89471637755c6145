"""Explain any model in its user's own column names, with every claim checked.

Only the names in `__all__` are public. They load on first use, so `import xai_torch` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from xai_torch.version import VERSION

if TYPE_CHECKING:
    from xai_torch.abductive.contrast import Contrast as Contrast
    from xai_torch.abductive.explainer import PAXp as PAXp
    from xai_torch.abductive.result import Enumeration as Enumeration
    from xai_torch.abductive.result import Reasons as Reasons
    from xai_torch.anova.corpus import CorpusScreening as CorpusScreening
    from xai_torch.anova.corpus import WordANOVA as WordANOVA
    from xai_torch.anova.explainer import MetaANOVA as MetaANOVA
    from xai_torch.anova.penalty import interaction_strength as interaction_strength
    from xai_torch.anova.screening import Screening as Screening
    from xai_torch.anova.word_surrogate import WordSurrogate as WordSurrogate
    from xai_torch.anova.words import WordScreening as WordScreening
    from xai_torch.apps.callback.hooks import ExplainCallback as ExplainCallback
    from xai_torch.apps.concepts import concept_report as concept_report
    from xai_torch.apps.concepts import intervention_curve as intervention_curve
    from xai_torch.apps.job import explain as explain
    from xai_torch.apps.plotting import plot as plot
    from xai_torch.apps.report import Report as Report
    from xai_torch.apps.text import explain_text as explain_text
    from xai_torch.calibration.fast import FastCalibratedExplainer as FastCalibratedExplainer
    from xai_torch.calibration.local import CalibratedExplainer as CalibratedExplainer
    from xai_torch.calibration.modules import ConformalPredictiveSystem as ConformalPredictiveSystem
    from xai_torch.calibration.modules import VennAbers as VennAbers
    from xai_torch.calibration.reliability import Reliability as Reliability
    from xai_torch.calibration.results import Alternatives as Alternatives
    from xai_torch.calibration.results import CalibratedExplanation as CalibratedExplanation
    from xai_torch.core.explanation import Explanation as Explanation
    from xai_torch.core.game import Game as Game
    from xai_torch.core.players import Players as Players
    from xai_torch.data.schema import Schema as Schema
    from xai_torch.distributions.base import Distribution as Distribution
    from xai_torch.errors import InputError as InputError
    from xai_torch.errors import ModelError as ModelError
    from xai_torch.evaluation.concept_report import ConceptReport as ConceptReport
    from xai_torch.evaluation.curves import faithfulness as faithfulness
    from xai_torch.evaluation.interventions import InterventionCurve as InterventionCurve
    from xai_torch.evaluation.result import Faithfulness as Faithfulness
    from xai_torch.io.bundles.explainers import load as load
    from xai_torch.io.bundles.explainers import save as save
    from xai_torch.models.box import BlackBox as BlackBox
    from xai_torch.models.concepts import ConceptBottleneck as ConceptBottleneck
    from xai_torch.models.concepts import ConceptEmbedding as ConceptEmbedding
    from xai_torch.models.wrapping import wrap as wrap
    from xai_torch.nim.module import NIM as NIM
    from xai_torch.nim.result import TermContributions as TermContributions
    from xai_torch.rules.language import Rules as Rules
    from xai_torch.rules.models import RuleList as RuleList
    from xai_torch.rules.models import RuleSet as RuleSet
    from xai_torch.rules.suggestions import suggest_rules as suggest_rules
    from xai_torch.shapley.explainer import LogicSHAP as LogicSHAP
    from xai_torch.shapley.gradients import IntegratedGradients as IntegratedGradients
    from xai_torch.shapley.interactions import Interactions as Interactions
    from xai_torch.shapley.result import Attribution as Attribution
    from xai_torch.shapley.result import Comparison as Comparison
    from xai_torch.shapley.tokens import TokenAttribution as TokenAttribution
    from xai_torch.verification.decision import SameDecision as SameDecision

__version__ = VERSION

_HOMES = {
    "Alternatives": "calibration.results",
    "Attribution": "shapley.result",
    "BlackBox": "models.box",
    "CalibratedExplainer": "calibration.local",
    "CalibratedExplanation": "calibration.results",
    "Comparison": "shapley.result",
    "ConceptBottleneck": "models.concepts",
    "ConceptEmbedding": "models.concepts",
    "ConceptReport": "evaluation.concept_report",
    "ConformalPredictiveSystem": "calibration.modules",
    "Contrast": "abductive.contrast",
    "CorpusScreening": "anova.corpus",
    "Distribution": "distributions.base",
    "Enumeration": "abductive.result",
    "ExplainCallback": "apps.callback.hooks",
    "Explanation": "core.explanation",
    "Faithfulness": "evaluation.result",
    "FastCalibratedExplainer": "calibration.fast",
    "Game": "core.game",
    "InputError": "errors",
    "IntegratedGradients": "shapley.gradients",
    "Interactions": "shapley.interactions",
    "InterventionCurve": "evaluation.interventions",
    "LogicSHAP": "shapley.explainer",
    "MetaANOVA": "anova.explainer",
    "ModelError": "errors",
    "NIM": "nim.module",
    "PAXp": "abductive.explainer",
    "Players": "core.players",
    "Reasons": "abductive.result",
    "Reliability": "calibration.reliability",
    "Report": "apps.report",
    "RuleList": "rules.models",
    "RuleSet": "rules.models",
    "Rules": "rules.language",
    "SameDecision": "verification.decision",
    "Schema": "data.schema",
    "Screening": "anova.screening",
    "TermContributions": "nim.result",
    "VennAbers": "calibration.modules",
    "TokenAttribution": "shapley.tokens",
    "WordANOVA": "anova.corpus",
    "WordScreening": "anova.words",
    "WordSurrogate": "anova.word_surrogate",
    "concept_report": "apps.concepts",
    "explain": "apps.job",
    "explain_text": "apps.text",
    "faithfulness": "evaluation.curves",
    "interaction_strength": "anova.penalty",
    "intervention_curve": "apps.concepts",
    "load": "io.bundles.explainers",
    "plot": "apps.plotting",
    "save": "io.bundles.explainers",
    "suggest_rules": "rules.suggestions",
    "wrap": "models.wrapping",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'xai_torch' has no attribute {name!r}")
    return getattr(import_module(f"xai_torch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
