"""`rigserve demo`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Console

from placement.logical import logical_host
from placement.options import PlanOptions
from rigserve.cli.extras import require_serve_extra
from rigserve.cli.serve import Verbose, on_loopback, plan_here, show_plan, wait_for_interrupt
from serve_apps.service import Service

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPTIONS = PlanOptions(tp=1, layers=(15, 15), context=2048)
_QUESTION = "What is the capital of France, and what is it known for?"


def demo(
    once: Annotated[bool, typer.Option("--once", help="Exit after the answer.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 picks a free one.")] = 0,
    verbose: Verbose = False,
) -> None:
    """Serve a small real model as a two-stage pipeline, and ask it a question."""
    require_serve_extra()
    from cluster.this_host import visible_host
    from rigserve.embedded import free_port, serving

    port, console, found = free_port(port), Console(highlight=False), visible_host()
    node = on_loopback(found, False) if found and found.gpu_count > 1 else on_loopback(logical_host("local", 2), True)
    plan, folder = plan_here(node, MODEL, _OPTIONS)
    show_plan(plan, node, console)
    with serving(
        Service(served_name=MODEL, model=str(folder), layout=plan.layout), node, port, console, verbose
    ) as url:
        print(f"\n> {_QUESTION}")
        for text in _ask(url):
            print(text, end="", flush=True)
        print(flush=True)
        if not once:
            print(f"\nServing {MODEL} at {url}/v1. Ctrl-C stops it.", flush=True)
            with suppress(KeyboardInterrupt):
                wait_for_interrupt()


def _ask(url: str) -> Iterator[str]:
    import httpx

    request = {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 96, "stream": True}
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=request, timeout=120, trust_env=False) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))["choices"][0]["delta"].get("content") or ""
