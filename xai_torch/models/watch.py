"""Notices that a model has been trained, refitted or edited, cheaply enough to ask on every call."""

import operator
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from xai_torch.models import boosters
from xai_torch.models.callables import CHECKSUM_BYTES, fingerprint

# A longer list is an ensemble's trees, which a fit replaces or adds to but never edits.
_MOST_OPENED = 16
# Of a longer list or dict, such as a vocabulary, only the length is compared.
_MOST_COMPARED = 4096


class _Members(NamedTuple):
    """What a list, a dict or an object's attributes held. The references also keep their ids from being reused."""

    holder: Any
    length: int
    keys: list[Any]
    values: list[Any]

    def is_same(self) -> bool:
        members = _members_of(self.holder)
        return len(members) == self.length and all(map(operator.is_, self._now(members), self.values))

    def changed_keys(self) -> list[Any]:
        now = self._now(_members_of(self.holder))
        return [key for key, new, old in zip(self.keys, now, self.values, strict=False) if new is not old]

    def _now(self, members: Any) -> Any:
        return members if isinstance(members, list) else map(members.get, self.keys)


class Watch:
    """Remembers a module, an estimator, or the models that a function refers to, as they are now.

    A fit binds new objects to an estimator's attributes, so those are compared by identity. Arrays, weights and
    boosters also change in place, so they have a digest.
    """

    def __init__(self, model: Any) -> None:
        self.model, self._was_changed = model, False
        self._record(())

    def has_changed(self) -> bool:
        if self._was_changed or not all(map(_Members.is_same, self._members)):
            return True
        return any(digest(part) != before for digest, part, before in self._digests)

    def settle(self) -> None:
        """Ignore what has changed while the model only predicted, such as a counter of its calls."""
        if not self.has_changed():
            return
        ignored: set[Hashable] = {id(part) for digest, part, before in self._digests if digest(part) != before}
        ignored -= {id(part) for _, part, _ in self._digests if isinstance(part, nn.Module)}
        for members in self._members:
            if isinstance(members.holder, list | dict) and not members.is_same():
                ignored.add(id(members.holder))
            ignored.update((id(members.holder), key) for key in members.changed_keys())
        self._record(ignored)

    def __getstate__(self) -> tuple[Any, bool]:
        # A copy of the model is made of other objects, so its watch starts anew.
        return self.model, self.has_changed()

    def __setstate__(self, state: tuple[Any, bool]) -> None:
        self.model, self._was_changed = state
        self._record(())

    def _record(self, ignored: Collection[Hashable]) -> None:
        self._members: list[_Members] = []
        self._digests: list[tuple[Callable[[Any], Any], Any, Any]] = []
        waiting = [self.model]
        seen = set(ignored)
        while waiting:
            if id(part := waiting.pop()) in seen:
                continue
            seen.add(id(part))
            if digest := _digest_for(part):
                self._digests.append((digest, part, digest(part)))
            if isinstance(part, FunctionType | MethodType | partial):
                waiting += _referred_models(part)
            elif isinstance(part, tuple):
                waiting += part[:_MOST_COMPARED]
            elif isinstance(part, list | dict) or (part is self.model and _has_attributes(part)) or _is_model(part):
                waiting += self._record_members(part, ignored)

    def _record_members(self, holder: Any, ignored: Collection[Hashable]) -> list[Any]:
        """Returns the members that are worth a look of their own."""
        if isinstance(holder, nn.Module):
            return []
        members = _members_of(holder)
        keys: list[Any] = []
        if len(members) <= _MOST_COMPARED:
            keys = list(range(len(members)) if isinstance(members, list) else members)
        keys = [key for key in keys if (id(holder), key) not in ignored]
        values = [members[key] for key in keys]
        self._members.append(_Members(holder, len(members), keys, values))
        # The steps of a pipeline are tuples, however many there are.
        is_ensemble = isinstance(holder, list) and len(holder) > _MOST_OPENED and not isinstance(holder[0], tuple)
        return [] if is_ensemble else values


def _members_of(holder: Any) -> Any:
    return holder if isinstance(holder, list | dict) else vars(holder)


def _has_attributes(part: Any) -> bool:
    return hasattr(part, "__dict__") and not isinstance(part, type)


def _is_model(part: Any) -> bool:
    methods = ("fit", "predict", "transform")
    is_table = hasattr(type(part), "__array__") or hasattr(type(part), "columns")
    is_estimator = _has_attributes(part) and not is_table and any(hasattr(type(part), name) for name in methods)
    return is_estimator or isinstance(part, nn.Module)


def _referred_models(function: Any) -> list[Any]:
    """The models that a function can reach by name, and the functions through which it may reach more."""
    return [part for part in _referred(function) if _is_model(part) or isinstance(part, MethodType | partial)]


def _referred(function: Any) -> Iterator[Any]:
    if isinstance(function, MethodType):
        yield function.__self__
    elif isinstance(function, partial):
        yield from (*function.args, *function.keywords.values(), function.func)
        yield from _referred(function.func)
    elif isinstance(function, FunctionType):
        yield from function.__defaults__ or ()
        yield from map(function.__globals__.get, function.__code__.co_names)
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:
                # The variable has no value yet.
                continue


def _digest_for(part: Any) -> Callable[[Any], Any] | None:
    if isinstance(part, nn.Module):
        return fingerprint
    if isinstance(part, np.ndarray):
        return _array_digest
    if type(part).__name__ == "Tree" and type(part).__module__.startswith("sklearn."):
        return _tree_digest
    if _is_model(part) and boosters.is_bare(part):
        return _xgboost_digest if boosters.library_of(part) == "xgboost" else _lightgbm_digest
    return None


def _array_digest(array: NDArray[Any]) -> int:
    if array.nbytes > CHECKSUM_BYTES and array.dtype.kind in "fiub":
        array = np.asarray(array.sum(int(np.argmax(array.shape))))
    # The bytes of an array of objects are their addresses.
    return zlib.crc32(array.tobytes())


def _tree_digest(tree: Any) -> list[int]:
    return [_array_digest(array) for array in (tree.value, tree.threshold, tree.children_left, tree.feature)]


def _xgboost_digest(booster: Any) -> tuple[Any, ...]:
    config = booster.save_config()
    # `load_model` leaves the Python object and often the configuration as they were, but not the gains.
    gains = booster.get_score(importance_type="weight" if '"gblinear"' in config else "total_gain")
    return config, booster.num_boosted_rounds(), booster.attr("best_iteration"), gains


def _lightgbm_digest(booster: Any) -> tuple[int, float, float]:
    return booster.num_trees(), booster.lower_bound(), booster.upper_bound()
