"""Refuse every connection and name look-up that would leave this machine.

The test suite puts this folder on PYTHONPATH, so each Python process that a test starts runs it first.
"""

import ipaddress
import sys


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost")
    return address.is_loopback or address.is_unspecified


def _refuse_outsiders(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_loopback(host):
        raise PermissionError(f"Tests may only talk to loopback, not to {host}.")


sys.addaudithook(_refuse_outsiders)
