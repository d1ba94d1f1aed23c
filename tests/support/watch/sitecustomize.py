"""On PYTHONPATH, this makes every Python process refuse and record any contact beyond loopback."""

import os
import sys


def _watch(event, arguments):
    if event not in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        return
    address = arguments[1] if event == "socket.connect" else arguments
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost", None):
        with open(os.environ["CONTACTS"], "a") as log:
            print(event, address[0], sys.argv[0], file=log)
        raise OSError("tests contact only loopback")


sys.addaudithook(_watch)
