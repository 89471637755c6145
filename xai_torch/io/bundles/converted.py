"""A converted estimator in a bundle."""

from collections.abc import Mapping
from typing import Any

from xai_torch.io.bundles import format as names
from xai_torch.io.bundles.format import Tensors
from xai_torch.models.blends import Blend
from xai_torch.models.box import Core
from xai_torch.models.curves import Curve
from xai_torch.models.dense import Affine, Dense, Levels, Numbers
from xai_torch.models.trees import TreeEnsemble

Record = Mapping[str, Any]
CONVERTED = ("trees", "dense", "blend")


def converted_record(core: Core) -> tuple[Record, Tensors]:
    """For the manifest, and for the model's tensor file."""
    record: Record
    if isinstance(core, TreeEnsemble):
        record, tensors = {"kind": "trees", "divisor": float(core.divisor)}, names.TREES.write(core)
        link = core.link_name
    elif isinstance(core, Dense):
        (record, tensors), link = _dense_record(core), core.link
    else:
        assert isinstance(core, Blend)
        members, tensors, link = [], {"weights": core.weights}, core.curve
        for i, (member, parts) in enumerate(map(converted_record, core.cores)):
            members.append(member)
            # A file takes no two tensors that share their memory.
            tensors |= {f"members.{i}.{name}": part.clone() for name, part in parts.items()}
        record = {"kind": "blend", "members": members}
    if isinstance(link, str):
        return {**record, "link": names.LINKS.saved(link)}, tensors
    tensors |= {f"link.{i}": constants for i, (_, constants) in enumerate(link.steps)}
    return {**record, "link": list(map(names.LINKS.saved, link.names))}, tensors


def converted_from(record: Record, tensors: Tensors, features: int) -> Core:
    link: str | Curve
    if isinstance(record["link"], str):
        link = names.LINKS.python(record["link"])
    else:
        steps = enumerate(map(names.LINKS.python, record["link"]))
        link = Curve([(name, tensors[f"link.{i}"]) for i, name in steps])
    if record["kind"] == "dense":
        return _dense_from(record, tensors, link)
    if record["kind"] == "trees":
        if len(tensors["level_counts"]) != features:
            raise ValueError("the model is of other features")
        return TreeEnsemble.from_buffers(names.TREES.read(tensors), record["divisor"], link)
    members = [
        converted_from(member, _under(f"members.{i}.", tensors), features)
        for i, member in enumerate(record["members"])
    ]
    if isinstance(link, str) or len(members) != len(tensors["weights"]):
        raise ValueError("the models of a blend do not fit it")
    return Blend(members, tensors["weights"], link)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {
        name.removeprefix(prefix): part for name, part in tensors.items() if name.startswith(prefix)
    }


def _dense_record(core: Dense) -> tuple[Record, Tensors]:
    tensors = names.DENSE.write(core)
    steps: list[list[str] | None] = []
    for i, share in enumerate(core.shares):
        if isinstance(share, Numbers):
            steps.append(list(map(names.OPERATIONS.saved, share.kinds)))
            tensors |= names.DENSE_NUMBERS.write(share, f"shares.{i}.")
        else:
            steps.append(None)
            tensors |= names.DENSE_LEVELS.write(share, f"shares.{i}.")
    for i, layer in enumerate(core.layers):
        tensors |= names.DENSE_LAYER.write(layer, f"layers.{i}.")
    record = {
        "kind": "dense",
        "steps": steps,
        "layers": len(core.layers),
        "activation": names.ACTIVATIONS.saved(core.activation),
    }
    return record, tensors


def _dense_from(record: Record, tensors: Tensors, link: str | Curve) -> Dense:
    shares: list[Numbers | Levels] = []
    for i, steps in enumerate(record["steps"]):
        if steps is None:
            shares.append(Levels(**names.DENSE_LEVELS.read(tensors, f"shares.{i}.")))
        else:
            kinds = tuple(map(names.OPERATIONS.python, steps))
            shares.append(Numbers(kinds=kinds, **names.DENSE_NUMBERS.read(tensors, f"shares.{i}.")))
    layers = [names.DENSE_LAYER.read(tensors, f"layers.{i}.") for i in range(record["layers"])]
    return Dense(
        shares,
        layers=[Affine(**layer) for layer in layers],
        activation=names.ACTIVATIONS.python(record["activation"]),
        link=link,
        **names.DENSE.read(tensors),
    )
