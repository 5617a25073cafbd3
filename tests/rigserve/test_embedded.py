"""Test what `rigserve serve` prints once it has begun to serve. Ray's head is a fake."""

import io

from rich.console import Console

from rigserve import embedded
from rigserve.cluster.state.progress import Reporter
from rigserve.common.errors import StartError
from tests.fake_head import FakeHead


def test_each_crash_and_each_step_of_a_restart_is_printed_once(monkeypatch):
    head, output = FakeHead(monkeypatch), io.StringIO()
    restarts = embedded._Restarts(embedded._Phases(Console(file=output)))
    changes = [
        lambda: head.hold("a", "m", [], serving=True),
        lambda: head.hold("a", "m", [], serving=True, failure="a rank died"),
        lambda: Reporter("b").phase("claiming cards"),
        lambda: head.groups.pop("a"),
        lambda: Reporter("b").fail(StartError("no memory")),
        lambda: Reporter("c").phase("not restarting after 3 failed starts in a row"),
        lambda: head.hold("c", "m", [], serving=True),
        lambda: head.groups.pop("c"),
    ]
    for change in changes:
        change()
        restarts.show_changes()
        restarts.show_changes()
    assert [line.partition("] ")[2] for line in output.getvalue().splitlines()] == [
        "lost replica a, while serving: a rank died",
        "claiming cards",
        "the start failed: no memory",
        "not restarting after 3 failed starts in a row",
        "replica c is ready",
        "lost replica c, while serving: its process or its host was lost",
    ]
