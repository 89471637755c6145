import re
from pathlib import Path

import xai_torch as xt

LAYERS = [
    ["tables"],
    ["models"],
    ["rules"],
    ["sampling"],
    ["proofs"],
    ["anova", "reasons", "shapley", "calibration"],
    ["views"],
    ["apps"],
]
HEIGHT = {package: height for height, layer in enumerate(LAYERS) for package in layer}


def test_imports_point_down_and_no_method_imports_another():
    root = Path(xt.__file__).parent
    imports = {
        (path.relative_to(root).parts[0], imported)
        for path in root.glob("*/**/*.py")
        for imported in re.findall(
            r"(?:from|import) xai_torch\.(\w+)", path.read_text(encoding="utf-8")
        )
    }
    assert {source for source, _ in imports} == set(HEIGHT)
    assert [(a, b) for a, b in imports if a != b and HEIGHT.get(b, -1) >= HEIGHT[a]] == []


def test_every_public_name_loads_and_is_documented():
    assert all(getattr(xt, name).__doc__ for name in xt.__all__)
    assert not hasattr(xt, "Evaluator")
