"""Putting a run's table and chart into the manual."""

import re
from pathlib import Path

import report

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
COLORS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#777777")


def write_section(name, lines):
    start, end = f"<!-- {name} -->\n", f"<!-- end {name} -->"
    text = "\n".join(lines)
    pattern = f"{start}.*?{end}"
    page, found = re.subn(pattern, lambda _: f"{start}{text}\n{end}", PAGE.read_text(), flags=re.S)
    assert found, f"{PAGE} has no section {name!r}"
    PAGE.write_text(page)


def draw_chart(path):
    """One dot for each row that has a peer."""
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mxshim"})
    raced = [row for row in report.rows if row.peer]
    groups = list(dict.fromkeys(row.group for row in raced))
    figure, axes = pyplot.subplots(figsize=(8, 1.3 + 0.42 * len(groups)), layout="constrained")
    series = [*report.SIZES, None]
    for place, (size, color) in enumerate(zip(series, COLORS, strict=True)):
        dots = [row for row in raced if (row.size if row.size in series else None) == size]
        heights = [groups.index(row.group) + 0.13 * (place - 2) for row in dots]
        label = f"{report.count(size)} elements" if size else "other"
        axes.scatter([row.ratio() for row in dots], heights, 22, color, label=label, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="black", linewidth=0.8, linestyle=":")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}x")
    axes.set_xlabel(
        "The fastest peer's time over mxshim's. Left of the solid line mxshim is slower."
    )
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.grid(axis="y", color="#eeeeee")
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def publish(section):
    write_section(section, [report.HEADER, *map(str, report.rows)])
    if section == "table":
        write_section("notes", ["| Check | Result |", "|---|--:|", *report.notes])
        draw_chart(PAGE.with_suffix(".svg"))
