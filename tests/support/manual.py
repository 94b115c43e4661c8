"""The manual's pages, and the examples in them."""

import re
import textwrap

from tests.support.agent import REPOSITORY

PAGES = {path.stem: path for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """A block of `sh` that starts with #! counts as a `job`."""
    found = [(kind, textwrap.dedent(text)) for kind, text in FENCE.findall(PAGES[page].read_text())]
    return [text for kind, text in found if ("job" if text[:2] == "#!" else kind) == language]


def all_blocks(language):
    return [(page, text) for page in sorted(PAGES) for text in blocks(page, language)]
