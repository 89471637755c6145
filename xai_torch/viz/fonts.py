"""The user's names as text on a figure: never a formula, and in a font that has their letters."""

from functools import cache

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

_USUAL_WEIGHT = 400


def settle_texts(artist: Artist) -> None:
    """Set this on each text, as a figure is drawn later, under the user's own `rcParams`."""
    for text in artist.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
        if not text.get_text().isascii():
            _add_fonts(text)


def _add_fonts(text: Text) -> None:
    own = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    letters = {ord(letter) for letter in text.get_text() if letter.isprintable()}
    absent = frozenset(letter for letter in letters if not own.get_char_index(letter))
    if not absent:
        return
    families, file = _fonts_with(absent, len(font_manager.fontManager.ttflist))
    # matplotlib takes each letter from the first family that has it.
    text.set_fontfamily([*text.get_fontfamily(), *families])
    if file is not None and letters <= _letters_of(file):
        text.get_fontproperties().set_file(file)


@cache
def _fonts_with(letters: frozenset[int], _known_fonts: int) -> tuple[list[str], str | None]:
    """Families that have these letters between them, or else a file that has them all."""
    entries = sorted(font_manager.fontManager.ttflist, key=_plainness)
    families = []
    absent = set(letters)
    for entry in entries:
        # That one has a box for every letter.
        if not entry.name.startswith("Last Resort") and absent & _letters_of(entry.fname):
            families.append(entry.name)
            absent -= _letters_of(entry.fname)
        if not absent:
            return families, None
    # matplotlib lists the system's fonts once, and never learns of one that is installed later.
    later = set(font_manager.findSystemFonts()) - {entry.fname for entry in entries}
    files = (file for file in sorted(later) if letters <= _letters_of(file))
    return families, next(files, None)


def _plainness(entry: font_manager.FontEntry) -> tuple[bool, bool, bool, bool, str]:
    """Upright, regular fonts without serifs come first."""
    is_regular = entry.weight in (_USUAL_WEIGHT, "normal")
    name = entry.name
    return entry.style != "normal", not is_regular, "Mono" in name, "Sans" not in name, name


@cache
def _letters_of(file: str) -> frozenset[int]:
    """None for a font that cannot be drawn at every size, such as one of colour emoji."""
    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(font.get_charmap()) if font.scalable else frozenset()
