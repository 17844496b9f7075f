"""Read a large member of a zip file in place. `ZipFile.open` reads it all again at each seek."""

import io
import os
import struct
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any


@contextmanager
def open_member(path: str | os.PathLike[str], member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """The member as a file. Its checksum is tested meanwhile, and a bad one raises at the end."""
    with open(path, "rb") as file, zipfile.ZipFile(path) as archive, ThreadPoolExecutor(1) as pool:
        if member.compress_type != zipfile.ZIP_STORED:  # It has been packed again.
            yield io.BytesIO(archive.read(member))
            return
        checked = pool.submit(_read_through, archive, member)
        file.seek(member.header_offset + 26)
        name_and_extra = sum(struct.unpack("<HH", file.read(4)))
        yield io.BufferedReader(_Window(file, file.tell() + name_and_extra, member.file_size))
        checked.result()


def _read_through(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    with archive.open(member) as file:
        while file.read(1 << 23):
            pass


class _Window(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        file.seek(start)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._file.tell() - self._start, self._size)[whence]
        return self._file.seek(self._start + origin + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self._size - self.tell(), 0)])
