"""Read a large member of a zip file in place. `ZipFile.open` reads it all again at each seek."""

import io
import os
import struct
import zipfile
from typing import Any


def start_of(path: str | os.PathLike[str], member: zipfile.ZipInfo) -> int:
    """Where in the file the member's bytes begin."""
    with open(path, "rb") as file:
        file.seek(member.header_offset + 26)
        name_and_extra = sum(struct.unpack("<HH", file.read(4)))
        return file.tell() + name_and_extra


def verify(path: str | os.PathLike[str], member: zipfile.ZipInfo) -> None:
    """Raise if the member's checksum is wrong."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        while file.read(1 << 20):
            pass


class Window(io.FileIO):
    """A part of a file, as a file of its own."""

    def __init__(self, path: str | os.PathLike[str], start: int, size: int) -> None:
        super().__init__(path)
        self._start, self._size = start, size
        self.seek(0)

    def tell(self) -> int:
        return super().tell() - self._start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self.tell(), self._size)[whence]
        return super().seek(self._start + origin + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: max(self._size - self.tell(), 0)])
