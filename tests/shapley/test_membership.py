"""Rules on membership at scale."""

import numpy as np
import pytest
from scipy.special import beta
from scipy.stats import chisquare

import xai_torch as xt
from scripts.reproduction.shapley import planted_cnf
from tests.costs import long
from tests.oracles import shapley as oracle
from tests.samples import Recorder, bumpy
from xai_torch.rules.language import clauses_of
from xai_torch.shapley import samplers
from xai_torch.shapley.membership import ReducedGame
from xai_torch.shapley.samplers import Rounds

pytestmark = pytest.mark.filterwarnings("ignore:The rules le")


def explained(d, cnf, rows=3, background=4, **options):
    data = np.random.default_rng(0).normal(size=(rows + background, d))
    rules = xt.Rules.from_cnf(cnf)
    return xt.LogicSHAP(bumpy(d), data, rules=rules, background=data[rows:], **options).explain(
        data[:rows]
    )


def players_of(d, cnf):
    names = [f"x{j}" for j in range(d)]
    rules = [(rule, clauses_of(rule, names)) for rule in xt.Rules.from_cnf(cnf)]
    return ReducedGame.of(rules, np.ones(d, bool))


def error(result, truth):
    return result.recovery(truth.values)["relative_error"].mean()


def test_counts_agree_with_brute_force():
    for seed in range(60):
        cnf = planted_cnf(9, seed % 14 + 1, 2, seed) + planted_cnf(9, seed % 20, 3, seed)
        count = sum(oracle.satisfies(s, cnf) for s in range(2**10))
        assert samplers.Compiled.of(players_of(10, cnf)).feasible == count


def test_counts_pass_the_range_of_a_float():
    # No two neighbours in a chain: the Fibonacci numbers.
    earlier, count = 1, 2
    for _ in range(1499):
        earlier, count = count, earlier + count
    diagrams = samplers.compiled(
        [frozenset([-i, -i - 1]) for i in range(1, 1500)], samplers.MAX_NODES
    )
    assert [diagram.count() for diagram in diagrams] == [count]
    assert count > 1e308


@pytest.mark.parametrize(
    "sampler", [samplers.Compiled.of, samplers.Compiled.listed, samplers.Chains]
)
@pytest.mark.parametrize("seed", [0, *map(long, (1, 2, 3))])
def test_coalitions_are_drawn_with_their_shapley_weights(sampler, seed):
    players = players_of(6, [*planted_cnf(4, 2, 2, seed), *planted_cnf(4, 2, 3, seed), [-5, 6]])
    m, owners = players.bound, np.flatnonzero(players.has_pair[: players.bound]).tolist()
    known, _ = sampler(players).draw(owners, Rounds(3000, 5, np.random.default_rng(0)))
    for owner, coalitions in zip(owners, known, strict=True):
        pairs = [
            s
            for s in range(2**m)
            if not s >> owner & 1
            and all(oracle.satisfies(t, players.clauses) for t in (s, s | 1 << owner))
        ]
        weights = np.array([beta(s.bit_count() + 1, m - s.bit_count()) for s in pairs])
        counts = np.bincount(coalitions @ 2 ** np.arange(m) & ~(1 << owner), minlength=2**m)[pairs]
        assert counts.sum() == 3000
        assert chisquare(counts, 3000 * weights / weights.sum()).pvalue > 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_sampled_values_agree_with_enumeration(seed):
    cnf = planted_cnf(14, seed + 1, 2, seed) + planted_cnf(14, seed, 3, seed)
    truth, sampled = (explained(14, cnf, budget=budget) for budget in (2**14, 500))
    assert (truth.design, sampled.design, sampled.status) == ("enumeration", "flips", truth.status)
    assert error(sampled, truth) < 0.08


DISCONNECTED = {
    "antichain": [[-i, -j] for i in range(1, 6) for j in range(1, i)] + [[1, 2, 3, 4, 5], [-6, 7]],
    "parity": [[1, 2, 3], [1, -2, -3], [-1, 2, -3], [-1, -2, 3], [-1, 4, 5], [-6, -7, 2]],
    "two islands": [[-1, j] for j in (2, 3, 4)]
    + [[1, -j] for j in (2, 3)]
    + [[-5, -1], [5, 1], [-6, 5], [-7, 1]],
}


@pytest.mark.parametrize(
    "cnf",
    [
        *DISCONNECTED.values(),
        planted_cnf(14, 10, 2, 10),
        planted_cnf(14, 20, 3, 20),
        long(planted_cnf(14, 40, 3, 40)),
    ],
    ids=[*DISCONNECTED, "2-CNF", "3-CNF", "dense 3-CNF"],
)
def test_gibbs_comes_close_to_enumeration(cnf):
    truth, sampled = explained(14, cnf, budget=2**14), explained(14, cnf, design="gibbs")
    assert (sampled.design, sampled.exact, sampled.status) == ("gibbs", False, truth.status)
    assert error(sampled, truth) < 0.05
    assert 1 <= sampled.convergence < 1.1


def test_a_hundred_rules_on_a_hundred_features_compile_and_only_feasible_coalitions_are_asked():
    cnf, model = planted_cnf(100, 100, 2), Recorder(lambda x: x @ np.arange(100.0))
    result = xt.LogicSHAP(model, np.zeros((1, 100)), rules=xt.Rules.from_cnf(cnf)).explain(
        np.ones((1, 100))
    )
    assert (result.design, result.convergence) == ("flips", None)
    inner = [row for row in np.vstack(model.tables) if 0 < row.sum() < 100]
    assert len(inner) > 1000
    assert all(
        oracle.satisfies(sum(1 << j for j in np.flatnonzero(row).tolist()), cnf) for row in inner
    )
    plays = np.array(result.status) == "ok"
    np.testing.assert_allclose(result.raw_values[0, plays], np.arange(100.0)[plays], atol=1e-9)


@pytest.mark.long
def test_a_dense_cnf_falls_back_to_gibbs_and_says_so():
    slopes, cnf = np.arange(1.0, 61), planted_cnf(60, 130, 3)
    shap = xt.LogicSHAP(lambda x: x @ slopes, np.zeros((1, 60)), rules=xt.Rules.from_cnf(cnf))
    result = shap.explain(np.ones((1, 60)))
    assert result.design == "gibbs" and result.convergence <= 1.1
    assert (
        f"Gibbs chains drew them, not an exact sampler. Their R-hat is {result.convergence:.3f}"
        in str(result)
    )
    plays = np.array(result.status) == "ok"
    assert plays.sum() > 50
    np.testing.assert_allclose(result.raw_values[0, plays], slopes[plays])


def test_rules_that_do_not_compile_fall_back_to_gibbs(monkeypatch):
    monkeypatch.setattr(samplers, "MAX_NODES", 0)
    cnf = planted_cnf(14, 10, 2, 10)
    truth, sampled = explained(14, cnf, budget=2**14), explained(14, cnf, budget=600)
    assert sampled.design == "gibbs" and error(sampled, truth) < 0.1


@pytest.fixture
def stuck_chains(monkeypatch):
    from xai_torch.shapley import gibbs

    monkeypatch.setattr(
        gibbs,
        "run_chain",
        lambda graph, state, owner, weights, moves, _: np.tile(state > 0, (moves, 1)),
    )
    monkeypatch.setattr(samplers, "_ALL_MOVES", 0)
    monkeypatch.setattr(samplers, "MAX_NODES", 0)


@pytest.mark.parametrize("design", ["auto", "gibbs"])
def test_chains_that_disagree_give_way_to_a_list_of_the_coalitions(stuck_chains, design):
    cnf = planted_cnf(14, 20, 3, 20)
    truth, sampled = explained(14, cnf, budget=2**14), explained(14, cnf, budget=600, design=design)
    assert (sampled.design, sampled.convergence) == ("flips", None)
    assert error(sampled, truth) < 0.05


def test_chains_that_disagree_are_refused_where_nothing_else_serves(stuck_chains, monkeypatch):
    monkeypatch.setattr(samplers, "_MOST_LISTED", 10)
    with pytest.raises(xt.InputError, match="chains over them do not agree"):
        explained(14, planted_cnf(14, 20, 3, 20), budget=600)
