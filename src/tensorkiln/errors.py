"""The errors that tensorkiln raises on purpose."""

from typing import Self


class KilnError(Exception):
    """The base of every tensorkiln error."""


class ModelError(KilnError):
    """The model is invalid or can't be read."""


class UnsupportedError(KilnError):
    """The model is valid, but tensorkiln can't compile it."""


class InputError(KilnError, ValueError):
    """A run was given something that the model can't take."""

    is_index = False  # whether an index or a slice out of bounds was the cause

    def about_index(self, is_index: bool = True) -> Self:
        self.is_index = is_index
        return self


class FormatError(KilnError):
    """A saved file is damaged or comes from a newer release."""


class DeviceError(KilnError):
    """A device is missing, or can't do what was asked of it."""


class QueueFullError(KilnError):
    """A runner has as many requests waiting as it may hold."""


class ClosedError(KilnError, RuntimeError):
    """A runner can't serve a request any more."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A run needs more memory than the machine can give."""
