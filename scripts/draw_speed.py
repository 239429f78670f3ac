"""Writes docs/speed.svg, and the table of figures in docs/performance.md, from bench/results/h100.csv."""

import csv
import math
import re
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from statistics import geometric_mean

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path("bench/results/h100.csv")
BASELINE = Path("bench/results/h100_transformers.csv")
VLLM = Path("bench/results/h100_vllm.csv")
PEERS = Path("bench/peers.csv")
CHART = Path("docs/speed.svg")
PAGE = Path("docs/performance.md")
BEGIN = "<!-- scripts/draw_speed.py writes from here -->\n"
END = "<!-- to here -->\n"
CONTROL_TOLERANCE = 0.05

WIDTH, LEFT, RIGHT, TOP, ROW, BOTTOM = 820, 280, 730, 64, 52, 34
TICKS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16)
STYLE = """<style>
text { font: 14px sans-serif; fill: #1f2328 }
.note { font-size: 12px; fill: #59636e }
.strong { font-weight: bold }
</style>"""


@dataclass
class Family:
    """Each ratio is another's time over ours."""

    name: str
    peers: list[str] = field(default_factory=list)
    against_peer: dict[str, float] = field(default_factory=dict)
    against_control: list[float] = field(default_factory=list)
    shares_of_limit: list[float] = field(default_factory=list)
    controls_off: int = 0

    @property
    def mean(self) -> float:
        return geometric_mean(self.against_peer.values())


def read_rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def compare(results: list[dict[str, str]], peers: list[dict[str, str]]) -> list[Family]:
    """In the order of the peers' file. A case without a peer is left out."""
    measured = {row["case"]: row for row in results}
    families: dict[str, Family] = {}
    for peer in peers:
        if not (ours := measured.get(peer["case"])):
            continue
        family = families.setdefault(ours["family"], Family(ours["family"]))
        if (name := f"{peer['peer']} {peer['version']}") not in family.peers:
            family.peers.append(name)
        family.against_peer[ours["case"]] = float(peer["peer_us"]) / float(ours["us"])
        family.shares_of_limit.append(float(ours["share_of_limit"]))
        if control := ours.get("cublaslt_us"):
            family.against_control.append(float(control) / float(ours["us"]))
            drift = float(control) / float(peer["cublaslt_us"] or control)
            family.controls_off += abs(drift - 1) > CONTROL_TOLERANCE
    return list(families.values())


def figures(families: list[Family], card: str) -> str:
    lines = [
        "![Speed over the fastest peer, by family](speed.svg)",
        "",
        f"Measured on an {card} with `samebits bench --out {RESULTS}`.",
        f"[That file](../{RESULTS}) has every case.",
        "",
        "| family | cases | peer | over the peer | worst case | over cuBLASLt | share of the limit |",
        "|---|--:|---|--:|---|--:|--:|",
    ]
    for family in families:
        worst, least = min(family.against_peer.items(), key=lambda item: item[1])
        control = f"{geometric_mean(family.against_control):.2f}x" if family.against_control else ""
        lines.append(
            f"| `{family.name}` | {len(family.against_peer)} | {' or '.join(family.peers)} "
            f"| {family.mean:.2f}x | {least:.2f}x at `{worst.partition('/')[2]}` | {control} "
            f"| {geometric_mean(family.shares_of_limit):.0%} |"
        )
    off = [f"{f.controls_off} of {len(f.against_control)} in `{f.name}`" for f in families if f.controls_off]
    if off:
        lines += ["", f"cuBLASLt was more than 5% off its recorded time in some cases: {', '.join(off)}."]
    return "\n".join(lines) + "\n"


def widths(results: list[dict[str, str]]) -> str:
    """A table of EXL3's other widths, each over the time of width 4. Empty if none was measured."""
    times = {row["case"]: float(row["us"]) for row in results}
    rows: dict[str, dict[float, str]] = {}
    for result in results:
        if result["family"] != "exl3_widths":
            continue
        start, bits, end = re.split(r"_b([\d.]+)_", result["case"])
        if usual := times.get(f"{start}_b4_{end}"):
            label = f"`{start.partition('/')[2]}_{end}`"
            rows.setdefault(label, {})[float(bits)] = f"{float(result['us']) / usual:.2f}"
    if not rows:
        return ""
    columns = sorted({bits for cells in rows.values() for bits in cells})
    table = [
        ["EXL3's time over that of width 4", *(f"{bits:g}" for bits in columns)],
        ["---", *("--:" for _ in columns)],
        *([label, *(cells.get(bits, "") for bits in columns)] for label, cells in rows.items()),
    ]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in table)


def expert_variations(results: list[dict[str, str]]) -> str:
    """A table of EXL3 experts under other conditions, each over its usual case's time. Empty without any."""
    conditions = {
        "exl3_moe_8_rows": "in 8-row tiles",
        "exl3_moe_skewed": "half of the routes to one expert",
        "exl3_moe_widths": "over width 4",
    }
    times = {row["case"]: float(row["us"]) for row in results}
    lines = []
    for family, condition in conditions.items():
        for result in (row for row in results if row["family"] == family):
            shape = result["case"].partition("/")[2]
            usual_shape = re.sub(r"_b\d_", "_b4_", shape) if family == "exl3_moe_widths" else shape
            if usual := times.get(f"exl3_moe/{usual_shape}"):
                us = float(result["us"])
                lines.append(f"| {condition} | `{shape}` | {us:.0f} | {us / usual:.2f} |\n")
    head = "\n| EXL3 experts | case | us | times the usual time |\n|---|---|--:|--:|\n"
    return head + "".join(lines) if lines else ""


def models(results: list[dict[str, str]], baseline: list[dict[str, str]]) -> str:
    """A table of whole models, beside transformers in bf16 on the same card. Empty if none was measured."""
    ours = [row for row in results if row["case"].startswith("model/")]
    if not ours:
        return ""
    theirs = {row["case"]: row for row in baseline if row["card"] == ours[0]["card"]}
    lines = [
        "",
        "| whole model | ms a step | tokens/s | share of the limit | transformers, tokens/s | GB beyond "
        "weights and cache |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for row in ours:
        name = row["case"].partition("/")[2]
        other = theirs.get(re.sub(r"_(fp8|exl3_b\d)_", "_", name))
        other_rate = f"{float(other['tokens_per_s']):,.0f}" if other else ""
        lines.append(
            f"| `{name}` | {float(row['us']) / 1e3:.2f} | {float(row['tokens_per_s']):,.0f} "
            f"| {float(row['share_of_limit']):.0%} | {other_rate} "
            f"| {int(row['other_device_bytes']) / 1e9:.2f} |"
        )
    shares: dict[str, list[float]] = {}
    for row in ours:
        shares.setdefault(row["family"], []).append(float(row["share_of_limit"]))
    *first, last = (f"{geometric_mean(values):.0%} in `{family}`" for family, values in shares.items())
    means = f"{', '.join(first)} and {last}" if first else last
    lines += ["", f"The mean share of the limit is {means}."]
    if other := next(iter(theirs.values()), None):
        lines.append(
            f"The baseline is transformers {other['transformers']} on PyTorch {other['torch']}, in bf16."
        )
    return "\n".join(lines) + "\n"


def engine(results: list[dict[str, str]], vllm: list[dict[str, str]]) -> str:
    """A table of the engine with default options, beside vLLM's two modes. Empty if it was not measured."""
    ours = [row for row in results if row["case"].startswith("engine/")]
    if not ours:
        return ""
    theirs = {row["case"]: row for row in vllm}
    lines = [
        "",
        "| [default options](#the-engine-with-default-options) | ms | tokens/s | over vLLM 0.26 "
        "| over its batch-invariant mode |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in ours:
        us, other = float(row["us"]), theirs.get(row["case"])
        modes = ("default_us", "batch_invariant_us")
        ratios = [f"{float(other[mode]) / us:.2f}x" if other else "" for mode in modes]
        name, rate = row["case"].partition("/")[2], float(row["tokens_per_s"])
        lines.append(f"| `{name}` | {us / 1e3:,.2f} | {rate:,.0f} | {' | '.join(ratios)} |")
    return "\n".join(lines) + "\n"


def text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'


def upright_line(x: float, top: float, bottom: float, colour: str, width: int = 1) -> str:
    return f'<path d="M{x:.1f} {top:.0f}V{bottom:.0f}" stroke="{colour}" stroke-width="{width}"/>'


def chart(families: list[Family], card: str) -> str:
    ratios = [1.0, *(ratio for family in families for ratio in family.against_peer.values())]
    low, high = min(ratios) / 1.08, max(ratios) * 1.08
    bottom = TOP + ROW * len(families)

    def place(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(ratio / low) / math.log(high / low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + BOTTOM}" '
        f'viewBox="0 0 {WIDTH} {bottom + BOTTOM}">',
        STYLE,
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        text(16, 26, f"Speed over the fastest peer on an {card}", "strong"),
        text(
            16, 45, "A dot for each case, and a bar at their geometric mean. Right of 1x is faster.", "note"
        ),
    ]
    for tick in TICKS:
        if low <= tick <= high:
            parts.append(upright_line(place(tick), TOP, bottom, "#59636e" if tick == 1 else "#e1e4e8"))
            parts.append(text(place(tick), bottom + 18, f"{tick:g}x", "note", "middle"))
    for index, family in enumerate(families):
        middle = TOP + ROW * (index + 0.5)
        parts.append(text(16, middle - 3, family.name))
        parts.append(text(16, middle + 13, " or ".join(family.peers), "note"))
        for number, ratio in enumerate(family.against_peer.values()):
            y = middle + (number * 3 % 7 - 3) * 4  # Keeps equal ratios apart.
            parts.append(
                f'<circle cx="{place(ratio):.1f}" cy="{y:.0f}" r="3.5" fill="#0969da" opacity="0.5"/>'
            )
        parts.append(upright_line(place(family.mean), middle - 19, middle + 19, "#bc4c00", 3))
        parts.append(text(WIDTH - 16, middle + 5, f"{family.mean:.2f}x", "strong", "end"))
    return "\n".join([*parts, "</svg>"]) + "\n"


def documents(root: Path) -> dict[Path, str]:
    """What each file should hold. There is no chart without results."""
    before, _, rest = (root / PAGE).read_text().partition(BEGIN)
    _, marked, after = rest.partition(END)
    if not marked:
        raise SystemExit(f"{PAGE} has lost the comments that mark its table of figures")
    results = read_rows(root / RESULTS)
    families = compare(results, read_rows(root / PEERS))
    if not families:
        return {PAGE: f"{before}{BEGIN}No results are recorded.\n{END}{after}"}
    card, *others = sorted({row["card"] for row in results})
    if others:
        raise SystemExit(f"{RESULTS} mixes results of an {card} and an {others[0]}")
    tables = figures(families, card) + engine(results, read_rows(root / VLLM))
    tables += models(results, read_rows(root / BASELINE)) + widths(results) + expert_variations(results)
    return {PAGE: f"{before}{BEGIN}{tables}\n{END}{after}", CHART: chart(families, card)}


if __name__ == "__main__":
    for path, content in documents(ROOT).items():
        draft = (ROOT / path).with_suffix(".partial")
        draft.write_text(content)
        draft.replace(ROOT / path)
