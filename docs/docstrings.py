"""A Griffe extension that fits the docstrings to the API reference."""

import re
from typing import Any

import griffe


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        """Markdown would read an example's prompts as a quotation."""
        if obj.docstring:
            example = re.compile(r"^>>> .*", re.DOTALL | re.MULTILINE)
            obj.docstring.value = example.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class_members(self, *, cls: Any, **_: Any) -> None:
        """Without the line `__init__ = Parent.__init__`, the parent's signature shows."""
        if "__init__" in cls.members and cls.members["__init__"].is_attribute:
            cls.del_member("__init__")
