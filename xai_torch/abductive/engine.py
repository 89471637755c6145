"""The precision oracles and provers that suit a game, for reasons, ranges and recourse."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.frugal import USUAL_CALLS_A_PLAYER
from xai_torch.abductive.oracles import (
    MAX_TERMS,
    Convolution,
    MonteCarlo,
    Oracle,
    joint_oracle,
    proof_oracle,
)
from xai_torch.abductive.radius import Radius
from xai_torch.abductive.tree import Tree
from xai_torch.abductive.wrong_leaves import rule_tables
from xai_torch.blocks import block_size, blocks_of, joined_each
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.models.cost import affordable_calls
from xai_torch.models.dense import Additive, Dense, is_additive
from xai_torch.models.leaves import Leaves, leaves_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.progress import progress_bar
from xai_torch.rules.model_core import RuleCore
from xai_torch.rules.ties import Tie, find_ties, one_line_each
from xai_torch.verification.decision import decision_of
from xai_torch.verification.enumeration import Enumerator
from xai_torch.verification.nets.prover import NetProver
from xai_torch.verification.nets.symbols import Unreadable
from xai_torch.verification.prover import (
    MAX_LEAVES,
    MAX_OBLIVIOUS_LEAVES,
    USUAL_NODES,
    AdditiveVerifier,
    Case,
    Prover,
)
from xai_torch.verification.rule_verifier import RuleVerifier
from xai_torch.verification.tree_verifier import TreeVerifier

# For each thread: enough rows that a hard one keeps no thread waiting, and few for a progress bar.
_PROOF_BLOCK = 256
_SAMPLED_DELTA = 0.95
_FEW_ELEMENTS = 64
_CALLS_A_DIGEST_ROW = 128
# The product distributions, under which each player is drawn on its own, and how.
PRODUCTS = {
    "marginals": "from its own distribution in the data",
    "uniform": "uniformly over its levels, or between its least and greatest value in the data",
    "weights": "by the weights given for it, or else from its own distribution in the data",
}
_Built = TypeVar("_Built")


class _FromModel(Generic[_Built]):
    """A cached property that rests on the model's answers, and so ends with `Engine.start_call`."""

    def __init__(self, build: Callable[["Engine"], _Built]) -> None:
        self._build = build

    def __get__(self, engine: Any, owner: type | None = None) -> _Built:
        kept: dict[str, Any] = vars(engine._from_model) if engine else {self._build.__name__: self}
        if self._build.__name__ not in kept:
            kept[self._build.__name__] = self._build(engine)
        built: _Built = kept[self._build.__name__]
        return built


@dataclass(frozen=True)
class Engine:
    """Each exact algorithm is built when it is first needed, and is None where it does not apply.

    Attributes:
        game: Its target is "same decision". Threads share it, so work runs on copies.
        kind: Of its distribution, as `Reasons.distribution` names it.
        target: The explainer's argument.
        possible, examples: The rows of the `data` that obey the rules, and a few of them.
        radius: It narrows the domain of each proof, and the game's draws keep to it.
    """

    game: Game
    kind: str
    target: Any
    data: Tensor
    possible: Tensor
    examples: Tensor
    costs: Tensor
    delta: float
    confidence: float
    search: str
    budget: int | None
    seed: int
    progress: bool | None
    radius: Radius | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The verifiers hold memos that cannot be pickled, and are built again when needed."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def start_call(self) -> None:
        """Forget what was traced or enumerated. No watch sees all that the user's code reads."""
        if not self._is_converted:
            vars(self._from_model).clear()

    @cached_property
    def _from_model(self) -> Any:
        return SimpleNamespace() if self._is_converted else threading.local()

    @property
    def _is_converted(self) -> bool:
        return isinstance(self.game.box.core, TreeEnsemble | Dense | RuleCore)

    @property
    def risk(self) -> float:
        return 1 - self.confidence

    @property
    def is_constant(self) -> bool:
        """Whether one call of the model gives a mask's precision, as with a baseline."""
        return self.game.distribution is not None and self.game.distribution.is_constant

    @property
    def proves(self) -> bool:
        return self.delta == 1 and not self.is_constant

    @property
    def samples(self) -> bool:
        """Whether precisions come from Monte Carlo tests."""
        is_exact = self.is_constant or self.counts_rows
        return self.samples_ranges and not is_exact and self.convolution is None

    @property
    def is_frugal(self) -> bool:
        """Whether the model is too costly for the usual search, and for the usual tests."""
        game = self.game
        is_plain = self.search == "local" and not game.rules and (self.samples or self.is_constant)
        return is_plain and affordable_calls(game.box) < USUAL_CALLS_A_PLAYER * len(game.players)

    @property
    def counts_rows(self) -> bool:
        """Whether the model is run on all that the learned joint can draw, as one tree is quick."""
        return self.kind == "joint" and self.is_one_tree and self.radius is None

    @property
    def samples_ranges(self) -> bool:
        return not self.proves and self.tree is None

    @property
    def has_columns(self) -> bool:
        """False for regions of an image or a sequence, whose elements are never taken singly."""
        schema = self.game.box.schema
        return len(schema.shape) == 1 or (self.game.players.is_identity and not schema.is_hidden)

    @property
    def joins_groups(self) -> bool:
        """Whether the product is over groups, each of which comes from one row of the data."""
        return self.kind == "marginals" and not self.game.players.is_identity

    @cached_property
    def listed_costs(self) -> list[float]:
        return self.costs.tolist()

    @cached_property
    def marginals(self) -> Marginals:
        """Each feature's distribution: the game's if that has one for each, else the data's."""
        distribution = self.game.distribution
        if self.kind in PRODUCTS and isinstance(distribution, Marginals):
            return distribution
        marginals = Marginals(self.game.box.schema, self.data)
        if self.radius is not None:
            marginals.whole = self.radius.whole(self.data)
        return marginals

    @cached_property
    def data_marginals(self) -> Marginals:
        if self.kind in ("uniform", "weights"):
            return Marginals(self.game.box.schema, self.data)
        return self.marginals

    @cached_property
    def ties(self) -> list[Tie]:
        schema = self.game.box.schema
        return find_ties(schema, self.possible) if schema.is_table else []

    @cached_property
    def listed_ties(self) -> list[Tie]:
        """As a reader is told them, one for each fact."""
        return one_line_each(self.ties, self.possible)

    @cached_property
    def is_category(self) -> Tensor:
        flags = [feature.levels is not None for feature in self.game.box.schema.features]
        return self.data.new_tensor(flags, dtype=torch.bool)

    @cached_property
    def leaves(self) -> Leaves | None:
        core = self.game.box.core
        if not isinstance(core, TreeEnsemble):
            return None
        return leaves_of(core) if self.is_one_tree else leaves_of(core, _most_leaves(core))

    @cached_property
    def additive(self) -> Additive | None:
        return Additive(self.game.box.core) if is_additive(self.game.box.core) else None

    @cached_property
    def tree(self) -> Tree | None:
        if not self._is_product or not self.is_one_tree or self.leaves is None:
            return None
        rules, players = self.game.rules, self.game.players
        if any(len(players.features[player]) > 1 for player in players.owning(rules.features)):
            return None
        tables = rule_tables(rules, self.data)
        if tables is None:
            return None
        joint_rows = self.data if self.joins_groups else None
        return Tree(self.game, self.leaves, self.marginals, joint_rows, tables)

    @cached_property
    def convolution(self) -> Convolution | None:
        game, model = self.game, self.additive
        if not self._is_product or model is None or game.rules:
            return None
        groups = [[j] for j in model.features]
        if self.joins_groups:
            groups = [game.players.features[i] for i in game.players.owning(model.features)]
        if not (decision_of(game).has_one_sum and 0 < len(groups) <= MAX_TERMS):
            return None
        return Convolution(game, model, groups, self.marginals, self.data)

    @_FromModel
    def prover(self) -> Prover | None:
        if self.complete_prover is None and isinstance(self.net, NetProver):
            return self.net
        return self.complete_prover

    @_FromModel
    def complete_prover(self) -> Prover | None:
        """Any but a net's, for which the model has to be traced."""
        core = self.game.box.core
        if isinstance(core, TreeEnsemble) and self.leaves is not None:
            return Prover(TreeVerifier(core, self.leaves), self.game, self.marginals)
        if self.additive is not None:
            return Prover(AdditiveVerifier(self.additive), self.game, self.marginals)
        if isinstance(core, RuleCore):
            return Prover(RuleVerifier(core), self.game, self.marginals)
        # Enumeration is complete, so it comes before any bounds.
        if self.enumerator is not None and self.enumerator.obstacle is None:
            return self.enumerator
        return None

    @_FromModel
    def net(self) -> NetProver | str:
        """Or why the model cannot be read as a net."""
        if isinstance(self.game.box.core, TreeEnsemble | RuleCore):
            return "is none of those"
        try:
            return NetProver(self.game, self.marginals, self.examples)
        except Unreadable as cause:
            return str(cause)

    @_FromModel
    def enumerator(self) -> Enumerator | None:
        """None for a large image or sequence, whose domain is not worth working out."""
        is_small = self.has_columns or self.data.shape[1] <= _FEW_ELEMENTS
        return Enumerator(self.game, self.marginals, self.examples) if is_small else None

    @_FromModel
    def thresholds(self) -> list[list[float]] | None:
        """For each number, where the outcome may change, if those places are known."""
        if self.leaves is not None:
            return self.leaves.thresholds(self.data.shape[1])
        prover = self.complete_prover
        if prover is not None and isinstance(prover.verifier, RuleVerifier):
            return prover.verifier.thresholds
        return prover.thresholds if isinstance(prover, Enumerator) else None

    @property
    def digest(self) -> str:
        """Of all that a reason's claim rests on. Equal explainers have the same."""
        if self.proves and not self._is_converted and isinstance(self.prover, NetProver):
            return hashlib.sha256((self._digest + self.prover.verifier.digest).encode()).hexdigest()
        return self._digest

    @cached_property
    def _digest(self) -> str:
        game, decision = self.game.using(), decision_of(self.game)
        rules = sorted(rule.text.strip() for rule in game.rules.rules)
        settings = game.players.names, rules, self.delta, decision.column, decision.tolerance
        read = game.box.outputs.label, game.box.outputs.step
        digest = hashlib.sha256(repr((settings, read)).encode())
        digest.update(repr(self.radius and self.radius.distances).encode())
        outputs = game.box.outputs
        digest.update(repr(outputs.cutoff if outputs.is_margin else game.box.cutoff).encode())
        digest.update(game.players.ids.tobytes())
        is_converted = isinstance(game.box.core, TreeEnsemble | Dense)
        some = self.examples[: max(2, affordable_calls(game.box) // _CALLS_A_DIGEST_ROW)]
        parts = list(game.box.core.buffers()) if is_converted else [game.evaluate(some)]
        background = game.draw(len(some), stream(0, "origin"))
        nothing = self.examples.new_zeros(1, len(game.players), dtype=torch.bool)
        parts += [self.examples, game.masked(self.examples[:1], nothing, background).double()]
        if self.has_columns:
            parts += [self.marginals.least, self.marginals.greatest]
        for part in parts:
            digest.update(part.cpu().numpy().tobytes())
        return digest.hexdigest()

    @property
    def has_whole_numbers(self) -> bool:
        """Whether a proof skips the fractions of some column."""
        if self.radius is not None:
            return bool(self.radius.whole(self.data).any())
        return any(one.whole and one.levels is None for one in self.game.box.schema.features)

    @property
    def left_out(self) -> list[str]:
        """Sentences on the values within the data's range that no proof covers."""
        # One tree needs no prover for its reasons.
        prover = None if self.is_one_tree else self.complete_prover
        return prover.left_out if isinstance(prover, Enumerator) else []

    @property
    def _block_rows(self) -> int:
        if self.tree is not None:
            return self.tree.block
        # A search keeps some tens of masks and scores for each row.
        size = block_size(32 * len(self.costs))
        if self.proves and isinstance(self.prover, NetProver):
            return min(size, self.prover.block_rows)
        if self.proves and self.additive is None:
            return min(size, _PROOF_BLOCK * torch.get_num_threads())
        return size

    def in_blocks(
        self,
        work: Callable[[slice, MonteCarlo], Sequence[Tensor]],
        rows: Tensor,
        label: str,
        counts_calls: bool,
        size: int | None = None,
    ) -> list[Tensor]:
        """The work's results, a block of rows at a time, under a bar of model calls or of rows."""
        with (
            self.game.job(label, self.progress if counts_calls else False) as game,
            progress_bar(label, len(rows), False if counts_calls else self.progress) as bar,
            # On an accelerator, outputs that are not finite are then looked for once, at the end.
            game._finite,
        ):

            def of_block(block: slice) -> Sequence[Tensor]:
                found = work(block, self.sampler(game, rows[block]))
                bar.update(len(rows[block]))
                return found

            blocks = blocks_of(len(rows), size or self._block_rows)
            return joined_each(map(of_block, blocks), len(rows))

    def described(self, rows: Tensor, outcomes: Tensor) -> dict[str, Any]:
        """The fields that all results of these rows share."""
        decision = decision_of(self.game)
        predicted = decision.decoded(outcomes)
        target = predicted if decision.reads_decisions else np.full(len(rows), decision.column)
        return {
            "schema": self.game.box.schema,
            "players": self.game.players,
            "rows": rows,
            "target": target,
            "predicted_class": predicted,
            "_role": self.game.box.outputs.naming_role,
        }

    def require_proofs(self, cause: str, way_out: str = "") -> None:
        if self.prover is not None:
            return
        box = self.game.box
        if isinstance(box.core, TreeEnsemble):
            most = _most_leaves(box.core)
            need = f"take ensembles of up to {most:,} leaves, and {box.name} has more"
        else:
            need = (
                "need trees, a linear model, naive Bayes or a net of the usual layers, and "
                f"{box.name} {self.net}"
            )
        if self.enumerator is not None:
            need += (
                f". Any model has them on a small discrete domain, but {self.enumerator.obstacle}"
            )
        if self.radius is not None and self.radius.fills_gaps:
            way_out = " A whole radius would keep columns of whole numbers discrete."
        raise InputError(f"{cause}. Proofs {need}.{way_out}")

    def sampler(self, game: Game, rows: Tensor) -> MonteCarlo:
        """The Monte Carlo oracle for some rows, on a job's copy of the game."""
        delta = self.delta if self.delta < 1 else _SAMPLED_DELTA
        outcomes = decision_of(game).outcomes(game, rows)
        marginals = self.marginals if self.has_columns else None
        return MonteCarlo(game, delta, self.seed, rows, outcomes, marginals=marginals)

    def cases(self, sampler: MonteCarlo, usual: int = USUAL_NODES) -> list[Case]:
        self.require_proofs("The model has changed, and has no proofs any more")
        assert self.prover is not None
        budget = self.budget or self.prover.budget(usual)
        cases = self.prover.cases(sampler.rows, sampler.outcomes, budget)
        return cases if self.radius is None else list(map(self.radius.narrowed, cases))

    def oracle(self, sampler: MonteCarlo) -> Oracle:
        if self.tree is not None:
            return self.tree.oracle(sampler.rows, sampler.outcomes)
        if self.counts_rows:
            return partial(joint_oracle, sampler)
        if self.convolution is not None:
            return self.convolution.oracle(sampler.rows, sampler.outcomes, self.delta)
        return sampler

    def range_oracle(self, sampler: MonteCarlo) -> Oracle:
        """For candidates with ranges."""
        if self.proves:
            return partial(proof_oracle, self.cases(sampler))
        return sampler if self.tree is None else self.oracle(sampler)

    @property
    def _is_product(self) -> bool:
        """Whether all rows share one distribution, with independent players."""
        return self.kind in PRODUCTS and self.radius is None

    @property
    def is_one_tree(self) -> bool:
        core = self.game.box.core
        return isinstance(core, TreeEnsemble) and len(core.roots) == 1


def _most_leaves(core: TreeEnsemble) -> int:
    return MAX_LEAVES if core.grids is None else MAX_OBLIVIOUS_LEAVES
