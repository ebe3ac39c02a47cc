"""A small program that listens on a port below 1024 in a sandbox, which nothing inside has the right to do.

The sandbox's user namespace belongs to this user, so a process outside may enter it with that right. It runs in a bare
interpreter, and imports nothing of fleetd. It sends the socket over its standard input, or exits with an errno.
"""

import ctypes
import errno
import fcntl
import os
import socket
import sys

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_GET_OWNING_NAMESPACE = 0xB701


def send_listener(pid: str, address: str, port: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    if os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        raise OSError(errno.ESRCH, "that process is in no sandbox")
    if libc.setns(fcntl.ioctl(network, _GET_OWNING_NAMESPACE), _NEW_USER) or libc.setns(network, _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "cannot enter the sandbox")
    listener = socket.create_server((address, int(port)), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])


if __name__ == "__main__":
    try:
        send_listener(*sys.argv[1:])
    except OSError as error:
        sys.exit(error.errno)
