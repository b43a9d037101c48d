"""The measurements of versus.py as a Markdown table and an SVG chart."""

from html import escape
from statistics import geometric_mean, median

_HEADER = "| Case | Workload | specloom | Fastest peer | Ratio | Of bandwidth | The peer, of that | Of float32 peak |"
_CHARTED = {"prefill": "Prefill", "decode": "Decode", "batch": "Batch of 16"}


def ratio(result: dict) -> float:
    return median(ours / theirs for ours, theirs in zip(result["specloom"], result["peer"], strict=True))


def table(results: list[dict], whole: bool = True) -> str:
    rows = [_row(result) for result in results]
    if not whole:
        return "\n".join(rows)
    lines = [_HEADER, "| --- " * 8 + "|", *rows, "", "| Workload | Geometric mean of the ratios | Lowest |"]
    lines.append("| --- | --- | --- |")
    for workload in dict.fromkeys(result["workload"] for result in results):
        ratios = [ratio(result) for result in results if result["workload"] == workload]
        lines.append(f"| {workload} | {geometric_mean(ratios):.2f} | {min(ratios):.2f} |")
    probes = [each for result in results for each in result["ceilings"]]
    peaks = {name: median(probe[name] for probe in probes) / 1e9 for name in probes[0]}
    ceilings = ", ".join(f"{value:,.1f} {name.replace('_', ' ')}" for name, value in peaks.items() if value)
    return "\n".join([*lines, "", f"Ceilings, in billions a second: {ceilings}."])


def _row(result: dict) -> str:
    def share(engine: str, amount: str, ceiling: str) -> str:
        if result[amount] is None:
            return ""
        turns = zip(result[engine], result["ceilings"], strict=True)
        return f"{median(rate * result[amount] / ceilings[ceiling] for rate, ceilings in turns):.0%}"

    cells = [
        result["case"],
        result["workload"],
        f"{median(result['specloom']):.1f}",
        f"{median(result['peer']):.1f} {result['engine']}",
        f"{ratio(result):.2f}",
        share("specloom", "bytes_per_token", "bytes_read"),
        share("peer", "bytes_per_token", "bytes_read"),
        share("specloom", "operations_per_token", "float32_operations"),
    ]
    return f"| {' | '.join(cells)} |"


def chart(results: list[dict]) -> str:
    """A panel for each workload, with a bar for each case and a line at the fastest peer's speed."""
    results = [result for result in results if result["workload"] in _CHARTED]
    cases = list(dict.fromkeys(result["case"] for result in results))
    left = 225
    panel = 200
    line = 22
    top = 56
    width = left + panel * len(_CHARTED)
    height = top + line * len(cases) + 12
    unit = (panel - 55) / max(map(ratio, results))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" '
        f'font-size="13" fill="#222"><rect width="{width}" height="{height}" fill="#fff"/>',
        '<text x="10" y="20" font-weight="bold">Tokens a second, as a ratio to the fastest peer (dashed)</text>',
    ]
    parts += [f'<text x="10" y="{top + line * row + 13}">{escape(case)}</text>' for row, case in enumerate(cases)]
    for result in results:
        x = left + panel * list(_CHARTED).index(result["workload"])
        y = top + line * cases.index(result["case"])
        length, colour = unit * ratio(result), "#3b7dd8" if ratio(result) >= 1 else "#d8613b"
        parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{line - 5}" fill="{colour}"/>')
        parts.append(f'<text x="{x + max(length, unit) + 5:.1f}" y="{y + 13}">{ratio(result):.2f}</text>')
    for column, title in enumerate(_CHARTED.values()):
        x = left + panel * column
        parts.append(f'<text x="{x}" y="{top - 10}">{title}</text>')
        parts.append(f'<path d="M{x + unit:.1f} {top - 4}V{height - 12}" stroke="#222" stroke-dasharray="3 3"/>')
    return "\n".join([*parts, "</svg>\n"])
