"""The most input tokens that a program's request can take."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.upstreams import Route
from loopwarden.models.pricing.token_bounds import image_tokens

_UNSEEN_REASONING = 16_384  # beyond its bytes, for encrypted reasoning that did not come through this run
_LOOSE_END = 4  # programs rewrite the last few parts of a request, to move a reminder or a cache mark


@dataclass(frozen=True, slots=True)
class Counted:
    """The provider's count of a request's input, and the checksums that tell what it covers."""

    tokens: int
    frame: list[str]
    prefixes: list[str]
    """Of the history up to each of its last few parts."""

    @classmethod
    def of(cls, request: ProgramRequest, tokens: int) -> Counted:
        return cls(tokens, list(request.frame), _prefixes(request)[-_LOOSE_END:])


def input_bound(
    request: ProgramRequest, route: Route, encrypted: Mapping[str, int], last: Counted | None
) -> int:
    """Its bytes and allowances, or if that is less, the count of the `last` request plus all that is new.

    `encrypted` gives the tokens behind each piece of encrypted reasoning that the run has seen written.
    """
    parts, image = request.parts, image_tokens(route.tariff.name)
    reasoning = [
        encrypted.get(part.reasoning_id, _UNSEEN_REASONING) if part.reasoning_id else 0 for part in parts
    ]
    sizes = [part.size + image * part.images for part in parts]
    bound = sum(request.frame.values()) + sum(sizes) + sum(reasoning)
    if last is None:
        return bound
    prefixes = _prefixes(request)
    same = max((at for at, prefix in enumerate(prefixes, 1) if prefix in last.prefixes), default=0)
    new = sum(size for checksum, size in request.frame.items() if checksum not in last.frame)
    # A provider may have left old reasoning out of its count, because of a message or a setting that is gone.
    only_added = same and prefixes[same - 1] == last.prefixes[-1] and request.settings in last.frame
    new += sum(sizes[same:]) + sum(reasoning[same if only_added else 0 :])
    return min(bound, last.tokens + new)


def _prefixes(request: ProgramRequest) -> list[str]:
    checksum, prefixes = hashlib.sha256(), []
    for part in request.parts:
        checksum.update(part.checksum)
        prefixes.append(checksum.hexdigest()[:24])
    return prefixes
