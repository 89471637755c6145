"""`PAXp`: probabilistic abductive explanations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.errors import InputError, require_choice, require_count, require_number
from xai_torch.models.box import encode
from xai_torch.models.cache import Cached
from xai_torch.models.leaves import Leaves, leaves_of
from xai_torch.models.outputs import Readout
from xai_torch.models.probes import spread_rows
from xai_torch.models.trees import TreeEnsemble
from xai_torch.models.wrapping import box_for
from xai_torch.progress import progress_bar
from xai_torch.reasons import sampled
from xai_torch.reasons.result import Reasons
from xai_torch.reasons.tree import TreeReasons
from xai_torch.rules.language import RulesLike, value_rules_only
from xai_torch.rules.values import ValueRules
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.sampling.marginals import Marginals, Uniform
from xai_torch.tables.layouts import Table

MAX_SAMPLED_DELTA = 0.9999
_TOLERANCE_ROWS = 50_000
_DISTRIBUTIONS = {
    "marginals": (Marginals, "from its own distribution in the data"),
    "uniform": (Uniform, "uniformly over its levels, or between its least and greatest value in the data"),
}


class PAXp:
    """Finds a few features whose values alone give the model's decision with probability `delta`.

    On one tree the probability is exact. On any other model, and under rules, sampling certifies it.

    Args:
        data: Gives the distribution that the other features are drawn from.
        delta: The probability to reach. 1 asks for a proof, which needs one tree.
        distribution: `"marginals"` or `"uniform"`.
        rules: Rules on values. Draws that break them do not count.
        confidence: The chance that all that is claimed for a sampled reason is true.
        tolerance: How far a regressor's prediction may move; by default a quarter of its standard deviation.
        target: A regressor's output. A classifier's predicted class is always the one explained.
    """

    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        delta: float = 0.95,
        distribution: str = "marginals",
        rules: RulesLike = None,
        search: str = "local",
        confidence: float = 0.95,
        tolerance: float | None = None,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        require_number("delta", delta, "(0, 1]")
        require_number("confidence", confidence, "(0, 1)")
        require_choice("distribution", distribution, list(_DISTRIBUTIONS))
        require_choice("search", search, ["local"])
        require_count("random_state", random_state, 0)
        self._box = box = box_for(model, data, output)
        if tolerance is None:
            box.outputs.require_known_kind()
        elif box.classes is not None:
            raise InputError("`tolerance` is for regressors. A classifier's reason keeps its class.")
        else:
            require_number("tolerance", tolerance, "[0, inf)")
        self._output = Readout(box.outputs, target, scale).index or 0
        self._delta, self._confidence, self._distribution = float(delta), confidence, distribution
        self._seed, self._progress = random_state, progress

        self._rules = ValueRules(value_rules_only(rules, "PAXp"), box.schema)
        rows = encode(box, data)
        self._marginals = _DISTRIBUTIONS[distribution][0](box.schema, rows)
        typical = spread_rows(self._rules.possible_rows(rows, "data")[0], _TOLERANCE_ROWS)
        self._tolerance = Cached(box, lambda: self._default_tolerance(typical) if tolerance is None else tolerance)
        self._tree = None
        if isinstance(box.core, TreeEnsemble) and len(box.core.roots) == 1 and not self._rules:
            leaves = leaves_of(box.core)
            self._tree = TreeReasons(leaves, self._marginals, lambda rows: self._agreeing(leaves, rows))
        elif delta > MAX_SAMPLED_DELTA:
            raise InputError(
                f"Sampling cannot prove delta={delta}, and only a single tree without rules is solved exactly. "
                f"Use a delta of at most {MAX_SAMPLED_DELTA}."
            )

    def explain(self, rows: Table) -> Reasons:
        encoded = self._encode(rows)
        if self._tree is None:
            with Evaluator(self._box, "Sufficient reasons", self._progress) as evaluator:
                trials = self._trials(evaluator, encoded)
                mask, precision, refuted = sampled.search(trials, self._delta, self._confidence)
            outcomes, minimality = trials.outcomes, np.where(refuted.cpu().numpy(), "local", "none")
        else:
            mask = self._search_tree(self._tree, encoded)
            precision = self._precision(encoded, mask)
            outcomes = self._outcomes(Evaluator(self._box), encoded)
            minimality = np.full(len(encoded), "subset" if self._delta == 1 else "local")
        is_classifier = self._box.classes is not None
        predicted = self._box.outputs.labels(outcomes) if is_classifier else outcomes.cpu().numpy()
        return Reasons(
            schema=self._box.schema,
            rows=encoded,
            target=predicted if is_classifier else np.full(len(encoded), self._output),
            predicted_class=predicted,
            notes=self._notes(),
            mask=mask,
            precision=precision,
            exact=mask.new_full((len(mask),), self._tree is not None),
            minimality=minimality.astype(object),
            delta=self._delta,
            confidence=self._confidence,
            distribution=self._distribution,
            tolerance=self._tolerance.get(),
        )

    def precision(self, rows: Table, mask: Any) -> Tensor:
        """`[n]` the precision of `mask` (`[n, d]` or `[d]`): exact on one tree, else a lower bound."""
        encoded = self._encode(rows)
        masks = mask if isinstance(mask, Tensor) else torch.from_numpy(np.array(mask))
        if masks.shape not in (encoded.shape, encoded.shape[1:]) or ((masks != 0) & (masks != 1)).any():
            raise InputError(f"mask must hold booleans in the shape {list(encoded.shape)}. It has {list(masks.shape)}.")
        return self._precision(encoded, masks.to(encoded.device).bool().expand_as(encoded))

    def _precision(self, rows: Tensor, mask: Tensor) -> Tensor:
        if self._tree is not None:
            return torch.cat([self._tree.precision(rows[b], mask[b]) for b in self._tree.blocks(len(rows))])
        counts = self._recount(rows, mask, 4 * sampled.looks(self._delta)[-1])
        return sampled.bounds(counts[:, 0], counts[:, 1], 1 - self._confidence)[0].masked_fill(mask.all(1), 1.0)

    def _recount(self, rows: Tensor, mask: Tensor, draws: int) -> Tensor:
        """`[n, 2]` hits and possible hybrids, on draws that no search has seen."""
        with Evaluator(self._box, "Precision", self._progress, len(rows) * (draws + 1)) as evaluator:
            everyone = torch.arange(len(rows), device=rows.device)
            return self._trials(evaluator, rows).count(everyone, mask, draws, "recount")

    def _search_tree(self, tree: TreeReasons, rows: Tensor) -> Tensor:
        masks = []
        with progress_bar("Sufficient reasons", len(rows), self._progress) as bar:
            for block in tree.blocks(len(rows)):
                masks.append(tree.search(rows[block], self._delta))
                bar.update(len(masks[-1]))
        return torch.cat(masks)

    def _encode(self, table: Table) -> Tensor:
        rows = encode(self._box, table)
        self._rules.require(rows)
        return rows

    def _outcomes(self, evaluator: Evaluator, rows: Tensor) -> Tensor:
        return evaluator.outputs(rows)[:, self._output] if self._box.classes is None else evaluator.decisions(rows)

    def _agreeing(self, leaves: Leaves, rows: Tensor) -> Tensor:
        outcomes, tolerance = self._outcomes(Evaluator(self._box), rows)[:, None], self._tolerance.get()
        if tolerance is None:
            return self._box.outputs.top_class(leaves.outputs) == outcomes
        return (leaves.outputs[:, self._output] - outcomes).abs() <= tolerance

    def _trials(self, evaluator: Evaluator, rows: Tensor) -> sampled.Trials:
        outcomes, tolerance = self._outcomes(evaluator, rows), self._tolerance.get()
        return sampled.Trials(
            evaluator, self._marginals, self._rules, self._seed, rows, outcomes, self._output, tolerance
        )

    def _default_tolerance(self, rows: Tensor) -> float | None:
        if self._box.classes is not None:
            return None
        return float(self._outcomes(Evaluator(self._box), rows).std(correction=0)) / 4

    def _notes(self) -> tuple[str, ...]:
        if self._delta == 1:
            return (
                "The proof covers each category's levels, each number's range in the data widened to include the "
                "row (whole numbers if it holds only those), and a missing value where the data or the row has one.",
            )
        ruled = ", and draws that break a rule do not count" if self._rules else ""
        return (f"Each feature outside a reason is drawn on its own, {_DISTRIBUTIONS[self._distribution][1]}{ruled}.",)


def recheck(paxp: PAXp, reasons: Reasons, draws: int) -> tuple[Tensor, Tensor]:
    """Each reason's precision as observed on fresh draws, and whether those draws refute its claim."""
    counts = paxp._recount(reasons.rows, reasons.mask, draws)
    _, high = sampled.bounds(counts[:, 0], counts[:, 1], 0.001 / max(len(reasons), 1))
    return counts[:, 0] / counts[:, 1], high < reasons.precision
