"""What a report states about its model and its terms."""

from typing import TYPE_CHECKING, Any

from xai_torch.anova.screening import Screening
from xai_torch.anova.selection import LARGE_SHARE
from xai_torch.core.game import Game
from xai_torch.models.box import BlackBox
from xai_torch.models.cuts import LayerSchema
from xai_torch.viz.findings import noun_of
from xai_torch.wording import counted

if TYPE_CHECKING:
    from xai_torch.nim.surrogate import Surrogate


def on_terms(screening: Screening, order: int | None, game: Game) -> list[str]:
    """What the overall part assumes."""
    noun = "feature" if game.players.is_identity else "player"
    whole = "the mean squared effect of all players" if screening.anchored else "the variance"
    unseen = "count in their parts' scores, but the surrogate cannot show them."
    drawn = "" if screening.anchored else f", with each {noun} drawn on its own from the data"
    sentences = [
        f"Terms decompose {screening.quantity}{drawn}. A "
        f"term is kept if it involves over {100 * screening.threshold:.2g}% of {whole} in "
        f"{counted(screening.samples, 'draw')}."
    ]
    if order is None:
        sentences.append(
            f"A term of three or four {noun}s is kept only if it holds {LARGE_SHARE:.0%} of "
            f"{whole}, or most of a smaller term's score. Weaker and larger ones {unseen}"
        )
    else:
        sentences.append(f"Interactions of more than {counted(order, noun)} {unseen}")
    if game.rules:
        sentences.append("This part steps outside the rules: its draws may break them.")
    return [*sentences, *screening.notes]


def on_added_triples(screening: Screening, surrogate: "Surrogate | None") -> list[str]:
    terms = set(surrogate.terms if surrogate else ()) - set(screening.terms)
    count = sum(len(term) == 3 for term in terms)
    added = (
        f"The screened terms missed much of the model, so the surrogate has "
        f"{counted(count, 'weaker term')} of three as well."
    )
    return [added] if count else []


def model_facts(box: BlackBox, count: int, given: int) -> dict[str, str]:
    features = box.schema.players if isinstance(box.schema, LayerSchema) else box.schema.features
    data = f"{counted(count, 'row')}, {counted(len(features), 'feature')}"
    if box.schema.is_bag:
        data = f"{counted(count, 'sparse row')} of {box.schema.input_shape[0]:,} columns"
    if box.schema.axes is not None:
        shape = " × ".join(map(str, box.schema.shape))
        data = f"{counted(given, noun_of(box.schema))} of {shape}"
    if count < given:
        data += f", of which a random {count:,} stand for all"
    return {
        "Model": f"{box.name}, {box.outputs.description}",
        "Data": data,
        **({} if box.outputs.cutoff is None else {"Cutoff": box.outputs.cutoff_notes[0]}),
        **({"Note": " ".join(box.notes)} if box.notes else {}),
    }


def model_record(box: BlackBox) -> dict[str, Any]:
    task = "regression" if box.classes is None else "classification"
    return {
        "name": box.name,
        "task": task,
        "output": box.output,
        "classes": box.classes,
        "cutoff": box.cutoff,
        "on_host": box.on_host,
        "device": str(box.device),
    }
