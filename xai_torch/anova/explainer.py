"""`MetaANOVA`: which interactions a model uses, and a glass-box copy of it."""

import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from xai_torch.anova.dependence import dependence_notes
from xai_torch.anova.derivatives import Derivatives, require_gradients
from xai_torch.anova.response import Response
from xai_torch.anova.sample_size import sufficient_secants
from xai_torch.anova.scores import Scores
from xai_torch.anova.screening import Screening
from xai_torch.anova.secants import Secants
from xai_torch.anova.selection import Search, Selection
from xai_torch.anova.terms import MAX_ORDER, NamedTerm, named, positions_of
from xai_torch.core.explainer import Explainer
from xai_torch.core.game import Game
from xai_torch.data.layouts import Table
from xai_torch.distributions.draws import sample_rows, stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, listing, require_choice, require_count, require_number
from xai_torch.models.box import encode
from xai_torch.models.wrapping import box_for, box_for_target
from xai_torch.progress import progress_bar
from xai_torch.verification.answers import Answers
from xai_torch.wording import term_name

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from xai_torch.anova.nim import NIM

Terms = Sequence[Sequence[str]]


class MetaANOVA(Explainer):
    """Screens the feature sets in the model's functional ANOVA, and fits one small network to each.

    Args:
        max_order: The most features in a term, up to 4. By default screening tests pairs, and goes on to larger
            terms where the higher-order scores call for it.
        estimator: `"secant"`, `"central"` or `"autograd"`. Only secants give true shares of variance.
        samples: The fewest sampled rows behind each score. From 100 on, more are drawn if the model's variance
            rests on few of them, as with a rare class.
        threshold: A term is kept if its score is above this.
        max_terms: The most terms kept of orders 2, 3 and 4.
        selection: `"variance"` applies `threshold` at every order. `"relative"` applies it to single features,
            extends the terms whose higher-order score is above `tau` times their level's largest, and keeps all.
        step: How many standard deviations `"central"` steps to each side.
        pair_search: `"direct"` tests every pair, `"groups"` bisects, and `"auto"` bisects above 30 features.
        target: One class or output. By default all are decomposed together.
    """

    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        max_order: int | None = None,
        estimator: str = "secant",
        samples: int = 1000,
        threshold: float = 1e-3,
        max_terms: Sequence[int] = (300, 100, 20),
        selection: str = "variance",
        step: float = 0.1,
        tau: float = 0.1,
        pair_search: str = "auto",
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        if max_order is not None:
            require_count("max_order", max_order, 1, MAX_ORDER)
        require_choice("estimator", estimator, ["secant", "central", "autograd"])
        require_count("samples", samples, 2)
        require_number("threshold", threshold, "[0, inf)")
        require_choice("selection", selection, ["variance", "relative"])
        require_number("step", step, "(0, inf)")
        require_number("tau", tau, "[0, 1)")
        require_choice(
            "pair_search", pair_search, ["auto", "direct", *["groups"] * (selection == "variance")]
        )
        require_count("random_state", random_state, 0)
        order = max_order or 2
        if not isinstance(max_terms, Sequence) or len(max_terms) < order - 1:
            raise InputError(
                f"max_terms needs a count for each order from 2 to {order}, not {max_terms!r}."
            )
        for cap in max_terms:
            require_count("Each of max_terms", cap, 0)
        box = box_for(model, data, output)
        self._box = box = box if target is None else box_for_target(box, target)
        if estimator == "autograd":
            require_gradients(box)
        self._response = Response(box.outputs, target, scale)
        self._rows = encode(box, data)
        super().__init__(Game(box), {"data": self._rows}, self._rows)
        self._marginals = Marginals(box.schema, self._rows)
        caps = max_terms[: (max_order or MAX_ORDER) - 1]
        self._selection = Selection(
            selection, threshold, tau, caps, pair_search, is_adaptive=max_order is None
        )
        self._estimator, self._samples, self._step = estimator, samples, step
        self._seed, self._progress = random_state, progress
        self._screened: Screening | None = None

    def score(self, terms: Terms) -> Tensor:
        """For each term, the share of the model's variance in all terms that contain it."""
        return self._measured(terms, higher_order=False)[:, 0]

    def higher_order_score(self, terms: Terms) -> Tensor:
        """For each term, the share in the terms that strictly contain it."""
        return self._measured(terms, higher_order=True)[:, 0]

    def stderr(self, terms: Terms, *, higher_order: bool = False) -> Tensor:
        """The standard error of each term's `score`, or of its `higher_order_score`."""
        return self._measured(terms, higher_order)[:, 1]

    def screen(self) -> Screening:
        """Test terms level by level. The result is kept until the model changes."""
        if self._screened is None:
            self._screened = self._screen()
        return self._screened

    def stability(
        self, runs: int = 10, *, subsample: float = 0.5, steps: Sequence[float] | None = None
    ) -> dict[NamedTerm, float]:
        """For each term that any run keeps, the share of runs that do, largest first.

        Args:
            runs: Screenings, each with its own seed.
            subsample: The share of `data` that each one draws from.
            steps: The steps that runs of `"central"` take in turn; by default `step`, its half and its double.
        """
        require_count("runs", runs, 1)
        require_number("subsample", subsample, "(0, 1]")
        if steps is not None and (self._estimator != "central" or not len(steps)):
            raise InputError(
                '`steps` is a list of steps for estimator="central". The others take no step.'
            )
        steps = [self._step, self._step / 2, self._step * 2] if steps is None else steps
        for step in steps:
            require_number("Each of steps", step, "(0, inf)")
        counts = Counter[NamedTerm]()
        with progress_bar("Stability", runs, self._progress, "runs") as bar:
            for run in range(runs):
                random = stream(self._seed, "stability", run)
                rows = sample_rows(self._rows, max(2, round(subsample * len(self._rows))), random)
                marginals, seed = Marginals(self._box.schema, rows), int(random.integers(2**32))
                search = self._search(
                    Game(self._box), rows, marginals, seed, steps[run % len(steps)]
                )
                counts.update(
                    named(term, self._box.schema.names)
                    for term in search.measured
                    if term in search.kept
                )
                self._warn_if_blind(search.scores)
                bar.update()
        return {term: count / runs for term, count in counts.most_common()}

    def fit(
        self,
        terms: Terms | None = None,
        trainer: "Trainer | None" = None,
        *,
        held_out: Table | None = None,
        steps: int = 3000,
        batch_size: int = 128,
        shuffled_share: float | None = None,
        ckpt_path: str | PathLike[str] | None = None,
        **options: Any,
    ) -> "NIM":
        """Train a NIM on `terms` (by default the screened ones) to copy the model.

        Args:
            trainer: Your own, to log or to save checkpoints. Each of its epochs has `steps` batches.
            held_out: The rows that `fidelity` is measured on; by default a fifth of `data` is set aside.
            shuffled_share: The part of each batch that has shuffled columns; by default more for a small table.
            ckpt_path: A checkpoint of the same call, to resume from.
            options: `loss`, `hidden` and the other keywords of `NIM`.
        """
        from xai_torch.anova.distillation import (
            Recipe,
            distil,
            lessons_from,
        )  # Lightning takes seconds to import
        from xai_torch.anova.nim import NIM, copyable

        box, response = self._box, self._response
        training = Recipe(steps, batch_size, shuffled_share, self._seed, self._progress)
        unseen = None if held_out is None else encode(box, held_out)
        chosen = copyable(box.schema, self.screen().terms) if terms is None else terms
        # Tensors made under the caller's inference mode could not be trained.
        with torch.inference_mode(False):
            nim = NIM(
                box.schema, chosen, len(response.labels), **{"random_state": self._seed, **options}
            )
            nim._stand_for(response)
            with Game(box).job("Labelling rows", self._progress) as evaluator:
                lessons = lessons_from(
                    lambda rows: response(evaluator.evaluate(rows)),
                    self._marginals,
                    self._rows,
                    unseen,
                    training,
                )
            for note in () if terms is None else response.scale_notes(lessons.shuffled_out.labels):
                warnings.warn(note, stacklevel=3)
            distil(nim, lessons, training, trainer, ckpt_path)
        nim._copied = Answers.of(box, self._rows)
        return nim

    def _measured(self, terms: Terms, higher_order: bool) -> Tensor:
        positions = positions_of(terms, self._box.schema.names)
        with Game(self._box).job("Scoring terms", self._progress) as evaluator:
            draw = partial(self._secants, evaluator, self._marginals, self._seed)
            secants, notes = sufficient_secants(draw, self._rows, self._samples)
            scores = self._scores(secants, self._marginals, self._step)
            measured = scores.higher_order(positions) if higher_order else scores.total(positions)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        self._warn_if_blind(scores)
        return measured

    def _screen(self) -> Screening:
        with Game(self._box).job("Screening terms", self._progress) as evaluator:
            search = self._search(evaluator, self._rows, self._marginals, self._seed, self._step)
        cautions = dependence_notes(self._box.schema, self._rows)
        for note in (
            cautions := [*cautions, *self._response.scale_notes(search.scores.secants.outputs)]
        ):
            warnings.warn(note, stacklevel=4)
        numbers = self._rows.new_tensor(list(search.measured.values()))
        return Screening(
            candidates=[named(term, self._box.schema.names) for term in search.measured],
            scores=numbers[:, 0],
            stderr=numbers[:, 1],
            higher_order_scores=numbers[:, 2],
            higher_order_stderr=numbers[:, 3],
            kept=numbers.new_tensor(
                [term in search.kept for term in search.measured], dtype=torch.bool
            ),
            evaluations=evaluator.evaluations,
            estimator=self._estimator,
            samples=len(search.scores.secants.x),
            threshold=self._selection.threshold,
            quantity=self._response.name,
            notes=(*self._warn_if_blind(search.scores), *search.notes, *cautions),
        )

    def _search(
        self, evaluator: Game, rows: Tensor, marginals: Marginals, seed: int, step: float
    ) -> Search:
        draw = partial(self._secants, evaluator, marginals, seed)
        secants, notes = sufficient_secants(draw, rows, self._samples)
        scores, rough = (
            self._scores(drawn, marginals, step)
            for drawn in (secants, draw(max(2, len(secants.x) // 20)))
        )
        return Search(self._selection, scores, rough, notes=notes).run(rows.shape[1])

    def _secants(self, evaluator: Game, marginals: Marginals, seed: int, samples: int) -> Secants:
        x, z = (marginals.draw(samples, stream(seed, "secants", side)) for side in (0, 1))
        return Secants(evaluator, self._response, x, z)

    def _scores(self, secants: Secants, marginals: Marginals, step: float) -> Scores:
        if self._estimator == "secant":
            return Scores(secants, None)
        return Scores(secants, Derivatives(secants, marginals, step, self._estimator == "autograd"))

    def _warn_if_blind(self, scores: Scores) -> list[str]:
        if not scores.blind:
            return []
        names = listing(
            (term_name(named(term, self._box.schema.names)) for term in sorted(scores.blind)), 6
        )
        message = (
            f"Autograd cannot see these terms, so secant differences measure them instead: {names}. They lie in "
            "kinks or jumps, where derivatives miss them: the second derivatives of a ReLU net are all 0."
        )
        warnings.warn(message, stacklevel=5)
        return [message]
