"""The checks of the model's quality and of its surrogate."""

from typing import TYPE_CHECKING

from xai_torch.viz.findings import Check
from xai_torch.wording import counted

if TYPE_CHECKING:
    from xai_torch.nim.module import NIM

GOOD_FIDELITY = 0.8


def check_quality(measure: str, score: float, guessing: float, rows: int) -> Check:
    finding = f"The model's {measure} on {counted(rows, 'row')} is {score:.3f}, and a constant guess gets {guessing:.3f}."
    if score > guessing:
        return Check(True, finding)
    return Check(
        False,
        f"{finding} It has learnt little, or gets its columns or classes in another order or coding.",
    )


def check_surrogate(nim: "NIM") -> Check:
    if nim.fidelity is None:
        return Check(
            False, "There were too few rows to test the glass-box copy on any that it had not seen."
        )
    finding = f"The glass-box copy has R² {nim.fidelity:.3f} to the model on held-out rows"
    if nim.fidelity >= GOOD_FIDELITY:
        return Check(True, f"{finding}; the bar is {GOOD_FIDELITY}.")
    return Check(
        False,
        f"{finding}, below the bar of {GOOD_FIDELITY}. Read its terms and shapes as a rough sketch.",
    )
