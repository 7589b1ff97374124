"""Draws speed against staleness for docs/partial-rollout.md. partial_speed.py measures it."""

import math

_LEFT = 50
_RIGHT = 460
_TOP = 30
_BOTTOM = 230
_COLOURS = ("#d95f02", "#1f77b4")


def svg(curves):
    """Draw named curves of pairs (stale share, gain over plain rollout) as an SVG image."""
    most = math.ceil(2 * max(gain for curve in curves.values() for _, gain in curve) + 0.2) / 2

    def place(stale, gain):
        height = (gain - 1) / (most - 1) * (_BOTTOM - _TOP)
        return round(_LEFT + stale * (_RIGHT - _LEFT)), round(_BOTTOM - height)

    def text(x, y, words, anchor="middle", colour="#333"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [
        '<rect width="480" height="275" fill="white"/>',
        text(_LEFT - 36, 16, "trained tokens a second of whole steps, over plain rollout", "start"),
        text((_LEFT + _RIGHT) // 2, 267, "share of stale tokens"),
    ]
    for halves in range(2, round(2 * most) + 1):
        _, y = place(0, halves / 2)
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(text(_LEFT - 8, y + 4, f"{halves / 2:g}x", "end"))
    parts += [text(place(n / 4, 1)[0], _BOTTOM + 18, f"{n / 4:.0%}") for n in range(5)]
    for (name, curve), colour in zip(curves.items(), _COLOURS, strict=False):
        points = [place(*point) for point in sorted(curve)]
        line = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points]
        parts.append(text(points[-1][0] + 8, points[-1][1] + 4, name, "start", colour))
    size = 'viewBox="0 0 480 275" width="480" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
