import os
import socket
import uuid

import psutil
import pytest

from rigserve.common import descriptors
from rigserve.common.descriptors import DescriptorStore, close_all, put, take
from tests.servers import wait_for


@pytest.fixture
def store():
    DescriptorStore(name := f"rigserve-test-{uuid.uuid4().hex}")
    return name


def leave(store, rank, *texts):
    made = [os.memfd_create("test") for _ in texts]
    for descriptor, text in zip(made, texts, strict=True):
        os.write(descriptor, text)
    put(store, rank, made)
    close_all(made)


def texts_of(store, rank):
    taken = take(store, rank)
    texts = [os.pread(each, 16, 0) for each in taken]
    close_all(taken)
    return texts


def test_each_rank_takes_back_once_what_it_left_last_and_nothing_stays_open(store):
    before, many = psutil.Process().num_fds(), [b"%d" % number for number in range(300)]
    leave(store, 0, b"old")
    leave(store, 0, *many)
    leave(store, 1, b"other")
    assert [texts_of(store, rank) for rank in (0, 0, 2, 1)] == [many, [], [], [b"other"]]
    wait_for(lambda: psutil.Process().num_fds() <= before, 5, "the store to close its copies")


def test_a_rank_that_dies_while_it_hands_over_leaves_nothing(store):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dying:
        dying.connect(f"\0{store}")
        dying.send(b"put 0")
        socket.send_fds(dying, [b"one"], [os.memfd_create("test")])
    assert take(store, 0) == []


def test_another_users_store_gets_nothing(store, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(descriptors.os, "getuid", lambda: os.geteuid() + 1)
        with pytest.raises(PermissionError):
            leave(store, 0, b"weights")
    assert take(store, 0) == []
