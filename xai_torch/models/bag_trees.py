"""A bag's trees, cut down to the splits on one row's entries, for the exact algorithms."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from xai_torch.models.trees import Nodes, TreeEnsemble


@dataclass(frozen=True)
class BagTrees:
    """`trees` are on the CPU, and their features are the bag's `columns`, which are in order."""

    trees: TreeEnsemble
    columns: NDArray[np.int64]

    def on_entries(self, columns: list[int], absent: float) -> TreeEnsemble:
        """The trees over these columns, where every other one has no entry."""
        trees = self.trees
        feature, children = trees.feature.numpy(), trees.branches.numpy()
        threshold, missing_right = trees.threshold.numpy(), trees.missing_right.numpy()
        places = np.searchsorted(columns, self.columns).clip(max=len(columns) - 1)
        is_entry = np.array(columns)[places] == self.columns

        # A split on another column always goes one way, so it is passed over.
        nodes = np.arange(len(feature))
        goes_right = missing_right if np.isnan(absent) else absent > threshold
        reached = np.where(is_entry[feature], nodes, children[nodes, goes_right.astype(int)])
        for _ in range(trees.depth.bit_length()):
            reached = reached[reached]
        roots, children = reached[trees.roots.numpy()], reached[children]

        is_kept, level = np.zeros(len(nodes), bool), roots
        while len(level := np.unique(level[~is_kept[level]])):
            is_kept[level] = True
            level = children[level].ravel()
        number = is_kept.cumsum() - 1
        parts = places[feature], threshold, missing_right, children, np.full(len(nodes), -1)
        kept = Nodes(*parts, trees.value.numpy()).take(nodes[is_kept])
        return TreeEnsemble(
            replace(kept, children=number[kept.children]),
            [],
            np.zeros(len(columns), np.int64),
            number[roots],
            trees.first_output.numpy(),
            trees.base.numpy(),
            trees.divisor,
            trees.link_name,
        )
