"""What MkDocs needs in order to build pages that are written to be read in the repository too."""

import inspect
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import fewbits

_README = Path(__file__).parent.parent / "README.md"


def on_files(files, config):
    """The README is the home page."""
    text = re.sub(r"\]\((?!docs/|\w+:|#)", "](../", _README.read_text(encoding="utf-8"))
    files.append(File.generated(config, "index.md", content=text.replace("](docs/", "](")))


def on_page_markdown(markdown, page, **_):
    """A link to a file outside docs/ becomes plain text. That file must exist."""

    def unlinked(link):
        path = posixpath.normpath(posixpath.join("docs", page.file.src_uri, "..", link[2]))
        is_outside = not path.startswith("docs/") and (_README.parent / path).exists()
        return link[1] if is_outside else link[0]

    return re.sub(r"\[([^\]]+)\]\((\.\./[^)]+)\)", unlinked, markdown)


def _as_markdown(paragraph):
    """Examples become code blocks, and a section such as "Args:" a list."""
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if section := re.fullmatch(r"(Args|Attributes|Raises):\n(.*)", paragraph, re.DOTALL):
        items = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", section[2], flags=re.MULTILINE)
        return f"**{section[1]}**\n\n{items.replace('        ', '    ')}"
    return paragraph


def _function(name, made):
    """Describe a function that is made at import time, and so has no `def` to be read."""
    text, parameters = inspect.getdoc(made), griffe.Parameters()
    if written := re.match(r"`\w+\((.*?), \*.*?`: ", text):  # a ufunc's says how it is called
        arrays = written[1]
        text = f"Computes {text[written.end() :]}"
        for array in arrays.split(", "):
            parameters.add(griffe.Parameter(array, kind=griffe.ParameterKind.positional_only))
    for own in inspect.signature(made).parameters.values():
        if own.kind is not own.VAR_POSITIONAL:
            default = None if own.default is own.empty else repr(own.default)
            kind = griffe.ParameterKind[own.kind.name.lower()]
            parameters.add(griffe.Parameter(own.name, kind=kind, default=default))
    return griffe.Function(name, parameters=parameters, docstring=griffe.Docstring(text))


class Docstrings(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for name in map(str, pkg.exports):
            if pkg[name].is_attribute:
                pkg.set_member(name, _function(name, getattr(fewbits, name)))
        self._convert(pkg)

    def _convert(self, thing):
        if thing.docstring:
            paragraphs = thing.docstring.value.split("\n\n")
            thing.docstring.value = "\n\n".join(map(_as_markdown, paragraphs))
        for member in thing.members.values():
            if not member.is_alias:
                self._convert(member)
