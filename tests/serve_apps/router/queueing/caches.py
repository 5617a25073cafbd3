"""Gives vLLM's KV cache manager, and a quick model of it, one interface. The pool holds `BLOCKS` blocks."""

from collections import defaultdict

BLOCK, BLOCKS = 8, 128


class ModelCache:
    """Finds a block by all the tokens up to its end, prefers its oldest copy, and evicts the least recently used."""

    def __init__(self, lookahead):
        self.lookahead, self.free = lookahead, dict.fromkeys(range(BLOCKS))
        self.copies, self.names, self.held, self.wanted = defaultdict(list), {}, {}, {}

    @property
    def used_tokens(self):
        return (BLOCKS - len(self.free)) * BLOCK

    def start(self, request, tokens, salt):
        """Take the prompt's cached blocks, and return their tokens."""
        ends = range(BLOCK + self.lookahead, len(tokens) + 1, BLOCK)
        names = self.wanted[request] = [hash((salt, *tokens[:end])) for end in ends]
        held = self.held[request] = []
        for name in names[: (len(tokens) - 1) // BLOCK]:
            if not self.copies[name]:
                break
            held.append(self.copies[name][0])
            self.free.pop(held[-1], None)
        return len(held) * BLOCK

    def compute(self, request, end):
        held = self.held[request]
        while len(held) * BLOCK < end:
            held.append(block := next(iter(self.free)))
            del self.free[block]
            if block in self.names:
                self.copies[self.names.pop(block)].remove(block)
        for block, name in zip(held[: end // BLOCK], self.wanted[request], strict=False):
            if block not in self.names:
                self.names[block] = name
                self.copies[name].append(block)

    def end(self, request):
        own = self.held.pop(request, [])
        kept = {block for held in self.held.values() for block in held}
        self.free |= dict.fromkeys(block for block in reversed(own) if block not in kept)


class VllmCache:
    """Make this only in a child process, as vLLM picks its platform once."""

    def __init__(self, lookahead):
        import torch
        from vllm.utils.hashing import get_hash_fn_by_name
        from vllm.v1 import kv_cache_interface as kv
        from vllm.v1.core.kv_cache_manager import KVCacheManager
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        spec = kv.MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=576, dtype=torch.float32)
        layer = kv.KVCacheLayerConfig(kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params()), spec)
        config = kv.KVCacheConfig(BLOCKS + 1, [], [kv.KVCacheGroup.from_layers({"layer": layer})])
        self.manager = KVCacheManager(config, BLOCK * BLOCKS, BLOCK, BLOCK, num_hash_lookahead_tokens=lookahead)
        init_none_hash(hashing := get_hash_fn_by_name("sha256"))
        self.hasher, self.requests, self.hits = get_request_block_hasher(BLOCK, hashing, lookahead), {}, {}

    @property
    def used_tokens(self):
        return (BLOCKS - self.manager.block_pool.get_num_free_blocks()) * BLOCK

    def start(self, request, tokens, salt):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        inner = Request(str(id(request)), tokens, SamplingParams(), None, cache_salt=salt, block_hasher=self.hasher)
        self.requests[request], self.hits[request] = inner, self.manager.get_computed_blocks(inner)[:2]
        return self.hits[request][1]

    def compute(self, request, end):
        inner, (blocks, hit) = self.requests[request], self.hits.pop(request, (None, 0))
        assert self.manager.allocate_slots(inner, end - inner.num_computed_tokens - hit, hit, blocks) is not None
        inner.num_computed_tokens = end

    def end(self, request):
        if inner := self.requests.pop(request, None):
            self.manager.free(inner)
