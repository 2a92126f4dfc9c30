"""Bring the pages outside docs/ into the manual, and turn formulas into MathML.

MathML needs no script, so the manual works without a network.
"""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
TOP_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}
LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./((?:\.\./)*(?:notebooks/\w+|CHANGELOG|CONTRIBUTING))\.\w+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    for name, page in TOP_PAGES.items():
        text = (root / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for notebook in sorted(root.glob("notebooks/*.ipynb")):
        text, resources = MarkdownExporter().from_filename(notebook, {"unique_key": notebook.stem})
        text = text.replace("](../docs/", "](../")
        for name, content in {f"{notebook.stem}.md": text, **resources["outputs"]}.items():
            files.append(File.generated(config, f"notebooks/{name}", content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return LINK_OUT_OF_DOCS.sub(r"](\1.md", markdown)


def on_page_content(page_html: str, **_: object) -> str:
    def mathml(match: re.Match[str]) -> str:
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return FORMULA.sub(mathml, page_html)
