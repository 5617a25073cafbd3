"""Runs the sections in turn. Each is on disk, and in the report, as soon as it ends."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from rigserve.validate.client.endpoint import Endpoint, RequestError
from rigserve.validate.client.streams import Unsupported
from rigserve.validate.folder import RunFolder
from rigserve.validate.reporting.report import write_report
from rigserve.validate.results import SECTIONS, Section, no_errors
from rigserve.validate.sections import chat, correctness, decode, prefill, quality
from rigserve.validate.sections.job import Job, Settings
from rigserve.validate.sections.provenance import describe
from rigserve.validate.sections.thermals import Watch

_MEASURES: dict[str, Callable[[Job], Awaitable[Section]]] = {
    "decode": decode.measure,
    "prefill": prefill.measure,
    "chat": chat.measure,
    "correctness": correctness.measure,
    "quality": quality.measure,
}


async def _attempt(name: str, job: Job) -> Section:
    try:
        return await _MEASURES[name](job)
    except Unsupported as reason:
        return SECTIONS[name](status="not measured", notes=[f"Not measured: {reason}."])
    except RequestError as error:
        return SECTIONS[name](gates=[no_errors(1)], notes=[f"It stopped at a failed request: {error}"])


async def run(endpoint: Endpoint, settings: Settings, folder: RunFolder, say: Callable[[str, str], None]) -> None:
    def keep(name: str, section: Section) -> None:
        section.section, section.model = name, endpoint.model
        if section.gates:
            section.status = "passed" if all(gate.passed for gate in section.gates) else "failed"
        folder.keep(section)
        write_report(folder)
        say(name, section.status)

    watch = Watch(endpoint, settings.local_cards)
    folder.prepare(endpoint.model)
    job = Job(endpoint, settings, partial(say, ""), *await describe(endpoint))
    folder.check_plan(job.provenance, settings.sections)
    if "provenance" in settings.sections:
        keep("provenance", job.provenance)
    watching = asyncio.create_task(watch.go_on()) if "thermals" in settings.sections and await watch.sample() else None
    during: list[str] = []
    whole = False
    try:
        for name in (name for name in _MEASURES if name in settings.sections):
            during.append(name)
            job.say = partial(say, name)
            keep(name, await _attempt(name, job))
        if watching and not during:
            say("thermals", f"watching for {settings.seconds:g} s")
            await asyncio.sleep(settings.seconds)
        if watching:
            watching.cancel()
            await watch.sample()
        whole = True
    finally:
        if watching:
            watching.cancel()
        if "thermals" in settings.sections and (whole or "thermals" not in folder.sections):
            thermals = watch.result(during)
            thermals.notes += [] if whole else ["The run was interrupted, and the rest of it was not measured."]
            keep("thermals", thermals)
