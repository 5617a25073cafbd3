"""These tests run the real sandbox process with the sample's tokenizer, and no engine."""

import asyncio
import json
from types import SimpleNamespace

import psutil
import pytest

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.replica.checks import sandbox as module
from tests.servers import running, wait_for

pytestmark = [pytest.mark.alone, pytest.mark.long]

SLOW = {
    "type": "object",
    "properties": {f"{n}": {"type": "string", "pattern": f"(.{{1,90}}a){{{n}}}"} for n in range(9000)},
}


def grammar(**given):
    from vllm.sampling_params import StructuredOutputsParams

    return StructuredOutputsParams(**given)


@pytest.fixture(scope="module")
def sandbox(tiny_glm):
    from vllm.config import ModelConfig, StructuredOutputsConfig

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RIGSERVE_CPU_ENGINE", "1")
        config = SimpleNamespace(
            model_config=ModelConfig(str(tiny_glm), dtype="float32"),
            structured_outputs_config=StructuredOutputsConfig(),
            speculative_config=None,
            parallel_config=SimpleNamespace(distributed_executor_backend="ray"),
            scheduler_config=SimpleNamespace(max_num_seqs=1),
        )
        yield (sandbox := module.Sandbox(config))
        sandbox.close()


def children(sandbox):
    return running(psutil.Process(sandbox._process.pid).children())


def test_a_grammar_comes_back_with_its_backend_and_is_tried_once(sandbox):
    schemas = {"xgrammar": {"type": "integer"}, "guidance": {"type": "integer", "multipleOf": 3}}
    for _ in range(2):
        for backend, schema in schemas.items():
            assert asyncio.run(sandbox.check_grammar(grammar(json=schema)))._backend == backend
        started = sandbox._process
        sandbox.close()
    assert started is None


def test_a_slow_grammar_is_refused_at_the_deadline_while_another_passes(sandbox, monkeypatch):
    async def both():
        await sandbox.check_grammar(grammar(regex="started"))
        monkeypatch.setattr(module, "TRIAL_S", 2)
        slow = asyncio.create_task(sandbox.check_grammar(grammar(json=SLOW)))
        await asyncio.sleep(0)
        await sandbox.check_grammar(grammar(regex="quick"))
        assert not slow.done()
        await slow

    with pytest.raises(APIError, match="limit of 2 s"):
        asyncio.run(both())
    wait_for(lambda: not children(sandbox), 3, "the child to end")


def test_a_trial_ends_with_its_request(sandbox):
    async def leave():
        await sandbox.check_grammar(grammar(regex="running"))
        await asyncio.wait_for(sandbox.check_grammar(grammar(json=SLOW)), 1)

    with pytest.raises(TimeoutError):
        asyncio.run(leave())
    wait_for(lambda: not children(sandbox), 3, "the child to end")


def test_a_child_cannot_take_more_than_its_share_of_memory(sandbox):
    async def allocate(size):
        """Unpickling the argument makes the child allocate `size` bytes."""

        class Block:
            def __reduce__(self):
                return bytearray, (size,)

        with pytest.raises(APIError) as refused:
            await sandbox._try("body", "/v1/nothing", Block())
        return refused.value.message

    assert "/v1/nothing" in asyncio.run(allocate(module.MEMORY_BYTES // 8))
    assert "limit of 1 GiB" in asyncio.run(allocate(2 * module.MEMORY_BYTES))


def test_a_sandbox_that_was_killed_starts_again(sandbox):
    asyncio.run(sandbox.check_grammar(grammar(regex="before")))
    sandbox._process.kill()
    sandbox._process.wait()
    assert asyncio.run(sandbox.check_grammar(grammar(regex="after")))._backend == "xgrammar"


def test_only_a_body_of_many_values_is_tried_and_a_valid_one_passes(sandbox):
    def check(messages):
        asyncio.run(sandbox.check_body("/v1/chat/completions", json.dumps({"messages": messages}).encode()))

    check([{"role": "user", "content": "a"}] * 5000)
    check([{"role": 1, "content": '{"a": [1, 2]}, \\' * 5000}])
    with pytest.raises(APIError, match=r"messages\.0"):
        check([{}] * 5000)
