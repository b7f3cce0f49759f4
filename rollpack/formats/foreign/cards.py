"""Reads the credit in the README.md that a dataset has on the Hugging Face Hub."""

import re
from pathlib import Path

from rollpack.common.documents import read_bytes


def license_in(card: Path) -> str:
    text = _text_of(card)
    front_matter = text.partition("\n---")[0] if text.startswith("---") else ""
    stated = re.search(r"""^license:\s*(?:- |\[)?["']?([\w.-]+)""", front_matter, re.MULTILINE)
    return stated[1] if stated else ""


def citation_in(card: Path) -> str:
    """The card's first block of BibTeX. A template's block, which has no entry, does not count."""
    block = _text_of(card).partition("```bibtex")[2].partition("```")[0].strip()
    return block if block.startswith("@") else ""


def _text_of(card: Path) -> str:
    return read_bytes(card, 2**24).decode("utf-8-sig", "replace") if card.is_file() else ""
