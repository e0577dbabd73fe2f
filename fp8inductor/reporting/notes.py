"""What the runtime says of a call, beside its graphs."""

import logging

from ..core.diagnostics import log, should_log
from . import capture


class Notes:
    """Each goes into the call's report, and the first of each kind into the log."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def add(self, text: str, kind: str) -> None:
        capture.add_note(text)
        if kind not in self._logged and should_log(logging.INFO):
            self._logged.add(kind)
            log.info(text)
