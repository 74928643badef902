"""MkDocs hooks: the README is the first page, and each file that a page links to becomes a page."""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE_PAGES = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=(#[^)]*)?\))")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, path in OUTSIDE_PAGES.items():
        files.append(File.generated(config, name, content=path.read_text("utf-8")))
    for file in list(files.documentation_pages()):
        for link in LINK.finditer(file.content_string):
            name = _site_name(target := _target(file, link[0]))
            if name.startswith("source/") and target.exists() and name not in files.src_uris:
                files.append(File.generated(config, name, content=_as_page(target)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def relink(link: re.Match[str]) -> str:
        if not (target := _target(page.file, link[0])).exists():
            return link[0]  # MkDocs reports it.
        return posixpath.relpath(_site_name(target), posixpath.dirname(page.file.src_uri) or ".")

    return markdown if page.file.src_uri.startswith("source/") else LINK.sub(relink, markdown)


def _target(file: File, link: str) -> Path:
    origin = OUTSIDE_PAGES.get(file.src_uri, ROOT / "docs" / file.src_uri)
    return (origin.parent / link).resolve()


def _site_name(path: Path) -> str:
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    names = {outside: name for name, outside in OUTSIDE_PAGES.items()}
    return names.get(path) or f"source/{path.relative_to(ROOT).as_posix()}.md"


def _as_page(path: Path) -> str:
    if path.is_dir():
        blocks = [("text", "\n".join(sorted(entry.name for entry in path.iterdir())))]
    elif path.suffix == ".ipynb":
        cells = json.loads(path.read_bytes())["cells"]
        kinds = {"code": "python", "markdown": "markdown"}
        blocks = [(kinds[cell["cell_type"]], "".join(cell["source"])) for cell in cells]
    else:
        blocks = [(path.suffix[1:], path.read_text("utf-8"))]
    fenced = (f"````{language}\n{text}\n````" for language, text in blocks)
    return "\n\n".join([f"# `{path.relative_to(ROOT).as_posix()}`", *fenced])
