"""A wrapped model as a `Network`: it is traced, and then compared with that reading."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.feature_box import Region
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.errors import ModelError
from xai_torch.models.arithmetic import LINKS
from xai_torch.models.box import BlackBox, call_core
from xai_torch.models.cost import affordable_calls
from xai_torch.models.dense import Dense
from xai_torch.models.layers import LayerCall
from xai_torch.verification.decision import Link
from xai_torch.verification.nets.activations import Curve
from xai_torch.verification.nets.bounds import propagated
from xai_torch.verification.nets.boxes import Inputs
from xai_torch.verification.nets.network import Network
from xai_torch.verification.nets.symbols import Builder, Symbols, Unreadable
from xai_torch.verification.nets.tracing import Tracer

MAX_IDS, MAX_FLOPS = 10_000, 10**9
NET_LINKS: dict[str, Link] = LINKS | {"softmax": lambda sums: sums.softmax(-1)}
_PROBES, _CALLS_A_PROBE = 32, 128
_ON_HOST = "runs on the host"
_NOT_FINITE = "gives no finite number for some values in the data's range"
# Of the outputs' size: a larger difference is no rounding in float32, and so many roundings none.
_LEAST_TOLERANCE, _ROUNDINGS = 1e-4, 32


class Reading(NamedTuple):
    """A network that stands for a model on a domain, and the `digest` of its trace."""

    network: Network
    domain: Region
    digest: str


@torch.inference_mode(False)
@torch.no_grad()
def read_network(game: Game, domain: Region, examples: Tensor) -> Reading:
    """The model on a domain, or `Unreadable`. `examples` are some possible rows."""
    box = game.box
    if box.on_host:
        # The note of a model that could not be converted names the step.
        causes = [note.partition(" because ")[2] for note in box.notes if _ON_HOST in note]
        raise Unreadable(" because ".join([_ON_HOST, *filter(None, causes)]).removesuffix("."))
    if box.core.flops > MAX_FLOPS:
        raise Unreadable(f"takes over {MAX_FLOPS:,} operations for one input, the limit")
    listed = {j for j, feature in enumerate(box.schema.features) if feature.levels is not None}
    listed |= {j for j, values in enumerate(domain) if not values.has_numbers}
    first = examples[0].tolist()
    while True:
        inputs = _inputs(domain, first, listed)
        builder = Builder(
            inputs, np.array([values.whole for values in domain]), box.schema.is_bytes
        )
        tracer = Tracer(builder)
        link = _trace(box, tracer)
        unknown = [builder.opaque[i] for i in builder.needed() if i in builder.opaque]
        if not unknown:
            break
        # Anything can be done to an id, once each of its values has a neuron.
        owners = {j for opaque in unknown for j in opaque.owners} - listed
        ids = {j for j in owners if domain[j].whole and domain[j].high - domain[j].low < MAX_IDS}
        if not ids:
            name = unknown[0].operation.removeprefix("native_").strip("_")
            many = (
                f" on ids that span over {MAX_IDS:,}"
                if any(domain[j].whole for j in owners)
                else ""
            )
            raise Unreadable(f"uses `{name}`{many}, for which there are no bounds")
        listed |= ids
    network = _network(builder, link, tracer, box)
    probes = _probes(game, network, domain, examples)
    _require_same_outputs(network, probes, _outputs(box, probes), box.core.noise)
    return Reading(network, domain, tracer.digest.hexdigest())


def _inputs(domain: Region, row: list[float], listed: Collection[int]) -> Inputs:
    codes: dict[int, list[float]] = {}
    anchors = []
    for j, (values, code) in enumerate(zip(domain, row, strict=True)):
        slots = list(map(float, values.codes))
        if j in listed and values.has_numbers:
            slots = np.arange(values.low, values.high + 1).tolist()
        if values.missing:
            slots.append(math.nan)
        if slots:
            codes[j] = slots
        anchors.append(0.0 if j in listed else values.low if math.isnan(code) else code)
    return Inputs(torch.from_numpy(np.array(anchors)), codes, frozenset(listed))


def _trace(box: BlackBox, tracer: Tracer) -> str:
    """Leave the sums as the builder's last layer, and name their link."""
    builder = tracer.builder
    model, link = _sums_of(box)
    try:
        outputs = tracer.run(model, box.device)
    except Exception as error:
        cause = str(error.__cause__ or error).splitlines()[:1]
        raise Unreadable(f"could not be traced: {''.join(cause)}") from error
    if link is None:
        outputs, link = _before_link(builder, outputs, box)
    builder.copied(outputs)
    return link


def _sums_of(box: BlackBox) -> tuple[Callable[[Tensor], Tensor], str | None]:
    """What to trace, and its link if that is known."""
    core = box.core
    if isinstance(core, Dense) and isinstance(core.link, str):
        return lambda row: box.outputs.own_columns(core.sums(row)), core.link
    if isinstance(core, LayerCall):
        # A new one replays nothing, which would compare inputs.
        core = LayerCall(core.whole, core.site, core.examples, core.width, core.has_bypass)
    return lambda row: box.outputs.own_columns(call_core(core, row)), None


def _before_link(builder: Builder, outputs: Symbols, box: BlackBox) -> tuple[Symbols, str]:
    """Without a last softmax or sigmoid, whose input decides as well and has closer bounds."""
    last, places = builder.only_layer(outputs)
    if last < 0:
        return outputs, "identity"
    has_cutoff = box.outputs.cutoff is not None and box.outputs.is_probability
    by_threshold = box.classes is None or outputs.size == 1 or has_cutoff
    activation, opaque = builder.layers[last].activation, builder.opaque.get(last)
    if isinstance(activation, Curve) and activation.name == "sigmoid" and by_threshold:
        return builder.before_activation(last).take(places), "sigmoid"
    if opaque is None or opaque.logits is None:
        return outputs, "identity"
    (logits, classes), link = opaque.logits, opaque.operation.strip("_")
    if link == "softmax" and classes == 2 and by_threshold:
        pairs = logits.take(np.stack([places, places ^ 1], 1))
        return builder.summed(pairs, np.tile([1.0, -1.0], (len(places), 1))), "sigmoid"
    is_line = outputs.size == classes == len(set(places)) and len(set(places // classes)) == 1
    return (
        (logits.take(places), link)
        if is_line and box.classes is not None
        else (outputs, "identity")
    )


def _network(builder: Builder, link: str, tracer: Tracer, box: BlackBox) -> Network:
    needed = builder.needed()
    number = {old: new for new, old in enumerate(needed)}
    # A converted estimator is traced in float64, whatever the original computes in.
    original = box.outputs.original_epsilon
    layers = []
    for layer in (builder.layers[i] for i in needed):
        weights = [layer.bias, layer.absolute, *(term.magnitude.weight for term in layer.terms)]
        if not all(part.isfinite().all() for part in weights):
            raise Unreadable(_NOT_FINITE)
        share = original * sum(len(builder.layers[term.source]) + 8 for term in layer.terms)
        rounding = layer.relative + share, layer.absolute + share * layer.bias.abs()
        layer = replace(layer.renumbered(number), relative=rounding[0], absolute=rounding[1])
        layers.append(layer.to(box.device))
    inputs = replace(
        builder.inputs,
        anchors=builder.inputs.anchors.to(box.device),
        whole=frozenset(builder.assumed_whole),
    )
    return Network(inputs, tuple(layers), link, max(tracer.unit, original), tracer.largest)


def _probes(game: Game, network: Network, domain: Region, examples: Tensor) -> Tensor:
    """Real rows, corners of the domain, and points between them."""
    inputs = network.inputs
    rows = examples[: min(_PROBES, affordable_calls(game.box) // _CALLS_A_PROBE + 1)]
    boxes = inputs.boxes([domain]).among(rows.new_zeros(len(rows), dtype=torch.long))
    weights = stream(0, "probes").normal(size=(len(rows), len(network.layers[0])))
    corners = inputs.best(to_device(weights, rows), boxes)
    points = torch.cat([rows, corners, inputs.between(rows, corners, 0.3, boxes)])
    return points[game.rules.obeyed(points)] if game.rules else points


@torch.no_grad()
def _outputs(box: BlackBox, points: Tensor) -> Tensor:
    try:
        with torch.random.fork_rng(devices=[]):
            outputs: Tensor = box(points)
    except ModelError as error:
        raise Unreadable(f"fails within the data's range ({error})") from error
    return outputs


def _require_same_outputs(network: Network, points: Tensor, expected: Tensor, noise: float) -> None:
    if not expected.isfinite().all():
        raise Unreadable(_NOT_FINITE)
    distances = (NET_LINKS[network.link](network.sums(points)) - expected).abs()
    share = max(_LEAST_TOLERANCE, _ROUNDINGS * network.unit)
    distance, output = distances.max(1)
    allowed = max(share * float(expected.abs().max()), 4 * noise)
    if (distance <= allowed).all():
        return
    # Where large terms cancel, the model's own rounding is larger, and the bounds allow for it.
    directions = torch.zeros_like(expected).scatter_(1, output[:, None], 1.0)
    bounds = propagated(network, network.inputs.boxes_at(points))
    if not (
        distance <= allowed + bounds.passed_back(len(network.layers) - 1, directions).rounding
    ).all():
        raise Unreadable(
            f"answers otherwise than its traced operations, by up to {float(distance.max()):.3g}"
        )
