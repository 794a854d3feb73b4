"""Real images, and finding them in a request of any format."""

import base64
import json
import re
import struct
import zlib


def png(shade=0, padding=0, side=1):
    """A grey square."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, pixels = (
        struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0),
        zlib.compress(bytes([0, *[shade] * side]) * side),
    )
    chunks = [(b"IHDR", header), (b"IDAT", pixels), (b"paDd", bytes(padding)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)


def images_in(body):
    """The bytes of each, in order."""
    found = re.findall(
        r'(?:"data:image/png;base64,|"media_type": "image/png", "data": ")([^"]+)', json.dumps(body)
    )
    return [base64.b64decode(data) for data in found if data.startswith("iVBOR")]
