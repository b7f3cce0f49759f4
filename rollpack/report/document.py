"""The frame of a self-contained HTML page. It has no scripts, and fetches nothing."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from tqdm import tqdm

from rollpack.dataset.storage.stored_dataset import StoredDataset

_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def document(
    title: str, kind: str, datasets: Sequence[StoredDataset], warnings: Sequence[str], sections: dict[str, str]
) -> str:
    """A whole page. `sections` has HTML by heading, and one that is empty is left out."""
    totals = [dataset.totals() for dataset in datasets]
    episodes, steps = sum(each.episodes for each in totals), sum(each.steps for each in totals)
    size = tqdm.format_sizeof(sum(each.bytes for each in totals), "B")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}: a rollpack {kind}</title>
<style>{Path(__file__).with_name("style.css").read_text()}</style>
<h1>{escape(title)}</h1>
{note(f"{episodes:,} episodes, {steps:,} steps, {size}")}
{"".join(f'<p class="warning">{escape(text)}</p>' for text in warnings)}
{"".join(f"<h2>{name}</h2>{content}" for name, content in sections.items() if content)}
</html>
"""


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def grid(figures: Sequence[str], style: str = "grid") -> str:
    return f'<div class="{style}">{"".join(figures)}</div>' if figures else ""
