"""The images in what a tool returns."""

from __future__ import annotations

from typing import Any

from loopwarden.images import Image

# Anthropic takes no larger image, and a result with one would make it refuse every later request.
_LARGEST_SHOWN = 5 * 2**20  # in base64
_MOST_SHOWN = 8
_DEEPEST = 8


def without_images(value: Any, shown: list[Image], depth: int = 0) -> Any:
    """`value`, with words in place of each image in it. Those that a model can be given join `shown`."""
    if isinstance(value, Image):
        if len(value.data) > _LARGEST_SHOWN:
            return f"{value!r} is not shown: the limit is {_LARGEST_SHOWN * 3 // 4:,} bytes"
        if len(shown) >= _MOST_SHOWN:
            return f"{value!r} is not shown: the limit is {_MOST_SHOWN} images in one result"
        shown.append(value)
        return repr(value)
    if depth < _DEEPEST and type(value) in (list, tuple):
        return [without_images(each, shown, depth + 1) for each in value]
    if depth < _DEEPEST and type(value) is dict:
        return {name: without_images(each, shown, depth + 1) for name, each in value.items()}
    return value
