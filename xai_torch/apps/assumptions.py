"""What a report must admit to assuming."""

from xai_torch.anova.screening import Screening
from xai_torch.anova.selection import LARGE_SHARE
from xai_torch.core.explanation import Explanation
from xai_torch.models.box import BlackBox
from xai_torch.viz.findings import LOCAL_PARTS, PART_NAMES
from xai_torch.wording import counted


def assumptions(
    box: BlackBox,
    notes: list[str],
    has_rules: bool,
    screening: Screening | None,
    order: int | None,
    local: dict[str, Explanation],
) -> dict[str, list[str]]:
    sentences = {
        "Model and data": [
            "Every finding describes the model, not causes in the world.",
            *box.notes,
            *notes,
        ]
    }
    if screening is not None:
        sentences["Terms and the glass-box copy"] = [
            f"Terms decompose {screening.quantity}, with each feature drawn on its own from the data. A term is kept "
            f"if it involves over {screening.threshold:.1%} of the variance in {counted(screening.samples, 'draw')}.",
            _on_higher_orders(order),
            *["This part steps outside the rules: its draws may break them."] * has_rules,
            *screening.notes,
        ]
    for part in (part for part in LOCAL_PARTS if part in local):
        heading = PART_NAMES[LOCAL_PARTS[part]]
        sentences[heading] = list(dict.fromkeys([*sentences.get(heading, ()), *local[part].notes]))
    return sentences


def _on_higher_orders(order: int | None) -> str:
    unseen = "count in their parts' scores, but the copy cannot show them."
    if order is not None:
        return f"Interactions of more than {counted(order, 'feature')} {unseen}"
    return (
        f"A term of three or four features is kept only if it holds {LARGE_SHARE:.0%} of the variance, or most of a "
        f"smaller term's score. Weaker and larger ones {unseen}"
    )
