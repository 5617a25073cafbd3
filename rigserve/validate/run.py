"""Run the sections in turn. Each one is saved, and added to the report, as soon as it ends."""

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
from rigserve.validate.sections.thermals import ThermalMonitor

_MEASURES: dict[str, Callable[[Job], Awaitable[Section]]] = {
    "decode": decode.measure,
    "prefill": prefill.measure,
    "chat": chat.measure,
    "correctness": correctness.measure,
    "quality": quality.measure,
}


async def _attempt(name: str, job: Job) -> Section:
    """Measure one section. If the server cannot support it or a request fails, return a section that says so."""
    try:
        return await _MEASURES[name](job)
    except Unsupported as reason:
        return SECTIONS[name](status="not measured", notes=[f"Not measured: {reason}."])
    except RequestError as error:
        return SECTIONS[name](gates=[no_errors(1)], notes=[f"The section stopped at a failed request: {error}"])


async def run(endpoint: Endpoint, settings: Settings, folder: RunFolder, log: Callable[[str, str], None]) -> None:
    """Measure the sections that `settings` names. `log` receives a section's name and a line of progress."""

    def save(name: str, section: Section) -> None:
        section.section, section.model = name, endpoint.model
        if section.gates:
            section.status = "passed" if all(gate.passed for gate in section.gates) else "failed"
        folder.save(section)
        write_report(folder)
        log(name, section.status)

    monitor = ThermalMonitor(endpoint, settings.local_cards)
    folder.prepare(endpoint.model)
    job = Job(endpoint, settings, partial(log, ""), *await describe(endpoint))
    folder.check_plan(job.provenance, settings.sections)
    if "provenance" in settings.sections:
        save("provenance", job.provenance)
    has_cards = "thermals" in settings.sections and await monitor.sample()
    sampler = asyncio.create_task(monitor.sample_forever()) if has_cards else None
    during: list[str] = []
    completed = False
    try:
        for name in (name for name in _MEASURES if name in settings.sections):
            during.append(name)
            job.log = partial(log, name)
            save(name, await _attempt(name, job))
        if sampler and not during:
            log("thermals", f"watching for {settings.seconds:g} s")
            await asyncio.sleep(settings.seconds)
        if sampler:
            sampler.cancel()
            await monitor.sample()
        completed = True
    finally:
        if sampler:
            sampler.cancel()
        if "thermals" in settings.sections and (completed or "thermals" not in folder.sections):
            thermals = monitor.result(during)
            thermals.notes += [] if completed else ["The run was interrupted, and the rest of it was not measured."]
            save("thermals", thermals)
