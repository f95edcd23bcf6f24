"""A model's picture for notebooks: its inputs, its commonest operators and its outputs."""

import html
from collections.abc import Sequence

# In pixels: a line's height, a letter's width, the space inside a box, and that between two.
LINE, LETTER, MARGIN, GAP = 18, 7.5, 10, 40
MOST_LINES = 12


def _shortened(lines: Sequence[str]) -> Sequence[str]:
    return [*lines[:MOST_LINES], "..."] if len(lines) > MOST_LINES else lines


def svg(columns: Sequence[tuple[str, Sequence[str]]]) -> str:
    """Titled boxes of text, with an arrow from each to the next."""
    texts = [[title, *_shortened(lines)] for title, lines in columns]
    height = LINE * max(map(len, texts)) + 2 * MARGIN
    parts: list[str] = []
    left = 1.0
    for lines in texts:
        width, own_height = LETTER * max(map(len, lines)) + 2 * MARGIN, LINE * len(lines) + MARGIN
        top = (height - own_height) / 2
        if parts:
            parts.append(f'<path d="M{left - GAP} {height / 2}h{GAP}l-7 -4m7 4l-7 4" fill="none" stroke="gray"/>')
        box = f'x="{left}" y="{top}" width="{width}" height="{own_height}"'
        parts.append(f'<rect {box} rx="6" fill="#f4f6fa" stroke="gray"/>')
        for number, line in enumerate(lines, 1):
            place = f'x="{left + MARGIN}" y="{top + LINE * number}" font-weight="{700 if number == 1 else 400}"'
            parts.append(f"<text {place}>{html.escape(line)}</text>")
        left += width + GAP
    size = f'width="{left - GAP + 1}" height="{height}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">{"".join(parts)}</svg>'
    )
