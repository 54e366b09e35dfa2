"""Sphinx builds the site from the repository's own Markdown, with the README as its first page."""

import re

project = html_title = "airflow-incload"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md"]
exclude_patterns = [".*", "build", "tests"]
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False
html_additional_pages = {"index": "index.html"}
templates_path = ["site"]


def add_navigation(app, name, source):
    """Each row of the README's table of pages becomes a section of the sidebar."""
    if name == root_doc:
        for part, links in re.findall(r"^\| ([\w ]+) \| (\[.*) \|$", source[0].partition("## Manual")[2], re.M):
            pages = "\n".join(re.findall(r"\]\((.*?)\.md\)", links))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {part}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_navigation)
