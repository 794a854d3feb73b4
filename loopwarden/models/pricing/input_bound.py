"""The bound on the input of a conversation's next request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from loopwarden.images import Image
from loopwarden.models.pricing.token_bounds import image_excess, patches


@dataclass
class InputBound:
    """Bytes at first, and then the provider's last count plus the bytes added since.

    A `frame` is a checksum of the model, the system text and the tools. A count holds only for its own.
    """

    size: int = 0
    """Of all the messages. It is kept as they come, so that a step's work does not grow with the run."""
    reported: int = 0
    """The provider's count of the last request, with its reply. 0 when there is none to go by."""
    added: int = 0
    frame: int = 0
    images: list[int] = field(default_factory=list)
    """The patches of each image in the messages."""
    images_counted: int = 0

    def grow(self, size: int, images: Sequence[Image] = ()) -> None:
        self.size += size
        self.added += size
        if images:
            self.images += map(patches, images)

    def restart(self) -> None:
        """The messages have been rewritten, so the last count says nothing of them."""
        self.size, self.reported, self.images = 0, 0, []

    def counted(self, tokens: int, frame: int) -> None:
        """All the messages so far take at most `tokens`, by the provider's count."""
        self.reported, self.added, self.frame, self.images_counted = tokens, 0, frame, len(self.images)

    def input_bound(self, frame: int, frame_size: int, model: str = "") -> int:
        """No fewer tokens than the next request to `model` will have."""
        counted = self.reported and frame == self.frame
        bound = self.reported + self.added if counted else frame_size + self.size
        if self.images:
            bound += image_excess(model, self.images[self.images_counted if counted else 0 :])
        return bound

    def input_estimate(self, frame_size: int) -> int:
        return self.reported + self.added // 3 if self.reported else (frame_size + self.size) // 3
