"""What a model is for, where it is no plain classifier or regressor, and the words for that."""

import json
import re
from typing import Any, NamedTuple

from xai_torch.models import boosters


class Role(NamedTuple):
    """What the model is called, and its raw output, with `{}` for a class."""

    noun: str = ""
    score: str = ""


# Bundles and checkpoints hold these keys.
ROLES = {
    "": Role(),
    "outliers": Role("an outlier detector", "the anomaly score (higher means {})"),
    "clusters": Role("a clustering"),
    "labels": Role(),
    "density": Role("a density estimator", "the log-density"),
    "ranking": Role("a ranker", "the ranking score"),
    "risk": Role("a survival model", "the risk score"),
    "hazard": Role("a survival model", "the hazard ratio"),
    "log hazard": Role("a survival model", "the log hazard ratio"),
    "survival time": Role("a survival model", "the survival time"),
    "log survival time": Role("a survival model", "the log survival time"),
    "custom loss": Role("a booster with its own loss", "the raw score"),
}
# Their numbers order the rows, and are not on the scale of any label.
ORDERING_ROLES = ("density", "ranking", "risk", "hazard", "log hazard", "log survival time")
# How the objectives of XGBoost, LightGBM and CatBoost begin.
_OBJECTIVES = {
    "ranking": (
        *("rank:", "lambdarank", "rank_xendcg", "YetiRank", "PairLogit", "Query", "Stochastic"),
        *("LambdaMart", "GroupQuantile"),
    ),
    "hazard": ("survival:cox",),
    "log hazard": ("Cox",),
    "survival time": ("survival:aft",),
    "log survival time": ("SurvivalAft",),
    "custom loss": ("custom",),
}


class Template(str):
    """Words with `{}` for a class, which `format` fills with that class's name under `role`."""

    role: str

    def format(self, label: Any) -> str:  # type: ignore[override]
        return super().format(class_name(self.role, label))


def class_name(role: str, label: Any) -> str:
    """A class in words, where its label is a mere number."""
    text = str(label)
    if role == "outliers":
        return {"-1": "outlier", "1": "inlier"}.get(text, text)
    if role in ("clusters", "labels"):
        return re.sub(r"^(not )?(\d+)$", rf"\1{role.removesuffix('s')} \2", text)
    return text


def estimator_type(estimator: Any) -> str | None:
    """What it declares itself to be, in scikit-learn's words, such as `"regressor"`."""
    try:
        kind: str | None = estimator.__sklearn_tags__().estimator_type
    except AttributeError:
        kind = None
    return kind or getattr(estimator, "_estimator_type", None)


def role_of_values(estimator: Any) -> str:
    """That of a pipeline's last estimator, if its `predict` gives numbers."""
    # scikit-survival's boosters say which of the two they predict.
    is_survival = any(kind.__name__ == "SurvivalAnalysisMixin" for kind in type(estimator).__mro__)
    if is_survival:
        return "risk" if getattr(estimator, "_predict_risk_score", True) else "survival time"
    objective = _objective(estimator)
    role = next((role for role, starts in _OBJECTIVES.items() if objective.startswith(starts)), "")
    if role in ("", "custom loss") and type(estimator).__name__.endswith("Ranker"):
        return "ranking"
    return "" if role == "custom loss" and estimator_type(estimator) == "regressor" else role


def _objective(estimator: Any) -> str:
    """A booster's; empty for any other model."""
    library = boosters.library_of(estimator)
    if library == "catboost":
        return boosters.catboost_loss(boosters.booster_of(estimator))
    if library == "xgboost":
        config = json.loads(boosters.booster_of(estimator).save_config())
        return str(config["learner"]["objective"]["name"])
    if library == "lightgbm":
        first_round = boosters.booster_of(estimator).dump_model(num_iteration=1)
        return str(first_round.get("objective", "custom"))
    return ""
