"""Names in scripts that the figures' fonts lack."""

from collections.abc import Iterable

from matplotlib.font_manager import FontProperties, findfont, get_font

_BOX = "□"


def drawable(text: str) -> str:
    """With a box for each missing character, about which matplotlib would warn at every use."""
    if text.isascii() and text.isprintable():
        return text
    families = FontProperties().get_family()
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in families]
    return "".join(c if any(font.get_char_index(ord(c)) for font in fonts) else _BOX for c in text)


def note_on(names: Iterable[str]) -> str | None:
    if not (lacking := [name for name in dict.fromkeys(names) if drawable(name) != name]):
        return None
    return (
        f"The figures' font lacks characters of {len(lacking)} name(s), such as {lacking[0]!r}, "
        "and shows boxes for them. The tables have the full names. To draw them, set font.family "
        "in matplotlib to a font that has them."
    )
