"""Just enough SVG for a chart."""

from __future__ import annotations

import html
import math

LEGEND_ROW = 22

# The image brings its own ground, as a page's theme need not be the system's.
_STYLE = """
@media (prefers-color-scheme: dark) {
  .ground { fill: #0d1117 } .grid { stroke: #30363d } text { fill: #e6edf3 }
}"""
_INK = "#1f2328"
_COLOURS = ("#2f81f7", "#d9730d", "#1a9e6e", "#b45fd1", "#d6455d", "#8b949e")
_CHARACTER_WIDTH = 8


def colour(series: int) -> str:
    """Each stands out from both grounds."""
    return _COLOURS[series % len(_COLOURS)]


def ticks(highest: float) -> list[float]:
    """Round steps from 0 to `highest`, or just past it."""
    unit = 10.0 ** math.floor(math.log10(highest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def legend_width(labels: list[str]) -> int:
    return 40 + _CHARACTER_WIDTH * max(map(len, labels))


class Drawing:
    def __init__(self, width: int, height: int, title: str) -> None:
        self._size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        self._parts = [f"<title>{html.escape(title)}</title>", f"<style>{_STYLE}</style>"]
        self.add("rect", class_="ground", width=width, height=height, rx=6, fill="#ffffff")
        self.text(16, 28, title, "start", font_size=15, font_weight="bold")

    def add(self, tag: str, text: str = "", **attributes: object) -> None:
        written = ""
        for name, value in attributes.items():
            shown = f"{value:.1f}" if isinstance(value, float) else html.escape(str(value))
            written += f' {name.strip("_").replace("_", "-")}="{shown}"'
        self._parts.append(f"<{tag}{written}>{html.escape(text)}</{tag}>")

    def text(self, x: float, y: float, text: str, anchor: str = "middle", **more: object) -> None:
        self.add("text", text, x=x, y=y, text_anchor=anchor, fill=_INK, **more)

    def grid_line(self, x1: float, y1: float, x2: float, y2: float) -> None:
        self.add("line", class_="grid", x1=x1, y1=y1, x2=x2, y2=y2, stroke="#d8dee4")

    def legend(self, x: float, y: float, labels: list[str]) -> None:
        for series, label in enumerate(labels):
            top = y + LEGEND_ROW * series
            self.add("rect", x=x, y=top, width=12, height=12, rx=2, fill=colour(series))
            self.text(x + 18, top + 11, label, "start")

    def render(self) -> str:
        font = 'font-family="sans-serif" font-size="13"'
        root = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {self._size} {font}>'
        return "\n".join([root, *self._parts, "</svg>\n"])
