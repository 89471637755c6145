"""What a reader of reasons and contrasts must be told."""

from xai_torch.abductive.engines import Engines
from xai_torch.errors import listing
from xai_torch.models.box import BlackBox
from xai_torch.models.trees import TreeEnsemble
from xai_torch.verification.ensemble import MAX_LEAVES

_OPEN_ENDS = "A range's open end stops at the data's."
_AVERAGE = (
    "A reason has two shares: among rows drawn within all of its ranges, and among the data's own rows that meet it. "
    "Both are averages, so a few rows that meet it may get another outcome."
)
_DOMAIN = (
    "each category's levels, each number's range in the data widened to include the row (whole numbers if it holds "
    "only those), and a missing value where the data or the row has one"
)
_DRAWN = {
    "marginals": "from its own distribution in the data",
    "uniform": "uniformly over its levels, or between its least and greatest value in the data",
    "weights": "by the weights given for it, or else from its own distribution in the data",
}


def on_reasons(engines: Engines, distribution: str) -> tuple[str, ...]:
    ruled = " Rows that break a rule do not count." * bool(engines.rules)
    if engines.delta == 1:
        return (f"The proof covers {_DOMAIN}.{ruled}",)
    core = engines.goal.box.core
    is_tree = isinstance(core, TreeEnsemble) and len(core.roots) == 1
    inexact = "The rules relate features to each other, or tie very many together, so the precision is sampled."
    drawn = f"Each feature outside a reason is drawn on its own, {_DRAWN[distribution]}.{ruled}"
    return drawn, *[inexact] * (is_tree and engines.samples)


def on_ranges(delta: float) -> tuple[str, ...]:
    return (_OPEN_ENDS if delta == 1 else f"{_AVERAGE} {_OPEN_ENDS}",)


def on_contrasts(fixed: list[str]) -> tuple[str, ...]:
    note = "A contrast says what the model would answer, not what a change would cause. It stays in the data's range."
    return note, *[f"No contrast changes {listing(fixed)}."] * bool(fixed)


def why_no_proof(box: BlackBox) -> str:
    if isinstance(box.core, TreeEnsemble):
        return f"Proofs take ensembles of up to {MAX_LEAVES:,} leaves, and {box.name} has more."
    cause = "runs on the host" if box.on_host else "is not one of those"
    return f"Proofs need trees, or scikit-learn's linear models or naive Bayes, and {box.name} {cause}."
