"""A bar chart of the first load's seconds, as SVG."""

_LABELS, _BARS, _ROW = 170, 430, 28


def chart(results):
    rows = sorted((seconds[0], name) for name, seconds in results.items())
    scale, parts = _BARS / rows[-1][0], []
    for number, (seconds, name) in enumerate(rows):
        top, width = 40 + number * _ROW, seconds * scale
        colour = "#017cee" if name.startswith("incload") else "#9aa5b1"
        parts += [
            f'<text x="{_LABELS - 8}" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{width:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{_LABELS + width + 6:.1f}" y="{top + 14}">{seconds:.2f} s</text>',
        ]
    size = f'width="{_LABELS + _BARS + 70}" height="{48 + len(rows) * _ROW}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="12" y="24" font-weight="bold">A million rows, PostgreSQL to PostgreSQL, whole process</text>',
            *parts,
            "</svg>\n",
        ]
    )
