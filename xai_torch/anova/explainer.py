"""`MetaANOVA`: which interactions a model uses, and a surrogate made of them."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from xai_torch.anova.dependence import dependence_notes
from xai_torch.anova.scores import (
    Derivatives,
    Scores,
    Secants,
    anchored_secants,
    functional_secants,
    require_gradients,
    sufficient_secants,
)
from xai_torch.anova.screening import DEFAULT_THRESHOLD, Screening, scale_notes
from xai_torch.anova.selection import Search, Selection
from xai_torch.core.explainer import Explainer
from xai_torch.core.game import Game
from xai_torch.core.players import PlayersLike, shared_players
from xai_torch.data.layouts import Encoded, Table
from xai_torch.data.terms import NamedTerm, named, positions_of
from xai_torch.distributions.base import Distribution, PlayerMarginals, Rows
from xai_torch.distributions.baseline import chosen_distribution
from xai_torch.distributions.draws import sample_rows, stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, listing, require_choice, require_count, require_number
from xai_torch.models.box import encode, encode_data
from xai_torch.models.cost import affordable_calls
from xai_torch.models.cuts import layer_notes
from xai_torch.models.placement import model_device
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target
from xai_torch.models.wrapping import box_for, box_for_target
from xai_torch.progress import progress_bar
from xai_torch.verification.answers import Answers
from xai_torch.wording import term_name

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from xai_torch.nim.distillation import DistillationData, Schedule
    from xai_torch.nim.module import NIM
    from xai_torch.nim.solution import Solution
    from xai_torch.nim.surrogate import Surrogate

Terms = Sequence[Sequence[str]]

# Fewer samples ask for a rough look, which would cost far less than scoring the data.
_ROUGH_SAMPLES = 100
# So many rows of the data for each sample are searched for a rare class.
_DATA_ROWS = 200
_SAMPLES, _LEAST_SAMPLES = 1000, 16
# A screening may cost as much as the explanation of so many rows.
_ROWS_OF_WORK = 2
# For each player and sample: two contexts, and twice as much for larger terms.
_CALLS_A_PLAYER = 6
_KEPT_OUTPUTS = 2**25
_NETWORK_OPTIONS = frozenset({"hidden", "waves", "learning_rate", "weight_decay"})


class MetaANOVA(Explainer):
    """Screen the terms of a model's functional ANOVA (Choi et al., arXiv 2408.00973).

    A term is a set of players. By default each player is drawn on its own from `data`, a group's
    columns together from one row. With `baseline` or `distribution` the ANOVA is anchored: present
    players come from a row of `data`, and absent ones take that. So it is for an image or a
    sequence, whose absent players come together from another input.

    Args:
        model: A module, an estimator, a function, or what `wrap` returns.
        data: Rows like those that the model was trained on.
        players: Groups of columns or an `xt.Players`. By default each column or element is one.
        baseline: What absent players take: a number, one input, `"mean"` or `"blur"`.
        distribution: An `xt.Distribution` in its place. Each absent player is drawn from it on its
            own, as if no player were present.
        max_order: The most players in a term, up to 4. By default screening tests pairs, and goes
            on to larger terms where the higher-order scores call for it.
        estimator: `"secant"`, `"central"` or `"autograd"`. Only secants give shares of variance.
        samples: The fewest sampled rows behind each score, by default 1,000. From 100 on, more are
            drawn if the model's variance rests on few of them, as with a rare class. By default a
            costly model gets fewer, and only its strongest players are tried in pairs.
        threshold: A term is kept if its score is above this. In an anchored ANOVA whose single
            players' scores sum to less than 1, it is a share of that sum.
        max_terms: The most terms kept of orders 2, 3 and 4.
        selection: `"variance"` applies `threshold` at every order. `"relative"` applies it to
            single players, extends the terms whose higher-order score is above `tau` times their
            level's largest, and keeps all.
        step: How many standard deviations `"central"` steps to each side.
        tau: See `selection`.
        pair_search: `"direct"` tests every pair, `"groups"` bisects, and `"auto"` bisects above 30
            players.
        output: What the model's outputs are, as for `wrap`.
        target: One class or output. By default all are decomposed together.
        scale: `"raw"` or `"probability"`.
        random_state: The seed of all draws.
        progress: Whether to show a progress bar; by default in a terminal or a notebook.

    Example:
        >>> anova = xt.MetaANOVA(lambda t: t["income"] * t["debt"] + 50 * t["age"], X)
        >>> anova.screen().terms
        [('age',), ('income',), ('debt',), ('income', 'debt')]
    """

    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        players: PlayersLike = None,
        baseline: Any = None,
        distribution: Distribution | None = None,
        max_order: int | None = None,
        estimator: str = "secant",
        samples: int | None = None,
        threshold: float = DEFAULT_THRESHOLD,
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
        require_choice("estimator", estimator, ["secant", "central", "autograd"])
        require_count("samples", 2 if samples is None else samples, 2)
        require_number("step", step, "(0, inf)")
        require_count("random_state", random_state, 0)
        self._selection = Selection(selection, threshold, tau, max_order, max_terms, pair_search)
        self._estimator, self._step = estimator, step
        self._seed = random_state
        self._screened: Screening | None = None

        box = box_for(model, data, output)
        box = box if target is None else box_for_target(box, target)
        self._rows = rows = encode_data(box, data)
        anchor = chosen_distribution(distribution, baseline, box, Encoded(rows))
        if not isinstance(distribution, Distribution | None):
            raise InputError(
                f"`distribution` is an xt.Distribution, not a {type(distribution).__name__}. "
                'A functional ANOVA needs independent players, so it takes no "joint". '
                "Without one, each player is drawn from its own distribution in `data`."
            )
        if anchor is None and not box.schema.is_table and estimator == "secant":
            anchor = Rows(rows)
        self._is_anchored = anchor is not None
        explained = Target(box.outputs, target, scale, joint=True)
        game = Game(box, shared_players(players, box.schema), anchor, explained)
        super().__init__(game, {"data": rows}, rows)
        if anchor is None:
            game.distribution = self._product(rows)
        self._samples = samples or _SAMPLES
        affordable = affordable_samples(game)
        self._is_costly = samples is None and affordable < _SAMPLES
        if self._is_costly:
            self._samples = max(affordable, _LEAST_SAMPLES)
            # Pairs get as many calls as single players.
            seek_pairs_among(self, math.isqrt(2 * len(game.players)) + 1)
        if estimator != "secant":
            self._require_slopes()

    def score(self, terms: Terms) -> Tensor:
        """Measure the share of the model's variance in all terms that contain each of these.

        Args:
            terms: Tuples of the players' names, or a bare name for one player.

        Returns:
            `[terms]` total interaction indices; for one player, its total Sobol' index.
        """
        return self._measured(terms, higher_order=False)[:, 0]

    def higher_order_score(self, terms: Terms) -> Tensor:
        """Measure the share in the terms that strictly contain each of these.

        Args:
            terms: As for `score`.

        Returns:
            `[terms]`, 0 for a term that is part of no larger one.
        """
        return self._measured(terms, higher_order=True)[:, 0]

    def stderr(self, terms: Terms, *, higher_order: bool = False) -> Tensor:
        """Estimate the standard error of each term's score.

        Args:
            terms: As for `score`.
            higher_order: Whether it is that of `higher_order_score`.

        Returns:
            `[terms]`.
        """
        return self._measured(terms, higher_order)[:, 1]

    def screen(self) -> Screening:
        """Test terms level by level, from single players up.

        Returns:
            A `Screening`, which is kept until the model changes.
        """
        if self._screened is None:
            self._screened = self._screen()
        return self._screened

    def stability(
        self, runs: int = 10, *, subsample: float = 0.5, steps: Sequence[float] | None = None
    ) -> dict[NamedTerm, float]:
        """Screen again and again, to see which terms are kept by chance.

        Args:
            runs: Screenings, each with its own seed.
            subsample: The share of `data` that each one draws from.
            steps: The steps that runs of `"central"` take in turn; by default `step`, its half and
                its double.

        Returns:
            For each term that any run keeps, the share of runs that do, largest first.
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
                game = self._game.using()
                if not self._is_anchored:
                    game.distribution = self._product(rows)
                seed = int(random.integers(2**32))
                search = self._search(game, rows, seed, steps[run % len(steps)])
                kept = [term for term in search.measured if term in search.kept]
                counts.update(named(term, game.players.names) for term in kept)
                _warn(self._blind_notes(search.scores), 4)
                bar.update()
        return {term: count / runs for term, count in counts.most_common()}

    def fit(
        self,
        terms: Terms | None = None,
        trainer: "Trainer | None" = None,
        *,
        held_out: Table | None = None,
        steps: int | None = None,
        batch_size: int = 128,
        shuffled_share: float | None = None,
        ckpt_path: str | PathLike[str] | None = None,
        **options: Any,
    ) -> "NIM":
        """Distil the model into a NIM, a surrogate that is a sum of one function for each term.

        The terms are tables, solved for by penalised least squares. `steps`, `trainer` or an option
        of the networks then trains a small network for each term on what the tables leave. With
        groups of columns or `loss="cross_entropy"`, networks alone are trained.

        Its terms are always centred on `data`. A baseline or a distribution only decides which
        ones are screened.

        Args:
            terms: By default the screened ones. If those miss about a tenth of the variance and no
                `max_order` is set, the triples that explain most of the rest are added.
            trainer: Your own, to log or to save checkpoints. Each epoch has `steps` batches.
            held_out: The rows that `fidelity` is measured on; by default a fifth of `data`.
            steps, batch_size: Of the networks' training, if there is any; by default 3,000 steps.
            shuffled_share: The weight in the loss of rows whose players are drawn independently;
                by default more for a small table.
            ckpt_path: A checkpoint of the same call, to resume from.
            options: `loss`, `hidden` and the other keywords of `NIM`.

        Returns:
            The trained `NIM`, with the same players.

        Example:
            >>> xt.MetaANOVA(model, X).fit(["income", "debt"]).predict(X[:3]).shape
            torch.Size([3, 2])
        """
        from xai_torch.nim.distillation import DEFAULT_STEPS, Schedule
        from xai_torch.nim.module import as_nim  # Lightning takes seconds to import

        if "players" in options:
            raise InputError("A NIM has its explainer's players. Pass `players` to `MetaANOVA`.")
        if steps is None and not _NETWORK_OPTIONS.isdisjoint(options):
            steps = DEFAULT_STEPS
        schedule = Schedule(steps, batch_size, shuffled_share, self._seed, self._progress)
        return as_nim(self._surrogate(held_out, terms, schedule, trainer, ckpt_path, **options))

    def _surrogate(
        self,
        held_out: Table | None,
        terms: Terms | None = None,
        schedule: "Schedule | None" = None,
        trainer: "Trainer | None" = None,
        ckpt_path: str | PathLike[str] | None = None,
        /,
        **options: Any,
    ) -> "Surrogate":
        """`fit`, which imports Lightning only if there are networks to train."""
        from xai_torch.nim.distillation import POOL_ROWS, SOLVED_ROWS, Schedule
        from xai_torch.nim.network import purifiable, require_few_features

        box, players = self._box, self._game.players
        require_few_features(players)
        schedule = schedule or Schedule(seed=self._seed, progress=self._progress)
        unseen = None if held_out is None else encode(box, held_out)
        chosen = purifiable(box.schema, players, self.screen().terms) if terms is None else terms
        # Tensors made under the caller's inference mode could not be trained.
        with torch.inference_mode(False):
            nim, source = self._unfitted(chosen, unseen, schedule, SOLVED_ROWS, options)
            if terms is not None:
                _warn(scale_notes(self._game.target, source.shuffled_out.labels), 5)
            solution = nim._solve(source, schedule, model_device(box), self._labels)
            triples = self._missed_triples(solution) if terms is None and solution else []
            if triples:
                chosen = [*chosen, *triples]
                nim, source = self._unfitted(chosen, unseen, schedule, POOL_ROWS, options)
                solution = nim._solve(source, schedule, model_device(box), self._labels)
            source = solution.source if solution else source
            is_asked = any(one is not None for one in (schedule.steps, trainer, ckpt_path))
            if nim._needs_training(is_asked):
                from xai_torch.nim.module import as_nim

                as_nim(nim)._train(source, schedule, trainer, ckpt_path)
            nim._finish(source)
        nim._model_answers = Answers.of(box, self._rows)
        return nim

    def _unfitted(
        self,
        terms: Terms,
        held_out: Tensor | None,
        schedule: "Schedule",
        solved_rows: int,
        options: dict[str, Any],
    ) -> tuple["Surrogate", "DistillationData"]:
        """A NIM, and the rows for it to learn from."""
        from xai_torch.nim.distillation import distillation_data
        from xai_torch.nim.surrogate import Surrogate

        schema, players, target = self._box.schema, self._game.players, self._game.target
        options = {"random_state": self._seed, **options}
        nim = Surrogate(schema, terms, len(target.labels), players=players, **options)
        nim._set_target(target)
        wanted = solved_rows if nim._is_solvable else None
        with self._game.job("Labelling rows", self._progress) as game:
            source = distillation_data(
                game.values, schema, players, self._rows, held_out, schedule, wanted
            )
        return nim, source

    def _labels(self, rows: Tensor) -> Tensor:
        with self._game.job("Labelling rows", False) as game:
            return game.values(rows)

    def _missed_triples(self, solution: "Solution") -> list[NamedTerm]:
        """Screening keeps only large triples by default, but many small ones can add up."""
        selection = self._selection
        if selection.max_order is not None or len(selection.max_terms) < 2:
            return []
        room = selection.max_terms[1] - sum(len(term) == 3 for term in self.screen().terms)
        triples = solution.missed_triples(selection.threshold, room)
        return [named(term, self._game.players.names) for term in triples]

    def _require_slopes(self) -> None:
        if self._is_anchored:
            raise InputError(
                f'estimator="{self._estimator}" takes derivatives at the data, so no player is '
                'ever absent. With `baseline` or `distribution`, use estimator="secant".'
            )
        if min(map(len, self._game.players.features)) > 1:
            raise InputError(
                f'estimator="{self._estimator}" needs players that are single numbers, and here '
                'each is a group. Use estimator="secant".'
            )
        if self._estimator == "autograd":
            require_gradients(self._box)

    def _product(self, rows: Tensor) -> Marginals | PlayerMarginals:
        """The product of the players' marginals in these rows."""
        players = self._game.players
        if players.is_identity:
            return Marginals(self._box.schema, rows)
        return PlayerMarginals(rows, players)

    def _measured(self, terms: Terms, higher_order: bool) -> Tensor:
        positions = positions_of(terms, self._game.players.names)
        with self._game.job("Scoring terms", self._progress) as game:
            secants, notes = self._secants(game, self._rows, self._seed)
            scores = self._scores(secants, self._rows, self._step)
            measured = scores.higher_order(positions) if higher_order else scores.total(positions)
        _warn(notes + self._blind_notes(scores), 5)
        return measured

    def _screen(self) -> Screening:
        with self._game.job("Screening terms", self._progress) as game:
            search = self._search(game, self._rows, self._seed, self._step)
        secants = search.scores.secants
        blind = self._blind_notes(search.scores)
        cautions = [] if self._is_anchored else dependence_notes(game, self._rows)
        cautions += scale_notes(game.target, secants.outputs)
        _warn(cautions + blind, 5)
        numbers = self._rows.new_tensor(list(search.measured.values()))
        kept = [term in search.kept for term in search.measured]
        schema = game.box.schema
        return Screening(
            candidates=[named(term, game.players.names) for term in search.measured],
            scores=numbers[:, 0],
            stderr=numbers[:, 1],
            higher_order_scores=numbers[:, 2],
            higher_order_stderr=numbers[:, 3],
            kept=numbers.new_tensor(kept, dtype=torch.bool),
            evaluations=game.evaluations,
            estimator=self._estimator,
            samples=len(secants.x),
            threshold=search.selection.threshold,
            quantity=game.target.name,
            notes=(*self._layer_notes(), *self._anchor_notes(), *blind, *search.notes, *cautions),
            anchored=self._is_anchored,
            _backdrop=schema.axes and (schema, game.players, self._rows.nanmean(0)),
        )

    def _search(self, game: Game, rows: Tensor, seed: int, step: float) -> Search:
        secants, notes = self._secants(game, rows, seed)
        scores, rough = self._scores(secants, rows, step), None
        if not self._is_anchored:
            few = functional_secants(game, seed, max(2, len(secants.x) // 20))
            rough = self._scores(few, rows, step)
        return Search(self._selection, scores, rough, notes).run(len(game.players))

    def _secants(self, game: Game, rows: Tensor, seed: int) -> tuple[Secants, list[str]]:
        draw: Callable[[int], Secants] = partial(functional_secants, game, seed)
        if self._is_anchored:
            draw = partial(anchored_secants, game, rows, seed)
        if self._samples < _ROUGH_SAMPLES or self._is_costly:
            return draw(self._samples), []
        if rows is self._rows and len(rows) <= _DATA_ROWS * self._samples:
            on_data = game.target.vector(game.table_outputs(rows)[0])
            game.evaluations += len(rows)
        else:
            on_data = game.values(spread_rows(rows, _DATA_ROWS * self._samples))
        return sufficient_secants(draw, self._samples, on_data)

    def _scores(self, secants: Secants, rows: Tensor, step: float) -> Scores:
        if self._estimator == "secant":
            return Scores(secants)
        marginals = secants.game.distribution
        if not isinstance(marginals, Marginals):
            marginals = Marginals(self._box.schema, rows)
        return Scores(secants, Derivatives(secants, marginals, step, self._estimator == "autograd"))

    def _layer_notes(self) -> list[str]:
        notes = list(layer_notes(self._box.schema)[:1])
        if self._game.players.has_bypass:
            notes.append(
                "Part of the input reaches the output around that layer. It keeps its own values "
                "in each difference, and is in no term."
            )
        return notes

    def _anchor_notes(self) -> list[str]:
        anchor = self._game.distribution
        if anchor is None or not self._is_anchored:
            return []
        notes = [
            "This ANOVA is anchored. Present players come from a row of the data. Absent players "
            f"take {anchor.description}. Scores are no shares of variance, and can exceed 100%."
        ]
        if not (anchor.is_constant or isinstance(anchor, Rows)):
            notes.append(
                "An ANOVA needs a product distribution, so each absent player is drawn on its own "
                "from its unconditional marginal, whatever the other players are."
            )
        return notes

    def _blind_notes(self, scores: Scores) -> list[str]:
        if not scores.blind:
            return []
        names = [term_name(named(term, self._game.players.names)) for term in sorted(scores.blind)]
        return [
            "Autograd cannot see these terms, so secant differences measure them instead: "
            f"{listing(names, 6)}. They lie in kinks or jumps, where derivatives miss them: the "
            "second derivatives of a ReLU net are all 0."
        ]


def seek_pairs_among(anova: MetaANOVA, players: int) -> None:
    """Bound a screening's calls: it joins only so many players, those that interact most."""
    anova._selection.most_extended = players


def affordable_samples(game: Game) -> int:
    """The most samples that a screening takes by default."""
    calls = _ROWS_OF_WORK * affordable_calls(game.box)
    if layer_notes(game.box.schema):
        # A late layer is cheap to call, but each player's outputs are kept for every sample.
        calls = min(calls, _CALLS_A_PLAYER * _KEPT_OUTPUTS // game.box.outputs.width)
    return calls // (_CALLS_A_PLAYER * len(game.players))


def _warn(notes: list[str], stacklevel: int) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=stacklevel)
