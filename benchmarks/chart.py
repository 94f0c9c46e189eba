"""Draws each workload's time, as a share of the faster peer's, in SVG."""

from collections.abc import Mapping
from html import escape

LABELS, FULL, ROW, TOP = 230, 400, 22, 30  # in pixels. A bar of `FULL` is as slow as the peer


def chart(ratios: Mapping[str, float]) -> str:
    width, height = (
        LABELS + round(FULL * max(1, *ratios.values())) + 90,
        TOP + ROW * len(ratios) + 8,
    )
    peer = LABELS + FULL
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{LABELS}" y="18">Our time (shorter is faster)</text>',
        f'<text x="{peer}" y="18" text-anchor="middle">The faster peer</text>',
        f'<path d="M{peer} {TOP - 6}V{height}" stroke="#555"/>',
    ]
    for number, (label, ratio) in enumerate(ratios.items()):
        top, length = TOP + ROW * number, round(FULL * ratio)
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="17" fill="#b4491f"/>',
            f'<text x="{LABELS + length - 5}" y="{top + 13}" text-anchor="end" fill="white">'
            f"{ratio:.2f}</text>",
        ]
    return "\n".join([*lines, "</svg>\n"])
