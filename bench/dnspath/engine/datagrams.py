"""Sending and receiving many datagrams in one system call, which Python's sockets cannot do."""

from __future__ import annotations

import ctypes
import errno
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST = 256
SLOT_BYTES = 160
_OVERFLOW_BYTES = 65536
# These calls never block, so they need not pay for releasing the GIL; nor for saving errno, which is read in place.
_libc = ctypes.PyDLL(None)
_libc.__errno_location.restype = ctypes.POINTER(ctypes.c_int)
_errno_of_this_thread = _libc.__errno_location


class _Header(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint),
        ("vector", ctypes.c_void_p),
        ("vector_length", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class _Message(ctypes.Structure):
    _fields_ = (("header", _Header), ("length", ctypes.c_uint))


class Datagrams:
    """Slots for MOST datagrams, to send from or to receive into, on a connected, non-blocking socket.

    The slots are small, so that they stay in the CPU's cache. A longer datagram runs over into pages of its own.
    """

    def __init__(self, *, receiving: bool) -> None:
        self.bytes = bytearray(MOST * SLOT_BYTES)  # which compares faster than an array
        self.slots = np.frombuffer(self.bytes, np.uint8).reshape(MOST, SLOT_BYTES)
        self.ids = self.slots.view(">u2")[:, 0]
        self._overflow = np.zeros((MOST, _OVERFLOW_BYTES * receiving), np.uint8)
        self._vectors = np.array(
            [
                (slot.ctypes.data, slot.size, rest.ctypes.data, rest.size)
                for slot, rest in zip(self.slots, self._overflow, strict=True)
            ],
            np.uintp,
        )
        self._messages = (_Message * MOST)()
        for message, vectors in zip(self._messages, self._vectors, strict=True):
            message.header.vector, message.header.vector_length = vectors.ctypes.data, 1 + receiving
        self.lengths = np.frombuffer(memoryview(self._messages), np.uint32).reshape(MOST, -1)[
            :, _Message.length.offset // 4
        ]
        self._pairs = [ctypes.byref(self._messages, index * ctypes.sizeof(_Message)) for index in range(0, MOST, 2)]
        self._errno = _errno_of_this_thread()

    def send(self, descriptor: int, lengths: NDArray[Any]) -> int:
        """How many left, from the first on."""
        self._vectors[: len(lengths), 1] = lengths
        return max(0, int(_libc.sendmmsg(descriptor, self._messages, len(lengths), 0)))

    def receive(self, descriptor: int) -> int:
        """How many came. The rest of each one's slot is zero."""
        self.slots.fill(0)
        count: int = _libc.recvmmsg(descriptor, self._messages, MOST, 0, None)
        if count < 0 and (number := self._errno[0]) != errno.EAGAIN:
            raise OSError(number, errno.errorcode[number])
        return max(0, count)

    def send_pairs(
        self, descriptors: list[int], counts: list[int], lengths: NDArray[Any]
    ) -> dict[int, tuple[int, int]]:
        """Each socket has two slots, and sends `counts` of them. For those that sent fewer: how many, and the errno."""
        self._vectors[: len(lengths), 1] = lengths
        send, short = _libc.sendmmsg, {}
        for descriptor, pair, count in zip(descriptors, self._pairs, counts, strict=False):
            if (sent := send(descriptor, pair, count, 0)) != count:
                number = self._errno[0]
                short[descriptor] = (max(sent, 0), number)
        return short

    def receive_pairs(self, descriptors: list[int], counts: list[int]) -> list[int]:
        """Likewise. Returns how many came to each, or -1. An error stays in its socket's error queue."""
        self.slots.fill(0)
        self.lengths.fill(0)
        return list(map(_libc.recvmmsg, descriptors, self._pairs, counts, repeat(0), repeat(None)))

    def message(self, index: int) -> bytes:
        length = int(self.lengths[index])
        return self.slots[index, :length].tobytes() + self._overflow[index, : max(0, length - SLOT_BYTES)].tobytes()
