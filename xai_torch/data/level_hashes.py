"""The hash under which CatBoost stores a level: the low half of CityHash64, in its first version.

It is written out because a bundle must place new levels where CatBoost is not installed, and
because the packages of that name have later versions, which give other numbers.
"""

from numbers import Real
from typing import Any

import numpy as np

_WORD = 2**64 - 1
_K0, _K1, _K2, _K3 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_MIXER = 0x9DDFEA08EB382D69


def level_hash(level: Any) -> int:
    """A signed 32-bit number. A whole number or a boolean has the hash of its digits."""
    if isinstance(level, Real | np.bool_) and float(level).is_integer():
        level = int(level)  # type: ignore[arg-type]
    data = level if isinstance(level, bytes) else str(level).encode(errors="surrogatepass")
    if len(data) <= 32:
        value = _of_short(data)
    else:
        value = _of_medium(data) if len(data) <= 64 else _of_long(data)
    return (value + 2**31) % 2**32 - 2**31


def _read(data: bytes, start: int, size: int = 8) -> int:
    return int.from_bytes(data[start : start + size or None], "little")


def _rotated(word: int, bits: int) -> int:
    word &= _WORD
    return (word >> bits | word << 64 - bits) & _WORD


def _folded(word: int) -> int:
    word &= _WORD
    return word ^ word >> 47


def _mixed(first: int, second: int) -> int:
    return _folded((second ^ _folded((first ^ second) * _MIXER)) * _MIXER) * _MIXER


def _of_short(data: bytes) -> int:
    size = len(data)
    if size > 16:
        a, b = _read(data, 0) * _K1, _read(data, 8)
        c, d = _read(data, -8) * _K2, _read(data, -16) * _K0
        first = _rotated(a - b, 43) + _rotated(c, 30) + d
        return _mixed(first, a + _rotated(b ^ _K3, 20) - c + size)
    if size > 8:
        last = _read(data, -8)
        return _mixed(_read(data, 0), _rotated(last + size, size)) ^ last
    if size > 3:
        return _mixed(size + 8 * _read(data, 0, 4), _read(data, -4, 4))
    if size:
        return _folded((data[0] + 256 * data[size // 2]) * _K2 ^ (size + 4 * data[-1]) * _K3) * _K2
    return _K2


def _of_medium(data: bytes) -> int:
    def half(seed: int, start: int, last: int) -> tuple[int, int]:
        once = seed + _read(data, start)
        twice = once + _read(data, start + 8)
        turns = _rotated(seed + last, 52) + _rotated(seed, 37) + _rotated(once, 7)
        return twice + last, turns + _rotated(twice, 31)

    front = half(_read(data, 0) + (len(data) + _read(data, -16)) * _K0, 8, _read(data, 24))
    back = half(_read(data, 16) + _read(data, -32), -24, _read(data, -8))
    both = _folded((front[0] + back[1]) * _K2 + (back[0] + front[1]) * _K0)
    return _folded(both * _K0 + front[1]) * _K2


def _of_long(data: bytes) -> int:
    def block(start: int, a: int, b: int) -> tuple[int, int]:
        words = [_read(data, start + 8 * i) for i in range(4)]
        first, total = a + words[0], a + sum(words[:3])
        return total + words[3], _rotated(b + first + words[3], 21) + _rotated(total, 44) + first

    y = _read(data, -16) ^ _K1
    v, w = block(-64, len(data), y), block(-32, len(data) * _K1, _K0)
    z = (_read(data, -56) ^ _K0) + _folded(v[1]) * _K1
    x, y = _rotated(z + _read(data, 0), 39) * _K1, _rotated(y, 33) * _K1
    for start in range(0, len(data) - 64, 64):
        x = _rotated(x + y + v[0] + _read(data, start + 16), 37) * _K1 ^ w[1]
        y = _rotated(y + v[1] + _read(data, start + 48), 42) * _K1 ^ v[0]
        z = _rotated(z ^ w[0], 33)
        v, w = block(start, v[1] * _K1 & _WORD, x + w[0]), block(start + 32, z + w[1], y)
        x, z = z, x
    return _mixed(_mixed(v[0], w[0]) + _folded(y) * _K1 + z, _mixed(v[1], w[1]) + x)
