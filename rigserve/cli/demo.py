"""`rigserve demo` serves a small model on this machine, and streams one answer from it."""

import time
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Console

from rigserve.cli.common import Verbose, require_serve_extra
from rigserve.cli.serve import plan_here, show_plan, wait_for_interrupt
from rigserve.common.errors import StartError
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.options import PlanOptions
from rigserve.serve_apps.protocol.service import Service

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPTIONS = PlanOptions(tp=1, layers=(15, 15), context=2048)
_QUESTION = "What is the capital of France, and what is it known for?"


def demo(
    once: Annotated[bool, typer.Option("--once", help="Exit after the answer.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The API's port, on loopback. 0 picks a free one.")] = 0,
    verbose: Verbose = False,
) -> None:
    """Serve a small real model as a two-stage pipeline, and ask it a question."""
    require_serve_extra()
    from rigserve.cluster.host.this_host import visible_host
    from rigserve.cluster.runtime.local import on_loopback
    from rigserve.embedded import free_port, serving

    port, console, found = free_port(port), Console(highlight=False), visible_host()
    node = on_loopback(found, False) if found and found.gpu_count > 1 else on_loopback(logical_host("local", 2), True)
    proposal, folder = plan_here(node, MODEL, _OPTIONS)
    service = Service(served_name=MODEL, model=str(folder), layout=proposal.plan.layout)
    show_plan(proposal, node, console)
    with serving(service, node, port, console, verbose) as url:
        print(f"\n> {_QUESTION}")
        _show_answer(url)
        if not once:
            print(f"\nServing {MODEL} at {url}/v1. Ctrl-C stops it.", flush=True)
            with suppress(KeyboardInterrupt):
                wait_for_interrupt()


def _show_answer(url: str) -> None:
    """Print the answer as it streams, and then its length and its decode speed."""
    import httpx
    from httpx_sse import EventSource

    request = {
        "messages": [{"role": "user", "content": _QUESTION}],
        "temperature": 0,
        "max_tokens": 96,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    arrivals: dict[int, float] = {}
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=request, timeout=120, trust_env=False) as reply:
        for event in EventSource(reply.raise_for_status()).iter_sse():
            if event.data.startswith("{"):
                chunk = event.json()
                if "error" in chunk:
                    raise StartError(f"the answer broke off: {chunk['error']['message']}")
                if tokens := chunk["usage"]["completion_tokens"]:
                    arrivals.setdefault(tokens, time.monotonic())
                print(*(choice["delta"].get("content") or "" for choice in chunk["choices"]), end="", flush=True)
    first, last = min(arrivals), max(arrivals)
    seconds = arrivals[last] - arrivals[first]
    rate = f", decoded at {(last - first) / seconds:.1f} tokens per second" if last > first else ""
    print(f"\n\n{last} tokens{rate}.", flush=True)
