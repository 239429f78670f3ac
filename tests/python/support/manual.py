"""The README and the pages under docs/, as GitHub reads them."""

import re
from collections import Counter
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]


class Page:
    def __init__(self, path):
        self.path = path
        self.name = path.stem
        self._tokens = MarkdownIt().enable("table").parse(path.read_text())

    def __repr__(self):
        return self.name

    def blocks(self, *languages):
        return [token.content for token in self._tokens if token.type == "fence" and token.info in languages]

    @property
    def anchors(self):
        seen, anchors = Counter(), set()
        for before, token in zip(self._tokens, self._tokens[1:], strict=False):
            if before.type == "heading_open":
                title = "".join(part.content for part in token.children)
                slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
                seen[slug] += 1
        return anchors

    def broken_links(self):
        """Links and images within the repository that lead to no file, or to no heading."""
        parts = [part for token in self._tokens for part in token.children or []]
        targets = [target for part in parts if (target := part.attrGet("href") or part.attrGet("src"))]
        return [target for target in targets if "://" not in target and not self._has(target)]

    def _has(self, target):
        name, _, anchor = target.partition("#")
        file = self.path.parent / name if name else self.path
        return file.exists() and (not anchor or anchor in Page(file).anchors)


PAGES = [Page(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]]


def pages_with(*languages):
    return [page for page in PAGES if page.blocks(*languages)]
