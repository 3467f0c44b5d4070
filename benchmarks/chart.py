"""Grouped horizontal bars as SVG."""

from html import escape

COLOURS = ("#b8bec7", "#7f8b9b", "#e0a458", "#1f6feb")
LEFT, WIDTH, BAR, GAP, TOP = 150, 480, 13, 14, 62


def bar_chart(title: str, groups: dict[str, dict[str, float]]) -> str:
    """One group of bars for each key of `groups`, with a dashed line at 1."""
    scale = WIDTH / max(1, *(value for bars in groups.values() for value in bars.values()))

    def text(x: float, y: float, content: str, extra: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{escape(content)}</text>'

    def bar(x: float, y: float, width: float, colour: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 1}" fill="{colour}"/>'

    parts = [text(LEFT, 20, title, 'font-size="15" font-weight="bold"')]
    for i, (label, colour) in enumerate(zip(next(iter(groups.values())), COLOURS, strict=True)):
        parts += [bar(LEFT + 120 * i, 33, BAR, colour), text(LEFT + 120 * i + 18, 43, label)]
    y = TOP
    for name, bars in groups.items():
        parts.append(text(LEFT - 8, y + BAR * len(bars) / 2 + 4, name, 'text-anchor="end"'))
        for value, colour in zip(bars.values(), COLOURS, strict=True):
            parts.append(bar(LEFT, y, value * scale, colour))
            parts.append(text(LEFT + value * scale + 4, y + 10, f"{value:.2f}", 'font-size="10"'))
            y += BAR
        y += GAP
    parts.append(
        f'<path d="M{LEFT + scale:.0f} {TOP - 6}V{y}" stroke="#444" stroke-dasharray="3"/>'
    )
    size = f'width="{LEFT + WIDTH + 50}" height="{y + 6}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
