"""A Griffe extension for the API reference: Markdown would read ``>>>`` as a quotation."""

import re

from griffe import Extension, Object

DOCTEST = re.compile(r"^( *)>>> .*(\n.+)*", re.MULTILINE)


class FenceDoctests(Extension):
    def on_instance(self, *, obj: Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
