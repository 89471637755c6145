"""Notices that a model has been trained, refitted or edited, cheaply enough for every call."""

import argparse
import operator
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from xai_torch.models import boosters
from xai_torch.models.reach import class_members, is_from_library, referred

# A longer list is an ensemble's trees, which a fit replaces or adds to but never edits.
_MOST_OPENED = 16
# Of a longer list or dict, such as a vocabulary, only the length is compared.
_MOST_COMPARED = 4096
# A larger array is summed, which is several times faster than a checksum.
CHECKSUM_BYTES = 2**18
_CACHED_TABLES = 3
# How many plain objects deep a module is read, as in `self.config.head.temperature`.
_MODULE_DEPTH = 3
# `fingerprint` reads torch's own attributes. The train flag and a trainer change no answer.
_NO_SETTINGS = {*vars(nn.Module()), "_trainer", "_fabric"}
Found = TypeVar("Found")
_FUNCTIONS = (FunctionType, MethodType, partial)


class _Members(NamedTuple):
    """What a list, a dict or an object held. The references keep their ids from being reused."""

    holder: Any
    length: int
    keys: list[Any]
    values: list[Any]

    def is_same(self) -> bool:
        members = _members_of(self.holder)
        if len(members) != self.length:
            return False
        return all(map(operator.is_, self._now(members), self.values))

    def changed_keys(self) -> list[Any]:
        now = self._now(_members_of(self.holder))
        triples = zip(self.keys, now, self.values, strict=False)
        return [key for key, new, old in triples if new is not old]

    def _now(self, members: Any) -> Any:
        return members if isinstance(members, list) else map(members.get, self.keys)


class Watch:
    """Remembers a module, an estimator, or all that a function refers to, as they are now.

    A fit or an edit binds new objects to attributes, so those are compared by identity. Arrays,
    weights and boosters also change in place, so they have a digest.

    Args:
        plain_attributes: Whether a module's count too. Its calls may write to some: see `settle`.
    """

    def __init__(self, model: Any, plain_attributes: bool = True) -> None:
        self.model, self._plain_attributes, self._was_changed = model, plain_attributes, False
        self._record(())

    def has_changed(self) -> bool:
        if self._was_changed or not all(map(_Members.is_same, self._members)):
            return True
        return any(digest(part) != before for digest, part, before in self._digests)

    @property
    def modules(self) -> list[nn.Module]:
        return [part for _, part, _ in self._digests if isinstance(part, nn.Module)]

    @property
    def estimators(self) -> list[Any]:
        """Each comes before its own steps and members."""
        holders = (members.holder for members in self._members)
        return [one for one in holders if _is_model(one) and not isinstance(one, nn.Module)]

    def settle(self, predict: Callable[[], object] | None = None) -> None:
        """Ignore what has changed while the model only predicted, such as a count of calls.

        Args:
            predict: Calls the model, in case nothing has since the watch began.
        """
        if predict is not None and self._may_keep_notes and not self._has_new_notes():
            predict()
        if not self._has_new_notes():
            return
        changed = [part for digest, part, before in self._digests if digest(part) != before]
        weights = nn.Module | nn.Parameter
        ignored: set[Hashable] = {id(part) for part in changed if not isinstance(part, weights)}
        for members in self._members:
            if isinstance(members.holder, list | dict) and not members.is_same():
                ignored.add(id(members.holder))
            ignored.update((id(members.holder), key) for key in members.changed_keys())
        self._record(ignored)

    @property
    def _may_keep_notes(self) -> bool:
        """Torch's own layers keep none, but for a weight that is computed, as in pruning."""
        holders = (members.holder for members in self._members if members.length)
        return len(self._digests) > 1 or not all(
            isinstance(one, nn.Module) and is_from_library(type(one)) for one in holders
        )

    def _has_new_notes(self) -> bool:
        """`has_changed` but for modules' weights, which take a wait on an accelerator."""
        return not all(map(_Members.is_same, self._members)) or any(
            digest(part) != before
            for digest, part, before in self._digests
            if digest is not fingerprint
        )

    def __getstate__(self) -> tuple[Any, bool, bool]:
        # A copy of the model is made of other objects, so its watch starts anew.
        return self.model, self._plain_attributes, self.has_changed()

    def __setstate__(self, state: tuple[Any, bool, bool]) -> None:
        self.model, self._plain_attributes, self._was_changed = state
        try:
            self._record(())
            self._was_changed |= (
                _has_attributes(self.model) and _is_model(self.model) and not vars(self.model)
            )
        except AttributeError:
            # A model that holds its own explainer is not whole yet.
            self._was_changed = True

    def _record(self, ignored: Collection[Hashable]) -> None:
        self._members: list[_Members] = []
        self._digests: list[tuple[Callable[[Any], Any], Any, Any]] = []
        # Each part comes with how many of the user's plain objects may still be opened from there.
        waiting = [(self.model, 1)]
        seen = set(ignored)
        while waiting:
            part, depth = waiting.pop()
            if id(part) in seen:
                continue
            seen.add(id(part))
            if sparse.issparse(part):
                # A DOK matrix is a dict, but cannot be read as one.
                continue
            digest = _digest_for(part)
            if digest:
                self._digests.append((digest, part, digest(part)))
            members: Iterable[Any] = ()
            if isinstance(part, nn.Module):
                layers = {id(layer): layer for layer in modules_of(part)}
                # The digest covers these.
                seen.update(layers, map(id, state_of(part)))
                members, depth = self._record_attributes(layers.values(), ignored), _MODULE_DEPTH
            elif isinstance(part, _FUNCTIONS):
                members, depth = self._record_members(part, ignored), 1
            elif isinstance(part, tuple):
                members = part[:_MOST_COMPARED]
            elif isinstance(part, list | dict):
                members = self._record_members(part, ignored)
            elif _is_opened(part, depth) or (part is self.model and _has_attributes(part)):
                members, depth = self._record_members(part, ignored), max(depth - 1, 0)
            waiting += ((member, depth) for member in members)

    def _record_attributes(
        self, layers: Iterable[nn.Module], ignored: Collection[Hashable]
    ) -> list[Any]:
        """Likewise for layers and their classes. This package's own have only caches there."""
        if not self._plain_attributes:
            return []
        layers = [one for one in layers if not type(one).__module__.startswith("xai_torch.")]
        kinds = filter(class_members, dict.fromkeys(map(type, layers)))
        return [
            member
            for holder in (*layers, *kinds)
            for member in self._record_members(holder, ignored)
        ]

    def _record_members(self, holder: Any, ignored: Collection[Hashable]) -> list[Any]:
        """Returns the members that are worth a look of their own."""
        members = _members_of(holder)
        keys: list[Any] = []
        if len(members) <= _MOST_COMPARED:
            keys = list(range(len(members)) if isinstance(members, list) else members)
        if isinstance(holder, nn.Module):
            keys = [key for key in keys if key not in _NO_SETTINGS]
        keys = [key for key in keys if (id(holder), key) not in ignored]
        keys = [key for key in keys if id(members[key]) not in ignored]
        values = [members[key] for key in keys]
        self._members.append(_Members(holder, len(members), keys, values))
        # The steps of a pipeline are tuples, however many there are.
        is_long = isinstance(holder, list) and len(holder) > _MOST_OPENED
        return [] if is_long and not isinstance(holder[0], tuple) else values


class OutputCache(Generic[Found]):
    """What a model gave on the last few whole tables, kept until the model changes."""

    def __init__(self) -> None:
        self._entries: list[tuple[Watch, Tensor, Found]] = []

    def get(self, model: Any, rows: Tensor, compute: Callable[[Tensor], Found]) -> Found:
        """`compute(rows)`. `model` is what could change it, if anything."""
        for watch, known, outputs in self._entries:
            is_alike = known.shape == rows.shape and known.device == rows.device
            is_same = known is rows or (is_alike and _same_bits(known, rows))
            if is_same and not watch.has_changed():
                return outputs
        watch = Watch(model)
        # What is made in inference mode could never take part in a gradient.
        with torch.inference_mode(False):
            outputs = compute(rows)
        watch.settle()
        self._entries = [(watch, rows, outputs), *self._entries[: _CACHED_TABLES - 1]]
        return outputs


def _same_bits(first: Tensor, second: Tensor) -> bool:
    """A missing value equals itself, and no table of differences is made."""
    return first.dtype == second.dtype and first.view(torch.int64).equal(second.view(torch.int64))


def _members_of(holder: Any) -> Any:
    if isinstance(holder, list | dict):
        return holder
    if isinstance(holder, type):
        return class_members(holder)
    return referred(holder) if isinstance(holder, _FUNCTIONS) else vars(holder)


def _has_attributes(part: Any) -> bool:
    return hasattr(part, "__dict__") and not isinstance(part, type)


def _is_model(part: Any) -> bool:
    methods = ("fit", "predict", "transform")
    is_table = hasattr(type(part), "__array__") or hasattr(type(part), "columns")
    is_object = _has_attributes(part) and not is_table
    is_estimator = is_object and any(hasattr(type(part), name) for name in methods)
    return is_estimator or isinstance(part, nn.Module)


def _is_opened(part: Any, depth: int) -> bool:
    """A model is, and while the `depth` lasts, an object such as a service or a configuration."""
    # A model may hold its own explainer, whose rebuild must not count as a change.
    if not _has_attributes(part) or isinstance(vars(part).get("_watch"), Watch):
        return False
    is_namespace = isinstance(part, SimpleNamespace | argparse.Namespace)
    return _is_model(part) or (depth > 0 and (is_namespace or not is_from_library(type(part))))


def _digest_for(part: Any) -> Callable[[Any], Any] | None:
    if isinstance(part, nn.Module):
        return fingerprint
    if isinstance(part, Tensor):
        return _tensor_digest
    if isinstance(part, np.ndarray):
        return _array_digest
    if isinstance(part, set):
        return frozenset if len(part) <= _MOST_COMPARED else len
    if type(part).__name__ == "Tree" and type(part).__module__.startswith("sklearn."):
        return _tree_digest
    if _is_model(part) and hasattr(part, "get_leaf_values") and boosters.library_of(part):
        return _catboost_digest
    if _is_model(part) and boosters.is_bare(part):
        return _xgboost_digest if boosters.library_of(part) == "xgboost" else _lightgbm_digest
    return None


def _tensor_digest(tensor: Tensor) -> Hashable:
    """None if it has no numbers to read: FSDP frees its views, and `vmap` leaves shells behind."""
    with suppress(RuntimeError):
        if tensor.layout != torch.strided or tensor.untyped_storage().nbytes():
            return tensors_fingerprint([tensor])
    return None


def _array_digest(array: NDArray[Any]) -> int:
    if array.nbytes > CHECKSUM_BYTES and array.dtype.kind in "fiub":
        array = np.asarray(array.sum(int(np.argmax(array.shape))))
    # The bytes of an array of objects are their addresses.
    return zlib.crc32(array.tobytes())


def _tree_digest(tree: Any) -> list[int]:
    return list(map(_array_digest, (tree.value, tree.threshold, tree.children_left, tree.feature)))


def _xgboost_digest(booster: Any) -> tuple[Any, ...]:
    config = booster.save_config()
    # `load_model` leaves the object and often the configuration as they were, but not the gains.
    gains = booster.get_score(importance_type="weight" if '"gblinear"' in config else "total_gain")
    return config, booster.num_boosted_rounds(), booster.attr("best_iteration"), gains


def _lightgbm_digest(booster: Any) -> tuple[int, float, float]:
    return booster.num_trees(), booster.lower_bound(), booster.upper_bound()


def _catboost_digest(model: Any) -> tuple[Any, ...]:
    if not model.is_fitted():
        return ()
    notes = map(model.get_metadata().get, ("model_guid", "binclass_probability_threshold"))
    leaves = zlib.crc32(model.get_leaf_values())
    return leaves, model.get_scale_and_bias(), model.feature_names_, *notes


def modules_of(module: nn.Module) -> list[nn.Module]:
    """`modules()`, but with repeats. That builds names, which slows a one-row explanation."""
    parts = [module]
    for child in module._modules.values():
        parts += () if child is None else modules_of(child)
    return parts


def state_of(module: nn.Module) -> Iterator[Tensor]:
    """The parameters, then the buffers."""
    parts = modules_of(module)
    holders: list[Mapping[str, Tensor | None]] = [part._parameters for part in parts]
    holders += [part._buffers for part in parts]
    return (tensor for holder in holders for tensor in holder.values() if tensor is not None)


def device_of(module: nn.Module) -> torch.device | None:
    """Where a module takes its inputs. Offloaded weights lie on `meta` between its calls."""
    return next((tensor.device for tensor in state_of(module) if not tensor.is_meta), None)


def fingerprint(module: nn.Module) -> Hashable:
    """A value that changes with the module's weights, statistics, kinds of layers or hooks."""
    parts = modules_of(module)
    hooks = [
        key
        for part in parts
        if part._forward_pre_hooks or part._forward_hooks
        for key, hook in (*part._forward_pre_hooks.items(), *part._forward_hooks.items())
        if not _is_own(hook)
    ]
    return *map(type, parts), *hooks, tensors_fingerprint(state_of(module))


def _is_own(hook: Any) -> bool:
    """This package's hooks come and go with a call, perhaps in another thread."""
    function = hook.func if isinstance(hook, partial) else hook
    return (getattr(function, "__module__", None) or "").startswith("xai_torch.")


def tensors_fingerprint(tensors: Iterable[Tensor]) -> Hashable:
    """A value that changes with the numbers in the tensors."""
    checksums, large = [], []
    for tensor in tensors:
        if is_lazy(tensor) or tensor.is_meta:
            continue
        if hasattr(tensor, "to_local"):
            # Of a sharded weight, this process sees its own part without a word to the others.
            # That may be none or all of it, yet all must see it change or be gathered: a process
            # that rebuilt an explainer alone would wait in the model for ever.
            checksums.append(tensor._version)
            tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        is_small = is_plain and tensor.is_cpu and tensor.nbytes <= CHECKSUM_BYTES
        if is_small and tensor.dtype in (torch.float32, torch.float64, torch.int64):
            # Memory that NumPy has seen can never be resized, and FSDP frees weights that way.
            checksums.append(zlib.crc32(tensor.detach().clone().numpy().tobytes()))
        else:
            large.append(tensor)
    # Versions catch ordinary updates, and sums those made through `.data`, which bump no version.
    versions = [0 if tensor.is_inference() else tensor._version for tensor in large]
    sums = [tensor.detach().sum(dtype=torch.float32).to(large[0].device) for tensor in large]
    totals = torch.stack(sums).nan_to_num().tolist() if sums else []
    return (*checksums, *versions, *totals)
