"""Collects dynamo's graph breaks."""

from ..compat import dynamo
from ..planning.sites import user_source_line
from .records import GraphBreak


class BreakLog:
    """The graph breaks that have happened since this object was created."""

    def __init__(self) -> None:
        self._earlier = {id(x): x for x in (*dynamo.graph_breaks(), *dynamo.given_up_frames())}
        self._counts = dynamo.untraceable_counts()

    def read(self) -> list[GraphBreak]:
        breaks = []
        for found in dynamo.graph_breaks():
            if id(found) not in self._earlier:
                source = user_source_line([(x.filename, x.lineno) for x in found.user_stack])
                breaks.append(GraphBreak(_headline(found.reason), source))
        # On a break in a loop or a `try` block, dynamo skips the whole frame.
        for frame in dynamo.given_up_frames():
            if id(frame) not in self._earlier:
                source = f"{frame.fail_user_frame_filename}:{frame.fail_user_frame_lineno}"
                breaks.append(GraphBreak(_headline(frame.fail_reason), source))
        # Dynamo remembers only its latest compiles, but counts every message.
        located = {found.reason for found in breaks}
        messages = map(_headline, dynamo.untraceable_counts() - self._counts)
        breaks += [GraphBreak(reason, "?") for reason in messages if reason not in located]
        return list(dict.fromkeys(breaks))


def _headline(message: str) -> str:
    return message.strip().partition("\n")[0]
