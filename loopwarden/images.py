"""An image for a model, as plain data."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
from dataclasses import dataclass

from loopwarden.errors import UsageError
from loopwarden.text import brief

LARGEST_IMAGE = 20 * 2**20
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}

ImageSource = bytes | str | os.PathLike[str]


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Image:
    """A PNG, JPEG, GIF or WebP image of up to 20 MiB, from its bytes or its file's path.

    Give it to `ctx.call`, or return it from a tool.
    """

    media_type: str
    """Such as `image/png`."""
    data: str
    """Its bytes, in base64."""
    width: int
    height: int
    """In pixels, as is `width`."""

    def __init__(self, source: ImageSource) -> None:
        import imagesize

        content = source if isinstance(source, bytes | bytearray) else _read(source)
        what = "the image" if content is source else f"the image {brief(str(source))}"
        if len(content) > LARGEST_IMAGE:
            raise UsageError(f"{what} is larger than the limit of {LARGEST_IMAGE:,} bytes")
        if not (kind := next((kind for kind, start in _SIGNATURES.items() if re.match(start, content)), "")):
            raise UsageError(f"{what} is not a PNG, JPEG, GIF or WebP image")
        width, height = imagesize.get(io.BytesIO(content))
        if min(width, height) < 1:
            raise UsageError(f"{what} is damaged: its size cannot be read")
        for name, value in zip(
            ("media_type", "data", "width", "height"),
            (kind, base64.b64encode(content).decode(), width, height),
            strict=True,
        ):
            object.__setattr__(self, name, value)

    def __bytes__(self) -> bytes:
        return base64.b64decode(self.data)

    def __repr__(self) -> str:
        """What stands for it in text. The checksum shows people and guards whether it has changed."""
        return f"[{self.media_type}, {self.width}×{self.height}, {checksum(self.data)}]"

    @property
    def url(self) -> str:
        """The image as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.data}"


def checksum(data: str) -> str:
    """In letters alone, since the stuck detector overlooks what may be a random id."""
    return "".join(chr(ord("a") + byte % 26) for byte in hashlib.sha256(data.encode()).digest()[:16])


def _read(path: object) -> bytes:
    if not isinstance(path, str | os.PathLike) or re.match("(https?|data):", str(path)):
        raise UsageError(f"an image is given as its bytes or its file's path, not {brief(repr(path))}")
    try:
        with open(path, "rb") as file:
            return file.read(LARGEST_IMAGE + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read an image: {brief(str(error), 200)}") from None
