"""Collects dynamo's graph breaks."""

from ..compat import dynamo
from ..planning.sites import users_line
from .records import GraphBreak


class BreakLog:
    """The graph breaks that have happened since this object was created."""

    def __init__(self) -> None:
        self._earlier = {id(x): x for x in (*dynamo.graph_breaks(), *dynamo.given_up_frames())}
        self._counts = dynamo.untraceable_counts()

    def read(self) -> list[GraphBreak]:
        breaks = [
            GraphBreak(
                _headline(found.reason),
                users_line([(frame.filename, frame.lineno) for frame in found.user_stack]),
            )
            for found in dynamo.graph_breaks()
            if id(found) not in self._earlier
        ]
        # On a break in a loop or a `try` block, dynamo gives up the whole frame.
        breaks += [
            GraphBreak(
                _headline(found.fail_reason),
                f"{found.fail_user_frame_filename}:{found.fail_user_frame_lineno}",
            )
            for found in dynamo.given_up_frames()
            if id(found) not in self._earlier
        ]
        # It remembers only its latest compiles, but counts every message.
        located = {found.reason for found in breaks}
        messages = map(_headline, dynamo.untraceable_counts() - self._counts)
        breaks += [GraphBreak(reason, "?") for reason in messages if reason not in located]
        return list(dict.fromkeys(breaks))


def _headline(message: str) -> str:
    return message.strip().partition("\n")[0]
