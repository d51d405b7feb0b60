"""Lets the API reference show a doctest that has no heading, which Markdown reads as a quote."""

import re

import griffe


class HeadDoctests(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring and "Examples\n---" not in obj.docstring.value:
            heading = "Examples\n--------\n>>>"
            obj.docstring.value = re.sub("(?m)^>>>", heading, obj.docstring.value, count=1)
