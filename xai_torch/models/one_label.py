"""One label of a converted multi-label model, as a model of one sum for the exact algorithms."""

import copy

import torch

from xai_torch.models.box import BlackBox, Core
from xai_torch.models.dense import Dense, Numbers
from xai_torch.models.trees import TreeEnsemble


def cut_to_label(box: BlackBox) -> BlackBox:
    """The box itself, unless it reads one label of a converted model that still gives them all."""
    label, core = box.outputs.label, box.core
    if label is None or box.full_core is not core or not isinstance(core, TreeEnsemble | Dense):
        return box
    cut = box.with_outputs(box.outputs)
    cut.core = _trees(core, label[0]) if isinstance(core, TreeEnsemble) else _dense(core, label[0])
    cut.core.refuses_missing, cut.core.batch_size = core.refuses_missing, core.batch_size
    cut.core_of_all_labels = core
    return cut


def _trees(trees: TreeEnsemble, label: int) -> Core:
    """A tree adds to one output, or to all."""
    buffers, width = dict(trees.named_buffers()), trees.value.shape[1]
    adds_to_it = trees.first_output == label // width * width
    buffers |= {name: buffers[name][adds_to_it] for name in ("roots", "depths")}
    buffers["first_output"] = torch.zeros_like(buffers["roots"])
    buffers["value"] = trees.value[:, label % width, None].contiguous()
    buffers["base"] = trees.base[label, None]
    return TreeEnsemble.from_buffers(buffers, trees.divisor, trees.link_name)


def _dense(dense: Dense, label: int) -> Core:
    cut = copy.deepcopy(dense)
    if len(cut.layers):
        last = [(cut.layers[-1], "weight"), (cut.layers[-1], "bias")]
    else:
        last = [(one, "weight" if isinstance(one, Numbers) else "table") for one in cut.shares]
        last.append((cut, "bias"))
    for part, name in last:
        setattr(part, name, getattr(part, name)[..., label, None].contiguous())
    return cut
