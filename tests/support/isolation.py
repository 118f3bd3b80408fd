"""Cuts this process off from the machine's network. `python -m tests.support.isolation CMD...` runs a command so."""

import fcntl
import os
import socket
import struct
import sys
import tempfile

from dnspath import linux

_SIOCSIFFLAGS = 0x8914
_UP_LOOPBACK_RUNNING = 0x49


def isolate(resolv_conf="nameserver 127.0.0.1\n"):
    linux.enter_private_mounts(also=linux.CLONE_NEWNET)
    # The file must outlive this process: a deleted one cannot be mounted over by the labs and tests below it.
    folder = os.path.join(tempfile.gettempdir(), f"dnspath-isolation-{os.stat('/proc/self/ns/user').st_ino}")
    os.makedirs(folder, exist_ok=True)
    linux.mount("tmpfs", folder, kind="tmpfs")
    with open(os.path.join(folder, "resolv.conf"), "w") as file:
        file.write(resolv_conf)
    linux.mount(file.name, "/etc/resolv.conf", flags=linux.MS_BIND)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))


if __name__ == "__main__":
    isolate()
    os.execvp(sys.argv[1], sys.argv[1:])
