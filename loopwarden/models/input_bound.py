"""The bound on the input of a conversation's next request."""

from __future__ import annotations

from dataclasses import dataclass

from loopwarden.models.token_bounds import image_excess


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
    images: int = 0
    images_added: int = 0

    def grow(self, size: int, images: int = 0) -> None:
        self.size += size
        self.added += size
        if images:
            self.images += images
            self.images_added += images

    def restart(self) -> None:
        """The messages have been rewritten, so the last count says nothing of them."""
        self.size = self.reported = self.images = 0

    def counted(self, tokens: int, frame: int) -> None:
        """All the messages so far take at most `tokens`, by the provider's count."""
        self.reported, self.added, self.images_added, self.frame = tokens, 0, 0, frame

    def input_bound(self, frame: int, frame_size: int, model: str = "") -> int:
        """No fewer tokens than the next request to `model` will have."""
        if self.reported and frame == self.frame:
            return self.reported + self.added + image_excess(model, self.images_added)
        return frame_size + self.size + image_excess(model, self.images)

    def input_estimate(self, frame_size: int) -> int:
        return self.reported + self.added // 3 if self.reported else (frame_size + self.size) // 3
