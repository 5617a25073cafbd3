"""The CPU engine's readers of vLLM's message queues sleep, and must not depend on every wake-up."""

import zmq


def test_a_reader_that_has_just_read_looks_again_without_a_wake_up(tmp_path):
    from rigserve.patches.cpu.pipeline import SleepingCondition

    context = zmq.Context()
    reader, polls = SleepingCondition(True, context, f"ipc://{tmp_path}/q"), []
    poll, reader.poller.poll = reader.poller.poll, lambda timeout: polls.append(timeout) or poll(0)
    reader.record_read()
    reader.wait()
    reader.last_read -= 60
    reader.wait(5000)
    context.destroy(linger=0)
    assert polls == [10, 5000]
