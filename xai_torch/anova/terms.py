"""Terms: sets of features, as sorted column positions."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from xai_torch.errors import InputError, listing

MAX_ORDER = 4
# An interaction with this much of its score in one larger term is really that term.
DOMINANT_SHARE = 0.75

Term = tuple[int, ...]
NamedTerm = tuple[str, ...]


def positions_of(terms: Iterable[Any], names: Sequence[str]) -> list[Term]:
    """Users' terms: tuples of names, or a bare name for a single feature."""
    position_of = {name: position for position, name in enumerate(names)}
    found = []
    for term in [terms] if isinstance(terms, str) else terms:
        members = [str(name) for name in term] if isinstance(term, tuple | list) else [str(term)]
        if unknown := [repr(name) for name in members if name not in position_of]:
            raise InputError(
                f"The term {term!r} names {listing(unknown)}, which is no feature. Features: {listing(names)}."
            )
        if not 1 <= len(set(members)) == len(members) <= MAX_ORDER:
            raise InputError(f"A term has 1 to {MAX_ORDER} different features, unlike {term!r}.")
        found.append(tuple(sorted(position_of[name] for name in members)))
    return found


def named(term: Term, names: Sequence[str]) -> NamedTerm:
    return tuple(names[position] for position in term)


def subsets(term: Term) -> list[Term]:
    """From the empty set up to the term itself."""
    return [subset for size in range(len(term) + 1) for subset in combinations(term, size)]


def closure(terms: Iterable[Term]) -> list[Term]:
    """The terms with all their parts, by order."""
    return sorted(
        {part for term in terms for part in subsets(term)[1:]}, key=lambda term: (len(term), term)
    )


def maximal(terms: Sequence[Term]) -> list[Term]:
    inner = {part for term in terms for part in subsets(term)[:-1]}
    return [term for term in terms if term not in inner]


def extensions(kept: Sequence[Term]) -> list[Term]:
    """The sets that are one feature larger, and all of whose subsets one smaller are among `kept`."""
    known = set(kept)
    joined = ((*a, b[-1]) for a, b in combinations(sorted(kept), 2) if a[:-1] == b[:-1])
    return [term for term in joined if known.issuperset(combinations(term, len(term) - 1))]
