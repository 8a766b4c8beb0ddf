"""Renders CPU time as an SVG dot plot. The scale is logarithmic, because a request costs 1,000 times a token."""

import math
from collections.abc import Mapping
from html import escape

from benchmarks.report import format_number

# These colors are legible on both light and dark backgrounds.
_GREY = "#737d88"
_ACCENT = "#2f7ded"
_WIDTH = 760
_LEFT = 120
_RIGHT = 690
_ROW_HEIGHT = 19


def render_chart(microseconds: Mapping[str, Mapping[str, float]], highlight: str) -> str:
    """`microseconds` maps each workload to the CPU time of each gateway."""
    panels = {
        title: sorted((value, name) for name, value in row.items() if math.isfinite(value))
        for title, row in microseconds.items()
    }
    exponents = [math.log10(value) for panel in panels.values() for value, _ in panel]
    min_exponent = math.floor(min(exponents))
    max_exponent = math.ceil(max(exponents))

    def compute_x(value: float) -> int:
        return round(_LEFT + (math.log10(value) - min_exponent) / (max_exponent - min_exponent) * (_RIGHT - _LEFT))

    heading = "CPU in µs: further left is better (log scale)"
    y = 46
    ticks = [10**exponent for exponent in range(min_exponent, max_exponent + 1)]
    parts = [_render_text(8, 20, heading, 'font-size="15" font-weight="600"')]
    parts += [_render_text(compute_x(tick), y, f"{tick:,}", 'text-anchor="middle"') for tick in ticks]
    for title, panel in panels.items():
        y += 30
        parts.append(_render_text(8, y, title, 'font-weight="600"'))
        grid = "".join(f"M{compute_x(tick)} {y + 7}v{len(panel) * _ROW_HEIGHT}" for tick in ticks)
        parts.append(f'<path d="{grid}" stroke="{_GREY}" opacity="0.25"/>')
        for value, name in panel:
            y += _ROW_HEIGHT
            style = f'fill="{_ACCENT}" font-weight="700"' if name == highlight else ""
            parts += [
                _render_text(_LEFT - 12, y, name, f'text-anchor="end" {style}'),
                f'<path d="M{_LEFT} {y - 4}H{compute_x(value)}" stroke="{_GREY}" stroke-dasharray="1 3"/>',
                f'<circle cx="{compute_x(value)}" cy="{y - 4}" r="5" fill="{_ACCENT if style else _GREY}"/>',
                _render_text(compute_x(value) + 10, y, format_number(value), style),
            ]
    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 16}" width="{_WIDTH}" role="img"'
        f' font-family="system-ui, sans-serif" font-size="13" fill="{_GREY}"><title>{heading}</title>'
    )
    return "\n".join([opening_tag, *parts, "</svg>\n"])


def _render_text(x: int, y: int, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
