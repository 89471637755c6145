"""A Griffe extension for two habits of our docstrings that its Google parser does not know."""

import re
from typing import Any

import griffe

SHARED_ENTRY = re.compile(r"^    \w+(, \w+)+:", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None:
            return
        # In `X_cal, y_cal: ...`, what follows a plain space would be read as a type.
        text = SHARED_ENTRY.sub(
            lambda names: names[0].replace(", ", ",\N{EN SPACE}"), obj.docstring.value
        )
        # Only the plural is set as code.
        obj.docstring.value = text.replace("\nExample:\n", "\nExamples:\n")
