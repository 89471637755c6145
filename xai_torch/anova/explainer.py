"""`MetaANOVA`: which interactions a model uses, and a glass-box copy of it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from xai_torch.anova.response import Response
from xai_torch.anova.screening import Screening, screen
from xai_torch.anova.secants import Secants
from xai_torch.anova.terms import MAX_ORDER, Term, named, positions_of
from xai_torch.errors import InputError, listing, require_choice, require_count, require_number
from xai_torch.models.box import encode
from xai_torch.models.probes import spread_rows
from xai_torch.models.wrapping import box_for
from xai_torch.sampling.draws import stream
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.sampling.marginals import Marginals
from xai_torch.tables.layouts import Table

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from xai_torch.anova.nim import NIM

_STRONG_CORRELATION = 0.8
_CORRELATION_ROWS = 1000


class MetaANOVA:
    """Screens the feature sets in the model's functional ANOVA, and fits one small network to each.

    Args:
        max_order: The most features in a term, up to 4.
        samples: Sampled rows behind each score.
        threshold: A term is kept if more than this share of the model's variance involves it.
        max_terms: The most terms kept of orders 2, 3 and 4.
        target: One class or output. By default all are decomposed together.
    """

    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        max_order: int = 2,
        estimator: str = "secant",
        samples: int = 1000,
        threshold: float = 1e-3,
        max_terms: Sequence[int] = (300, 100, 20),
        selection: str = "variance",
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        require_count("max_order", max_order, 1, MAX_ORDER)
        require_choice("estimator", estimator, ["secant"])
        require_count("samples", samples, 2)
        require_number("threshold", threshold, "[0, inf)")
        require_choice("selection", selection, ["variance"])
        require_count("random_state", random_state, 0)
        if not isinstance(max_terms, Sequence) or len(max_terms) < max_order - 1:
            raise InputError(f"max_terms needs a count for each order from 2 to {max_order}, not {max_terms!r}.")
        for cap in max_terms:
            require_count("Each of max_terms", cap, 0)
        self._box = box = box_for(model, data, output)
        self._response = Response(box.outputs, target, scale)
        self._rows = encode(box, data)
        self._marginals = Marginals(box.schema, self._rows)
        self._samples, self._threshold, self._caps = samples, threshold, max_terms[: max_order - 1]
        self._seed, self._progress = random_state, progress

    def score(self, terms: Sequence[Sequence[str]]) -> Tensor:
        """For each term, the share of the model's variance in all terms that contain it."""
        return self._scores(terms, lambda secants, positions: secants.score(positions)[0])

    def higher_order_score(self, terms: Sequence[Sequence[str]]) -> Tensor:
        """For each term, the share in the terms that strictly contain it."""
        return self._scores(terms, Secants.higher_order_score)

    def screen(self) -> Screening:
        names = self._box.schema.names
        with Evaluator(self._box, "Screening terms", self._progress) as evaluator:
            secants, rough = (self._secants(evaluator, n) for n in (self._samples, max(2, self._samples // 20)))
            candidates, numbers, kept, notes = screen(secants, rough, len(names), self._threshold, self._caps)
        return Screening(
            candidates=[named(term, names) for term in candidates],
            scores=numbers[:, 0],
            stderr=numbers[:, 1],
            higher_order_scores=numbers[:, 2],
            kept=kept,
            evaluations=evaluator.evaluations,
            samples=self._samples,
            threshold=self._threshold,
            quantity=self._response.name,
            notes=(*notes, *self._correlation_notes()),
        )

    def fit(
        self,
        terms: Sequence[Sequence[str]] | None = None,
        trainer: "Trainer | None" = None,
        *,
        held_out: Table | None = None,
        steps: int = 3000,
        batch_size: int = 128,
        **options: Any,
    ) -> "NIM":
        """Train a NIM on `terms` (by default the screened ones) to copy the model.

        Args:
            held_out: The rows that `fidelity` is measured on; by default a fifth of `data` is set aside.
            options: `hidden`, `learning_rate` and `weight_decay`, as for `NIM`.
        """
        from xai_torch.anova.distillation import distil  # Lightning takes seconds to import
        from xai_torch.anova.nim import NIM, copyable

        require_count("steps", steps, 1)
        require_count("batch_size", batch_size, 1)
        unseen = None if held_out is None else encode(self._box, held_out)
        terms = copyable(self._box.schema, self.screen().terms) if terms is None else terms
        # Tensors made under the caller's inference mode could not be trained.
        with torch.inference_mode(False):
            nim = NIM(self._box.schema, terms, len(self._response.labels), **{"random_state": self._seed, **options})
            distil(
                nim,
                self._box,
                self._response,
                self._rows,
                unseen,
                steps,
                batch_size,
                trainer,
                self._seed,
                self._progress,
            )
        return nim

    def _scores(self, terms: Sequence[Sequence[str]], score: Callable[[Secants, list[Term]], Tensor]) -> Tensor:
        if not (positions := positions_of(terms, self._box.schema.names)):
            return self._rows.new_zeros(0)
        with Evaluator(self._box, "Scoring terms", self._progress) as evaluator:
            return score(self._secants(evaluator, self._samples), positions)

    def _secants(self, evaluator: Evaluator, samples: int) -> Secants:
        x, z = (self._marginals.draw(samples, stream(self._seed, "secants", side)) for side in (0, 1))
        return Secants(evaluator, self._response, x, z)

    def _correlation_notes(self) -> list[str]:
        numeric = [j for j, feature in enumerate(self._box.schema.features) if feature.levels is None]
        ranks = pd.DataFrame(spread_rows(self._rows, _CORRELATION_ROWS).cpu().numpy()[:, numeric]).rank()
        centred = torch.from_numpy((ranks - ranks.mean()).fillna(0.0).to_numpy(float, copy=True))
        unit = (centred / centred.norm(dim=0)).nan_to_num(0.0)
        names = self._box.schema.names
        strong = ((unit.T @ unit).abs().triu(1) > _STRONG_CORRELATION).nonzero()
        if not len(strong):
            return []
        pairs = listing((f"{names[numeric[i]]} with {names[numeric[j]]}" for i, j in strong.tolist()), 6)
        return [
            f"These columns move together (rank correlation beyond ±{_STRONG_CORRELATION}): {pairs}. Terms are "
            "measured with each feature drawn on its own, so they also cover combinations that the data lacks."
        ]
