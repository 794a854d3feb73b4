"""Replacing a file that someone else may save at the very same moment."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable
from functools import cache
from typing import Any

_AT_FDCWD, _NOREPLACE, _EXCHANGE = -100, 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def replace_if(new: str, place: str, is_expected: Callable[[str], bool]) -> bool:
    """Put `new` at `place`, if what is there is as expected. Whichever file is left over is then at `new`.

    Linux swaps the two, so that we can look at what we have displaced. Elsewhere we can only look first.
    """
    if not is_expected(place):
        return False
    exists = os.path.lexists(place) or not is_expected(place)
    try:
        if not _rename(new, place, _EXCHANGE if exists else _NOREPLACE):
            os.replace(new, place)
        elif exists and not is_expected(new):
            _rename(new, place, _EXCHANGE)
            return False
    except (FileExistsError, FileNotFoundError):
        return False
    return True


def remove_if(place: str, spare: str, is_expected: Callable[[str], bool]) -> bool:
    """The same for a removal. `spare` is a free name beside `place`."""
    if not is_expected(place):
        return False
    with contextlib.suppress(FileNotFoundError):
        try:
            os.rename(place, spare)
        except OSError as error:  # a full disk may have no room for the name, and the removal makes room
            if error.errno != errno.ENOSPC:
                raise
            spare = place
        if not is_expected(spare):
            os.rename(spare, place)
            return False
        os.unlink(spare)
    return True


def _rename(source: str, target: str, flag: int) -> bool:
    """Returns False if this system or this disk cannot do it."""
    if (renameat2 := _renameat2()) is None:
        return False
    if renameat2(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), flag) == 0:
        return True
    if (number := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(number, os.strerror(number), target)


@cache
def _renameat2() -> Any:
    return getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
