"""A module whose buffers are lookup tables."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn


class TableModule(nn.Module):
    """Tables keep their dtype when a model around them is cast, and take their size from a state that is loaded."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(table: Tensor) -> Tensor:
            return other if (other := fn(table)).dtype == table.dtype else table.to(other.device)

        super()._apply(moved, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any
    ) -> None:
        # First, since it may refuse the state.
        if (extra := state_dict.get(f"{prefix}_extra_state")) is not None:
            self.set_extra_state(extra)
        for name, table in self.named_buffers():
            if prefix + name in state_dict:
                table.data = table.new_empty(state_dict[prefix + name].shape)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
