"""Which parts a report leaves out, and why."""

from collections.abc import Sequence

from xai_torch.anova.explainer import affordable_samples
from xai_torch.apps.options import METHODS, parts_of
from xai_torch.core.game import Game
from xai_torch.core.players import MAX_PLAYERS
from xai_torch.models.cuts import layer_notes
from xai_torch.viz.findings import PART_NAMES

_FEWEST_SAMPLES = 100
_MANY_PIECES = 100


def skipped_parts(game: Game, methods: Sequence[str] | None, has_labels: bool) -> dict[str, str]:
    """Why each part that will not be made is left out."""
    wanted = parts_of(list(METHODS) if methods is None else methods)
    unwanted = [part for part in PART_NAMES if part not in wanted]
    skipped = dict.fromkeys(unwanted, "It was not among the methods asked for.")
    if not has_labels:
        why = "It needs labelled rows that the model was not trained on: calibration=(X, y)."
        skipped.setdefault("calibrated", why)
    samples = affordable_samples(game)
    if game.box.schema.is_bag:
        why = "Each row of a wide sparse table has players of its own, so no term holds for all."
        skipped = dict.fromkeys(["screening", "surrogate"], why) | skipped
    elif game.players.varies:
        why = "Superpixels differ from image to image, so no term holds for all images."
        skipped = dict.fromkeys(["screening", "surrogate"], why) | skipped
    elif methods is None and samples < _FEWEST_SAMPLES:
        why = 'The model is too costly for it to run by default. Name "anova" among the methods.'
        skipped.setdefault("screening", why)
    if len(game.box.schema.features) > MAX_PLAYERS:
        why = f"It reads each element of an input, and these have over {MAX_PLAYERS:,}."
        skipped.setdefault("surrogate", why)
    if samples < _FEWEST_SAMPLES:
        why = "The model is too costly to label its training rows. MetaANOVA.fit does so anyway."
        skipped.setdefault("surrogate", why)
    if methods is None and any(feature.is_free for feature in game.box.schema.features):
        why = 'It cannot read a text, so it would fail on new ones. Name "anova" among the methods.'
        skipped.setdefault("surrogate", why)
    if methods is None and has_many_pieces(game):
        why = 'With so many players it is slow and hard to read. Name "anova" among the methods.'
        skipped.setdefault("surrogate", why)
    if methods is None and layer_notes(game.box.schema) and not game.players.is_identity:
        why = "It would be slow, and cannot show whole channels or what bypasses the layer."
        skipped.setdefault("surrogate", f'{why} Name "anova" among the methods.')
    return skipped


def has_many_pieces(game: Game) -> bool:
    """Whether an image, a sequence or a layer has too many players for ranges and shapes."""
    schema = game.box.schema
    has_pieces = schema.axes is not None or bool(layer_notes(schema))
    return has_pieces and len(game.players) > _MANY_PIECES
