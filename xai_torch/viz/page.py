"""The report as one HTML file. It needs no network, and reads in full without its script."""

import base64
import gzip
import hashlib
import html
import json
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from xai_torch.errors import listing, printable
from xai_torch.rules.conditions import value_text
from xai_torch.viz import figures, summary, tables
from xai_torch.viz.cards import card_of
from xai_torch.viz.dots import LOWERS, RAISES
from xai_torch.viz.findings import PART_NAMES, PLAIN_ROWS, Findings, share_text
from xai_torch.viz.highlights import highlight_parts
from xai_torch.viz.record import plain
from xai_torch.viz.rendering import (
    DRAWN_FEATURES,
    DRAWN_PAIRS,
    SCRIPTED_FEATURES,
    ReportCharts,
    vega_script,
)
from xai_torch.wording import aligned, counted, number, term_name

_PACKED_ROWS, _MOST_PLAIN_DATA = 100, 2_000_000
_MOST_LISTED_VALUES = 500_000
_FRAME_HEIGHT = 720


def render(findings: Findings, charts: ReportCharts) -> str:
    specs: list[Any] = []

    def spec_number(figure: figures.Figure) -> int:
        specs.append(figure.spec)
        return len(specs) - 1

    context: dict[str, Any] = {
        "findings": findings,
        "charts": charts,
        "part_names": PART_NAMES,
        # Both libraries escape the text inside their SVG.
        "svg": lambda figure: Markup(charts.svg(figure)),
        "spec_number": spec_number,
        "text": None if findings.words is None else highlight_parts(findings),
        **summary.words_of(findings),
    }
    cards = [card_of(findings, *row) for row in zip_longest(findings.rows, findings.switches)]
    template = _environment().get_template("card.html")
    articles = [
        template.render(context, card=card, pictures=pictures or {}, switched=switched)
        for card, pictures, switched in zip_longest(cards, charts.rows, charts.switches)
    ]
    body = (
        _environment()
        .get_template("report.html")
        .render(
            context,
            cards=cards,
            articles=list(map(Markup, articles[:PLAIN_ROWS])),
            agreement=_agreement(cards),
            **_overall(findings, charts),
        )
    )
    scripts = [vega_script()] if specs else []
    data = None
    if specs or len(cards) > 1 or findings.what_if is not None:
        scripts.append(_environment().get_template("script.js").render())
        data = _script_data(findings, charts, cards, specs, articles[PLAIN_ROWS:])
    return (
        _environment()
        .get_template("page.html")
        .render(
            findings=findings,
            body=Markup(body),
            data=data,
            ticks=max((one.combined for one in findings.switches), default=0),
            scripts=list(map(Markup, scripts)),
            # The browser runs no script but these, whatever else may come to stand in the page.
            allowed=Markup(" ".join(map(_script_hash, scripts)) or "'none'"),
        )
    )


def render_frame(findings: Findings) -> str:
    """The page inside a notebook, whose own styles and scripts it cannot touch."""
    page = html.escape(render(findings, ReportCharts(findings)))
    style = f"width: 100%; height: {_FRAME_HEIGHT}px; border: 1px solid #d0d7de; background: #fff"
    title = html.escape(findings.title)
    return (
        f'<iframe title="{title}" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
    )


def render_highlights(findings: Findings) -> str:
    """The highlighted text alone, for a notebook."""
    template = _environment().get_template("highlights.html")
    return template.render(findings=findings, text=highlight_parts(findings), is_alone=True)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("xai_torch.viz", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["signed"] = lambda value: number(value, signed=True)
    environment.filters |= {"share": share_text, "counted": counted, "tint": _tint}
    return environment


def _tint(heat: float, most: float = 0.4) -> str:
    """Red above 0 and blue below, and the more opaque the further."""
    return f"{RAISES if heat > 0 else LOWERS}{round(255 * most * abs(heat)):02x}"


def _script_hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _overall(findings: Findings, charts: ReportCharts) -> dict[str, Any]:
    effects, names = findings.effects, findings.players.names
    pairs = [
        {
            "name": printable(term_name(term)),
            "term": term,
            "share": f"{share:.1%}",
            "link": charts.pair_links.get(term),
            "shape": charts.pairs.get(term),
            "players": [(names.index(name), printable(name)) for name in term],
        }
        for term, share in charts.interactions.items()
    ]
    features = []
    for player, drawn in charts.features.items():
        feature = {"player": player, "name": printable(names[player]), **drawn._asdict()}
        feature |= {"size": None, "trend": summary.trend(findings, player), "colours": {}}
        feature["pairs"] = [pair for pair in pairs if names[player] in pair["term"]]  # type: ignore[operator]
        if effects is not None and player in effects.dots:
            feature["size"] = aligned(float(effects.sizes[player]), float(effects.sizes.max()))
            feature["colours"] = figures.level_colours(effects.dots[player])
        features.append(feature)
    is_sampled = effects is not None and effects.is_sample
    return {
        "purpose": summary.purpose(findings),
        "merit": summary.merit(findings),
        "weakness": summary.weakness(findings),
        "drivers": summary.drivers(findings),
        "doubts": summary.doubts(findings),
        "measures": tables.measures(findings),
        "confusion": tables.confusion(findings),
        "by_range": tables.coverage_by_range(findings),
        "cohorts": [tables.cohort_view(findings, one) for one in findings.cohorts],
        "quantity": effects and summary.plain_quantity(findings, effects.quantity),
        "features": features,
        "idle": listing(printable(names[j]) for j in np.flatnonzero(effects.sizes == 0))
        if effects is not None and is_sampled
        else "",
        "pairs": pairs,
        "groups": _groups(findings),
        "limits": {
            "features": DRAWN_FEATURES,
            "scripted": SCRIPTED_FEATURES,
            "pairs": DRAWN_PAIRS,
            "swarms": figures.SWARMS,
        },
    }


def _agreement(cards: list[dict[str, Any]]) -> dict[str, tuple[int, int]]:
    """For each method, the rows on which it has the largest Shapley value's player, of how many."""
    parts = dict.fromkeys(part for card in cards for part in card["agrees"])
    votes = {part: [c["agrees"][part] for c in cards if part in c["agrees"]] for part in parts}
    return {part: (sum(cast), len(cast)) for part, cast in votes.items()}


def _groups(findings: Findings) -> list[tuple[str, str]]:
    """The name and the members of each player that is not just one feature."""
    players, schema = findings.players, findings.schema
    groups: list[tuple[str, str]] = []
    if len(schema.shape) > 1:
        # The pictures show where the players lie, and a layer's elements say nothing.
        return groups
    for name, members in zip(players.names, players.features, strict=True):
        if len(members) > 1 or name != schema.features[members[0]].name:
            groups.append((name, listing(schema.features[j].name for j in members)))
    return groups


def _script_data(
    findings: Findings,
    charts: ReportCharts,
    cards: list[dict[str, Any]],
    specs: list[Any],
    articles: list[str],
) -> Markup:
    """All that the script knows, as JSON that cannot end its element."""
    has_values = bool(findings.domains)
    if findings.what_if is None:
        has_values &= len(cards) * len(findings.domains) <= _MOST_LISTED_VALUES
    scripted = list(charts.features.items())[:SCRIPTED_FEATURES] if has_values else []
    players = [j for j, drawn in scripted if drawn.dependence]
    noun, rows = summary.words_of(findings)["noun"], []
    for card in cards:
        row = card["row"]
        decision = None if row.decision is None else printable(row.class_slot.format(row.decision))
        line = {"name": card["name"], "decision": decision, "score": row.prediction}
        line |= {"shown": card["prediction"], "leader": card["pointed"].get("shapley", "")}
        line |= {"disagrees": bool(card["differing"]), "cohorts": row.cohorts}
        line["quantity"] = summary.plain_quantity(findings, row.quantity)
        if has_values:
            line["codes"] = [
                int(c) if c.is_integer() and abs(c) < 1e15 else c for c in row.row.tolist()
            ]
        else:
            line["words"] = " ".join(card.get("conditions", ()))
        if row.shapley is not None and players:
            line["shapley"] = [float(f"{one:.4g}") for one in row.shapley.values[players].tolist()]
        rows.append(line)
    packs = [articles[at : at + _PACKED_ROWS] for at in range(0, len(articles), _PACKED_ROWS)]
    data = {
        "specs": specs,
        "rows": rows,
        "features": _features(findings) if has_values else [],
        "cohorts": [printable(one.column) for one in findings.cohorts],
        "name_columns": [printable(one) for one in (findings.id_column, noun, "id") if one],
        "players": [[j, findings.players.features[j]] for j in players],
        "what_if": findings.what_if and vars(findings.what_if),
        "plain_rows": PLAIN_ROWS,
        "packed_rows": _PACKED_ROWS,
        "packs": [_packed(json.dumps(pack)) for pack in packs],
    }
    text = json.dumps(plain(data), separators=(",", ":"), allow_nan=False)
    if len(text) > _MOST_PLAIN_DATA:
        text = json.dumps({"packed": _packed(text)})
    return Markup(text.replace("<", "\\u003c"))


def _packed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _features(findings: Findings) -> list[dict[str, Any]]:
    """What the search and the what-if controls need. Only common or explained levels are named."""
    lines = [row.row.tolist() for row in findings.rows]
    if findings.what_if is not None:
        recourses = (row.contrast for row in findings.rows)
        lines += [one.witnesses.tolist() for one in recourses if one is not None]
    seen = np.array(lines).reshape(-1, len(findings.domains))
    found = []
    for feature, domain, codes in zip(
        findings.schema.features, findings.domains, seen.T, strict=True
    ):
        levels = None
        if feature.levels is not None:
            named = sorted({*domain.levels, *map(int, codes[~np.isnan(codes)])})
            levels = {code: value_text(feature, code) for code in named}
        found.append(
            {
                "name": printable(feature.name),
                "levels": levels,
                "span": domain.span,
                "is_whole": feature.whole,
                "is_fixed": feature.is_free or (levels is None and feature.seen_only),
                "may_be_missing": domain.has_missing,
                "milliseconds": figures.milliseconds(feature),
            }
        )
    return found
