"""Joins the stream of a continued answer to the events that its client already has.

The next replica sends the whole stream again, with new ids and times. The repeated events are checked and dropped, and
later ones get the ids that the client knows.
"""

import re
import zlib
from dataclasses import dataclass, field

_EVENT_END = b"\n\n"
_VARYING = re.compile(rb'"(?:id|item_id|call_id|signature|created|created_at|system_fingerprint)":("[^"]*"|[\d.]+)')
"""This cannot match in generated text, where JSON puts a backslash before each quote."""
_BATCH_BYTES = 8192
"""Sent events are summarised in batches of this size, because doing so for each chunk would delay every chunk."""


class StreamDiffers(Exception):
    """The repeated events are not those that the client has."""


@dataclass
class _Summary:
    """Stands for a run of events, without keeping their text."""

    events: int = 0
    checksum: int = 0
    """This covers all but the varying values."""
    values: dict[bytes, None] = field(default_factory=dict)
    """These are the varying values, in the order of their first use."""

    def add(self, events: bytes) -> None:
        parts = _VARYING.split(events)
        self.events += events.count(_EVENT_END)
        self.checksum = zlib.crc32(b"".join(parts[::2]), self.checksum)
        self.values.update(dict.fromkeys(parts[1::2]))


class Splice:
    def __init__(self) -> None:
        self._sent, self._batch = _Summary(), bytearray()
        self._repeated: _Summary | None = None
        self._known: dict[bytes, bytes] = {}
        """This maps each new id or time to the one that the client has."""

    def begin_again(self) -> None:
        """Expect the stream to start over."""
        self._summarise_batch()
        self._repeated = _Summary() if self._sent.events else None

    def for_client(self, events: bytes) -> bytes:
        """Take whole events from the replica, and return those that the client lacks. Raises `StreamDiffers`."""
        if self._repeated:
            events = self._drop_repeated(self._repeated, events)
        if self._known:
            events = _VARYING.sub(self._with_known_value, events)
        self._batch += events
        if len(self._batch) >= _BATCH_BYTES:
            self._summarise_batch()
        return events

    def finish(self) -> None:
        """Raise `StreamDiffers` if the stream has ended before it caught up with the client."""
        if self._repeated:
            raise StreamDiffers

    def _summarise_batch(self) -> None:
        self._sent.add(bytes(self._batch))
        self._batch.clear()

    def _drop_repeated(self, repeated: _Summary, events: bytes) -> bytes:
        rest = events.split(_EVENT_END, self._sent.events - repeated.events)[-1]
        repeated.add(events[: len(events) - len(rest)])
        if repeated.events == self._sent.events:
            if (repeated.checksum, len(repeated.values)) != (self._sent.checksum, len(self._sent.values)):
                raise StreamDiffers
            self._repeated, self._known = None, dict(zip(repeated.values, self._sent.values, strict=True))
        return rest

    def _with_known_value(self, found: re.Match[bytes]) -> bytes:
        return found[0].removesuffix(found[1]) + self._known.get(found[1], found[1])
