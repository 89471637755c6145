"""Terms of an ANOVA: sets of players, as their sorted positions."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from xai_torch.data.elements import own_name
from xai_torch.errors import InputError, listing, require_list

MAX_ORDER = 4

Term = tuple[int, ...]
NamedTerm = tuple[str, ...]


def positions_of(terms: Iterable[Any], names: Sequence[str]) -> list[Term]:
    """Read users' terms: tuples of the players' `names`, or a bare name for a single player."""
    require_list("terms", terms, "tuples of players")
    position_of = {name: position for position, name in enumerate(names)}
    found = []
    for term in [terms] if isinstance(terms, str) else terms:
        members = [str(name) for name in term] if isinstance(term, tuple | list) else [str(term)]
        members = [own_name(name, names) for name in members]
        unknown = [repr(name) for name in members if name not in position_of]
        if unknown:
            raise InputError(
                f"The term {term!r} names {listing(unknown)}, which is no player. "
                f"Players: {listing(names)}."
            )
        if not 1 <= len(set(members)) == len(members) <= MAX_ORDER:
            raise InputError(f"A term has 1 to {MAX_ORDER} different players, unlike {term!r}.")
        found.append(tuple(sorted(position_of[name] for name in members)))
    return found


def named(term: Term, names: Sequence[str]) -> NamedTerm:
    return tuple(names[position] for position in term)


def subsets(term: Term) -> list[Term]:
    """By size, from the empty set up to the term itself."""
    return [subset for size in range(len(term) + 1) for subset in combinations(term, size)]


def closure(terms: Iterable[Term]) -> list[Term]:
    """The terms with all their parts, by order."""
    parts = {part for term in terms for part in subsets(term)[1:]}
    return sorted(parts, key=lambda term: (len(term), term))
