"""Nets as people write them: each is read and bounded, or refused by name."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from torch import nn
from torch.nn import functional as F

import xai_torch as xt
from xai_torch.models.dense import TableNet
from xai_torch.verification.nets import elementwise
from xai_torch.verification.nets.bounds import propagated
from xai_torch.verification.nets.reading import NET_LINKS


class Net(nn.Module):
    """Any `forward`, as a function of the layers and the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def seeded(make):
    torch.manual_seed(0)
    net = make()
    for part in net.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            for numbers in (part.running_mean, part.weight.data, part.bias.data):
                numbers.normal_()
            part.running_var.uniform_(0.5, 2)
    return net


def mlp(*middle, outputs=3, last=()):
    return nn.Sequential(
        nn.Linear(6, 8), *middle, nn.Linear(8, 8), *middle, nn.Linear(8, outputs), *last
    )


def numbers(*shape):
    return 2 * torch.randn(40, *shape, generator=torch.Generator().manual_seed(1))


def in_place(first, second, x):
    x[:, :2] /= 4
    hidden = first(x)
    hidden.view(-1, 2, 4)[:, 0].relu_()
    hidden += x[:, :1]
    both = x.new_zeros(len(x), 10)
    both[:, 1:9] = F.leaky_relu(hidden, 0.2, inplace=True)
    return second(both.clamp_(-1, 1.3))


def residual(first, norm, second, last, x):
    hidden = first((x - 0.5) / 2).relu()
    hidden = F.relu(hidden + second(F.dropout(norm(hidden), 0.5, norm.training)))
    return last(hidden.mean((2, 3)))


def by_hand(first, second, x):
    a, b = (x @ first.weight.T).chunk(2, 1)
    hidden = torch.stack([torch.maximum(a, b), 1 - a.abs().flip(1)], 2).permute(0, 2, 1)
    return torch.einsum("oi,ni->no", second.weight, hidden.reshape(len(x), -1)) - x[:, [0, 2, 2]]


def with_zeros(first, second, x):
    dead = (0 * first(x) + 2).tanh()
    return second(torch.cat([dead, x], 1).sigmoid().mul(first(x).zero_()[:, :1] + 3))


def with_hook():
    net = mlp(nn.ReLU())
    net[0].register_forward_hook(lambda module, inputs, output: 1 - 3 * output)
    return net


def wide_leak():
    net = mlp(nn.PReLU(8))
    net[1].weight.data = torch.linspace(-2, 3, 8)
    return net


def pooled(pool, width):
    return nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1), pool, nn.ReLU(), nn.Flatten(), nn.Linear(width, 3)
    )


ACTIVATIONS = [
    nn.ReLU(inplace=True), nn.LeakyReLU(0.1), nn.Tanh(), nn.Sigmoid(), nn.GELU(), nn.GELU("tanh"),
    nn.SiLU(), nn.ELU(), nn.SELU(), nn.Softplus(), nn.ReLU6(), nn.Hardswish(), nn.Mish(),
]  # fmt: skip
NETS = {
    **{repr(one): (lambda one=one: mlp(one), (6,)) for one in ACTIVATIONS},
    "linear": (lambda: nn.Linear(6, 3), (6,)),
    "PReLU": (wide_leak, (6,)),
    "train mode": (lambda: mlp(nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()), (6,)),
    "softmax": (lambda: mlp(nn.ReLU(), last=[nn.Softmax(1)]), (6,)),
    "log_softmax": (lambda: mlp(nn.ReLU(), last=[nn.LogSoftmax(-1)]), (6,)),
    "exp of log_softmax": (lambda: Net(lambda one, x: one(x).log_softmax(1).exp(), mlp()), (6,)),
    "in place": (lambda: Net(in_place, nn.Linear(6, 8), nn.Linear(10, 3)), (6,)),
    "by hand": (lambda: Net(by_hand, nn.Linear(6, 8), nn.Linear(8, 3)), (6,)),
    "zeros": (lambda: Net(with_zeros, nn.Linear(6, 4), nn.Linear(10, 3)), (6,)),
    "hook": (with_hook, (6,)),
    "float64": (lambda: mlp(nn.ReLU()).double(), (6,)),
    "float16": (lambda: mlp(nn.ReLU()).half(), (6,)),
    "bfloat16": (lambda: mlp(nn.GELU()).bfloat16(), (6,)),
    "max pool": (lambda: pooled(nn.MaxPool2d(3, 2, 1, ceil_mode=True), 48), (2, 7, 6)),
    "mean pool": (lambda: pooled(nn.AvgPool2d(3, 2, 1, count_include_pad=False), 36), (2, 7, 6)),
    "adaptive pool": (lambda: pooled(nn.AdaptiveAvgPool2d((3, 2)), 18), (2, 7, 6)),
    "residual": (
        lambda: Net(
            residual,
            nn.Conv2d(2, 4, (3, 2), stride=2, dilation=(1, 2), groups=2),
            nn.BatchNorm2d(4),
            nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect"),
            nn.Linear(4, 3),
        ),
        (2, 8, 8),
    ),
    "sequence": (
        lambda: nn.Sequential(
            nn.Conv1d(3, 4, 3),
            nn.MaxPool1d(2),
            nn.Linear(4, 2),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(8, 3),
        ),
        (3, 10),
    ),
}


def require_enclosed(paxp, rows, seed=0):
    """The real model's outputs on random points of random regions lie within the bounds."""
    paxp._follow()
    engine = paxp._engine
    prover, random = engine.prover, torch.Generator().manual_seed(seed)
    cases = engine.cases(engine.sampler(engine.game.using(), paxp._encode(rows)))
    shares = torch.linspace(0, 1, len(cases))[:, None]
    free = torch.rand(len(cases), len(engine.costs), generator=random) < shares
    regions = [
        case.released(own.nonzero()[:, 0].tolist()) for case, own in zip(cases, free, strict=True)
    ]
    network = prover.verifier.covering(regions)
    inputs, last = network.inputs, len(network.layers) - 1
    bounds = propagated(network, inputs.boxes(regions))
    boxes = bounds.boxes.among(torch.arange(len(cases)).repeat_interleave(64))
    weights = torch.randn(2, len(boxes.low), len(network.layers[0]), generator=random).double()
    corners = [inputs.best(one, boxes) for one in weights]
    points = torch.stack([corners[0], inputs.between(*corners, 0.4, boxes)], 1).flatten(0, 1)
    outputs = paxp._box(points).detach()
    found = NET_LINKS[network.link](network.sums(points))
    assert (found - outputs).abs().max() <= max(1e-5, 16 * network.unit) * outputs.abs().max()
    sums = (outputs if network.link == "identity" else network.sums(points)).unflatten(
        0, (len(cases), -1)
    )
    for direction in torch.cat([torch.eye(sums.shape[2]), -torch.eye(sums.shape[2])]).double():
        upper = bounds.greatest(bounds.passed_back(last, direction.expand(len(cases), -1)))
        reached = (sums @ direction).amax(1)
        assert (reached <= upper).all()
        # The first region is the row alone.
        assert upper[0] - reached[0] <= max(1e-3, 300 * network.unit) * (1 + sums.abs().max())
    return network


@pytest.mark.parametrize("name", NETS)
def test_bounds_enclose_the_model(name):
    make, shape = NETS[name]
    net, data = seeded(make), numbers(*shape)
    output = "probability" if name in ("softmax", "exp of log_softmax") else "logit"
    require_enclosed(xt.PAXp(net, data, delta=1, output=output), data[:8])
    assert net.training


def embedded(first, second, head, ids, values):
    levels = F.one_hot(ids[:, 1], 3).float()
    return head(
        torch.cat([first(ids[:, 0]), second(ids + ids.new_tensor([0, 5])), levels, values], 1)
    )


def ids_and_numbers():
    def make():
        head = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 3))
        return Net(embedded, nn.Embedding(5, 3), nn.EmbeddingBag(8, 2), head)

    return seeded(make), (torch.stack([torch.arange(40) % 4, torch.arange(40) % 3], 1), numbers(2))


def test_embeddings_are_read_also_for_an_id_that_only_the_row_has():
    net, data = ids_and_numbers()
    paxp = xt.PAXp(net, data, delta=1, output="logit")
    rows = data[0][:8].clone(), data[1][:8]
    rows[0][5:, 0] = 4
    assert require_enclosed(paxp, rows).inputs.codes[0] == [0, 1, 2, 3, 4]


def people(n=120):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": random.integers(18, 70, n),
            "income": np.where(random.random(n) < 0.1, np.nan, random.normal(50, 10, n)),
            "debt": random.random(n),
            "city": random.choice(np.array(["a", "b", "c", "d", None]), n),
        }
    )
    score = (frame.age - 40) / 20 + frame.income.isna() * 2 - 2 * frame.debt + (frame.city == "b")
    frame.loc[0, ["income", "city"]] = None
    return frame, score + 0.5


def pipeline(last):
    scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    levels = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    columns = (scaled, ["age", "income"]), (MinMaxScaler(clip=True), ["debt"]), (levels, ["city"])
    return make_pipeline(make_column_transformer(*columns), last)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
def test_a_pipelines_mlp_is_read_with_levels_and_missing_values(activation):
    frame, score = people()
    kind = MLPRegressor if activation == "tanh" else MLPClassifier
    last = kind(
        hidden_layer_sizes=(8, 6),
        activation=activation,
        solver="lbfgs",
        max_iter=30,
        random_state=0,
    )
    model = pipeline(last).fit(frame, score if kind is MLPRegressor else score > 0)
    rows = frame[:8].assign(city=[*"abcd", "elsewhere", None, "a", "b"], debt=np.linspace(-1, 2, 8))
    rows.loc[6, "age"] = np.nan
    require_enclosed(xt.PAXp(model, frame, delta=1), rows)


def test_the_default_net_is_read():
    frame, score = people()
    frame["city"] = frame["city"].astype("category")
    net = seeded(lambda: TableNet([0, 0, 0, 4], 1))
    net.adapt(xt.Schema.infer(frame).encode(frame), torch.tensor(score.to_numpy()))
    require_enclosed(xt.PAXp(net, frame, delta=1, output="value"), frame[:8])


def test_missing_values_that_a_net_fills_in_are_read():
    def filled(layer, x):
        flags = x.isnan()
        x[flags] = 0.5
        return layer(torch.cat([x.tanh(), flags], 1))

    data = numbers(3)
    data[::3, 1] = torch.nan
    net = seeded(lambda: Net(filled, mlp(nn.ReLU())))
    require_enclosed(xt.PAXp(net, data, delta=1, output="logit"), data[:8])


def test_one_hot_columns_bytes_and_functions_are_read():
    net, data = seeded(lambda: mlp(nn.ReLU())), numbers(6)
    data[:, :3] = F.one_hot(torch.arange(40) % 3)
    box = xt.wrap(net, data, one_hot={"colour": [0, 1, 2]}, output="logit")
    assert require_enclosed(xt.PAXp(box, data, delta=1), data[:8]).inputs.codes == {0: [0, 1, 2]}
    images = (40 * numbers(1, 2, 3)).abs().clamp(max=255).byte()
    paxp = xt.PAXp(lambda x: net(x.flatten(1) / 255), images, delta=1, output="logit")
    assert len(require_enclosed(paxp, images[:8]).layers) == 4


@pytest.mark.parametrize("layer", ["layers.0", "layers.2"])
def test_what_follows_a_layer_is_read(layer):
    make, shape = NETS["residual"]
    data = numbers(*shape)
    box = xt.wrap(seeded(make), data, layer=layer, output="logit")
    paxp = xt.PAXp(box, data, delta=1, budget=300)
    require_enclosed(paxp, data[:4])
    assert paxp.explain(data[:2]).mask.shape == (2, 4)


def test_a_concept_bottleneck_needs_only_its_head_to_be_read():
    encoder = seeded(lambda: nn.Sequential(nn.Linear(9, 6), nn.LayerNorm(6), nn.Sigmoid()))
    model = xt.ConceptBottleneck(encoder, seeded(lambda: mlp(nn.ReLU())), list("abcdef"))
    require_enclosed(xt.PAXp(model, numbers(9), delta=1, output="logit"), numbers(9)[:8])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_net_and_one_made_in_inference_mode_are_read():
    data = numbers(6)
    scripted = torch.jit.script(seeded(lambda: mlp(nn.ReLU())))
    require_enclosed(xt.PAXp(scripted, data, delta=1, output="logit"), data[:4])
    with torch.inference_mode():
        net = seeded(lambda: mlp(nn.BatchNorm1d(8), nn.ReLU()))
        paxp = xt.PAXp(net, numbers(6), delta=1, output="logit")
        require_enclosed(paxp, data[:4])
        paxp.explain(data[:1])


@pytest.mark.long
def test_an_exported_and_a_compiled_net_are_read():
    net, data = seeded(lambda: mlp(nn.BatchNorm1d(8), nn.ReLU())).eval(), numbers(6)
    exported = torch.export.export(net, (data,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for model in (exported, torch.compile(net, backend="eager")):
        require_enclosed(xt.PAXp(model, data, delta=1, output="logit"), data[:4])


def test_a_net_is_read_again_under_autocast():
    paxp = xt.PAXp(seeded(lambda: mlp(nn.ReLU())), numbers(6), delta=1, output="logit")
    with torch.autocast("cpu", torch.bfloat16):
        assert require_enclosed(paxp, numbers(6)[:4]).unit == 2**-8
    assert require_enclosed(paxp, numbers(6)[:4]).unit == 2**-24


def branch(layer, x):
    return layer(x) if x.max() < 100 else -layer(x)


def masked(layer, x):
    x[x > 100] = 0
    return layer(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branch, "reads a value that depends on its input"),
        (lambda layer, x: layer(torch.tensor(x.tolist())), "by `tolist`"),
        (lambda layer, x: layer(torch.from_numpy(x.detach().numpy())), "by `numpy`"),
        (lambda layer, x: layer(x) + x[x > 100].sum(), "by `index`"),
        (masked, "uses `gt`"),
        (lambda layer, x: layer(torch.where(x > 100, 0, x)), "uses `gt`"),
        (lambda layer, x: layer(F.layer_norm(x, [6])).relu(), "uses `layer_norm`"),
        (lambda layer, x: layer(x * x.flip(1)), "uses `mul`"),
        (lambda layer, x: layer(x.softmax(1)), "uses `softmax`"),
        (lambda layer, x: layer(x.sin()), "uses `sin`"),
    ],
)
def test_what_has_no_bounds_is_refused_by_name(function, message):
    net = seeded(lambda: Net(function, nn.Linear(6, 3)))
    with pytest.raises(xt.InputError, match=message):
        xt.PAXp(net, numbers(6), delta=1, output="logit")


def test_a_wrong_reading_is_noticed(monkeypatch):
    monkeypatch.setitem(elementwise._RULES, "relu", elementwise._RULES["abs"])
    with pytest.raises(xt.InputError, match="answers otherwise than its traced operations"):
        xt.PAXp(seeded(lambda: mlp(nn.ReLU())), numbers(6), delta=1, output="logit")


def test_what_no_output_needs_and_a_test_for_nan_are_no_obstacle():
    def careful(layer, x):
        assert not x.isnan().any()
        return {"logits": layer(x), "unused": x.sin()}

    net = seeded(lambda: Net(careful, nn.Linear(6, 3)))
    require_enclosed(xt.PAXp(net, numbers(6), delta=1, output="logit"), numbers(6)[:4])
