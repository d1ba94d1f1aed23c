"""A client's error in one line, however Flower and Ray have wrapped it."""

import re

from flwr.app import Error

from fbftl_flwr.runtime.errors import brief

# A traceback's frames are indented, and the exception is on the first line after them.
AFTER_FRAMES = re.compile(r"^  .*\n(\S.*)", re.MULTILINE)
TAIL_CHARACTERS = 50_000


def describe_failure(failure: Error | BaseException | str) -> str:
    if isinstance(failure, BaseException) and failure.args and isinstance(failure.args[0], Error):
        failure = failure.args[0]
    if isinstance(failure, Error):
        failure = failure.reason or "error"
    text = str(failure)[-TAIL_CHARACTERS:]
    raised = AFTER_FRAMES.findall(text) if '  File "' in text else []
    own = [line for line in raised if "ClientAppException" not in line]
    return brief(own[-1] if own else failure)
