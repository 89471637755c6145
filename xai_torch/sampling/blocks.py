"""Work in blocks, so that its memory is bounded."""

from collections.abc import Iterator


def blocks_of(count: int, size: int) -> Iterator[slice]:
    """One empty block when there is no work, so that a result still has its shape."""
    return (slice(start, start + size) for start in range(0, count or 1, size))
