"""What a function, or a module's `forward`, can reach by name."""

import dis
import inspect
import sys
import sysconfig
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# Their functions and plain objects hold nothing that a user trains.
_LIBRARIES = {"lightgbm", "narwhals", "numpy", "pandas", "polars", "scipy", "sklearn", "torch"}
_LIBRARIES |= {"catboost", "xai_torch", "xgboost"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def referred(function: FunctionType | MethodType | partial[Any]) -> dict[Any, Any]:
    """What a function can reach by name. Binding a name anew changes the function too."""
    if isinstance(function, MethodType):
        return {"self": function.__self__, "function": function.__func__}
    if isinstance(function, partial):
        return {**dict(enumerate(function.args)), **function.keywords, ("function",): function.func}
    if is_from_library(function):
        return {}
    names = _names(function.__code__, ("LOAD_GLOBAL",))
    found: dict[Any, Any] = {name: function.__globals__.get(name) for name in names}
    defaults = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    found |= {("default", key): value for key, value in defaults}
    for i, cell in enumerate(function.__closure__ or ()):
        # The variable may have no value yet.
        with suppress(ValueError):
            found[i] = cell.cell_contents
    inert = ModuleType | None
    return {name: value for name, value in found.items() if not isinstance(value, inert)}


@lru_cache(256)
def _names(code: CodeType, operations: tuple[str, ...]) -> tuple[str, ...]:
    """Also those in its comprehensions and inner functions."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names(constant, operations)
    return tuple(names)


def is_from_library(part: Any) -> bool:
    home = (getattr(part, "__module__", None) or "").partition(".")[0]
    return home in _LIBRARIES or home in sys.stdlib_module_names


def class_members(kind: type) -> dict[str, Any]:
    """The attributes and methods of a user's class of layers that its `forward` can reach."""
    return {name: _own_member(kind, name) for name in _reached_names(kind)}


@lru_cache(256)
def _reached_names(kind: type) -> tuple[str, ...]:
    """Other methods, such as a training step, read much that changes no answer."""
    names = [] if _own_member(kind, "forward") is None else ["forward"]
    for name in names:
        member = _own_member(kind, name)
        if isinstance(member, FunctionType):
            used = _names(member.__code__, ("LOAD_ATTR", "LOAD_METHOD"))
            names += sorted(set(used).intersection(_own_names(kind)).difference(names))
    return tuple(names)


def _own_member(kind: type, name: str) -> Any:
    """A method comes as its plain function."""
    found = (vars(base)[name] for base in _own_bases(kind) if name in vars(base))
    member: Any = next(found, None)
    if isinstance(member, property):
        return member.fget
    is_function = isinstance(member, FunctionType | staticmethod | classmethod)
    return inspect.unwrap(member) if is_function else member


def _own_names(kind: type) -> set[str]:
    return {name for base in _own_bases(kind) for name in vars(base)}


@lru_cache(256)
def _own_bases(kind: type) -> tuple[type, ...]:
    """Without those of installed packages, whose globals are no settings of a model."""

    def is_installed(base: type) -> bool:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        return is_from_library(base) or file.startswith(_INSTALLED)

    return tuple(base for base in kind.__mro__ if not is_installed(base))
