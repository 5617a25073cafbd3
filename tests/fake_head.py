"""Fake what Ray's head keeps: its key-value store, its placement groups and its count of free GPUs."""

import threading

from ray._private import auto_init_hook, state, worker
from ray.experimental import internal_kv

from rigserve.cluster.state.replicas import ReplicaRecord


class FakeHead:
    """Every call waits while `awake` is clear, as a call to a paused head does."""

    def __init__(self, monkeypatch):
        self.store, self.groups, self.free_gpus = {}, {}, {}
        self.awake, self.waited = threading.Event(), []
        self.awake.set()
        monkeypatch.setattr(internal_kv, "global_gcs_client", self)
        monkeypatch.setattr(state, "state", self)
        # Ray would otherwise start a real cluster for the first call.
        monkeypatch.setattr(auto_init_hook, "enable_auto_connect", False)
        monkeypatch.setattr(worker.global_worker, "check_connected", lambda: None)

    def hold(self, name, model, stages, **fields):
        """Record a replica that holds the cards of `stages`, which are pairs of a host and its GPUs."""
        self.groups[name] = {"state": "CREATED", "name": name}
        stages = [{"host": host, "gpus": gpus} for host, gpus in stages]
        ReplicaRecord(name=name, model=model, config="", group=name, stages=stages, context=64, **fields).save()

    def _answer(self):
        if not self.awake.is_set():
            self.waited.append(threading.current_thread())
            # A test whose own thread has called would never wake the head.
            assert threading.current_thread() is not threading.main_thread(), "the event loop waits for the head"
            assert self.awake.wait(30)

    def internal_kv_get(self, key, namespace):
        self._answer()
        return self.store.get(key)

    def internal_kv_exists(self, key, namespace):
        return self.internal_kv_get(key, namespace) is not None

    def internal_kv_put(self, key, value, overwrite, namespace):
        self._answer()
        self.store[key] = value

    def internal_kv_keys(self, prefix, namespace):
        self._answer()
        return [key for key in list(self.store) if key.startswith(prefix)]

    def internal_kv_del(self, key, by_prefix, namespace):
        for each in self.internal_kv_keys(key, namespace):
            if by_prefix or each == key:
                del self.store[each]

    def placement_group_table(self, group=None):
        self._answer()
        return dict(self.groups)

    def available_resources_per_node(self):
        self._answer()
        return {node: {"GPU": float(count)} if count else {} for node, count in self.free_gpus.items()}
