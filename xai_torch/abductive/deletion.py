"""Locally minimal reasons under any judge."""

import torch
from torch import Tensor

from xai_torch.abductive.judges import LOCAL, SUBSET, Found, Judge, Test, bar


def deletion_order(support: Tensor, costs: Tensor) -> Tensor:
    """`[rows, features]` the costliest feature first, and among equals the one with the least support."""
    order = support.argsort(dim=1, stable=True)
    return order.gather(1, costs[order].argsort(dim=1, descending=True, stable=True))


def delete(judge: Judge, mask: Tensor, order: Tensor, delta: float, risk: float) -> Found:
    """Delete features while the judge certifies the rest, and pass over them again until none goes."""
    n, d = mask.shape
    features = torch.arange(d, device=order.device)
    precision, refuted = order.new_ones(n, dtype=torch.float64), mask.new_ones(n)
    searching, sweep = mask.new_ones(n), 0
    # A proof is monotone: what could not go once never can.
    while searching.any() and not (delta == 1 and sweep):
        sweep += 1
        # The shares 1 / (s (s + 1)) sum to 1 over all sweeps, and each test has two bounds.
        share = risk / (sweep * (sweep + 1) * d * 2)
        before, refuted = mask, refuted | searching
        for position in range(d):
            doomed = mask & (features == order[:, position, None])
            chosen = (searching & doomed.any(1)).nonzero()[:, 0]
            if not len(chosen):
                continue
            low, high = judge(
                Test(chosen, (mask & ~doomed)[chosen], None, share, (0, sweep, position))
            )
            passed = chosen[low >= bar(delta)]
            mask = mask.index_copy(0, passed, (mask & ~doomed)[passed])
            precision = precision.index_copy(0, passed, low[low >= bar(delta)])
            refuted = refuted.index_copy(
                0, chosen, refuted[chosen] & ((high < bar(delta)) | (low >= bar(delta)))
            )
        searching = (mask != before).any(1)
    return Found(mask, precision, refuted * (SUBSET if delta == 1 else LOCAL))
