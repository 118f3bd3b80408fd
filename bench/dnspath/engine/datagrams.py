"""Sending and receiving many datagrams in one system call, which Python's sockets cannot do."""

from __future__ import annotations

import ctypes
import errno
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnspath import linux

MOST = 128
SLOT_BYTES = 160
_OVERFLOW_BYTES = 65536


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
        self.slots = np.zeros((MOST, SLOT_BYTES), np.uint8)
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

    def send(self, descriptor: int, lengths: NDArray[Any]) -> int:
        """How many left, from the first on."""
        self._vectors[: len(lengths), 1] = lengths
        return max(0, int(linux.libc.sendmmsg(descriptor, self._messages, len(lengths), 0)))

    def receive(self, descriptor: int) -> int:
        """How many came. The rest of each one's slot is zero."""
        self.slots.fill(0)
        count: int = linux.libc.recvmmsg(descriptor, self._messages, MOST, 0, None)
        if count < 0 and (number := ctypes.get_errno()) != errno.EAGAIN:
            raise OSError(number, errno.errorcode[number])
        return max(0, count)

    def message(self, index: int) -> bytes:
        length = int(self.lengths[index])
        return self.slots[index, :length].tobytes() + self._overflow[index, : max(0, length - SLOT_BYTES)].tobytes()
