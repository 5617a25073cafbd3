"""Times the phases of a replica's start, and enforces their deadlines."""

import math

from rigserve.cluster.state.progress import Progress
from rigserve.placement.launch.advice import BROKEN_LINK_ADVICE, HUNG_LINK_WARNING
from rigserve.placement.launch.settings import Launch

_LINK_PHASES = ("connecting ranks", "checking links")


class StartWatch:
    def __init__(self, host: str, start_deadline_s: float, connect_deadline_s: float, now_s: float) -> None:
        self._host, self._start_deadline_s, self._connect_deadline_s = host, start_deadline_s, connect_deadline_s
        self._phase, self._phase_began_s, self._seen_s = "", now_s, now_s
        self._launch: Launch | None = None
        self._give_up_s = math.inf
        self.phases_s: dict[str, float] = {}
        """This holds the seconds spent in each phase so far. Once ranks exist, the slowest one sets the phase."""

    def begin_load(self, launch: Launch, now_s: float) -> None:
        """Begin counting `start_deadline_s`. The checks and the tuning before the load have their own limits."""
        self._launch, self._give_up_s = launch, now_s + self._start_deadline_s

    def observe(self, progress: Progress, now_s: float) -> None:
        """Record the current phase, and raise `TimeoutError` if a deadline has passed."""
        phase = progress.phase.partition(":")[0]  # A wait for cards adds its reason.
        spent_in = self._phase or phase
        self.phases_s[spent_in] = self.phases_s.get(spent_in, 0) + now_s - self._seen_s
        self._seen_s = now_s
        if phase != self._phase:
            self._phase, self._phase_began_s = phase, now_s
        if self._launch is None:
            return
        if phase in _LINK_PHASES and now_s - self._phase_began_s > self._connect_deadline_s:
            raise TimeoutError(self._stuck_links(self._launch, progress))
        if now_s > self._give_up_s:
            plan, ranks = self._launch.plan, sorted(progress.ranks.items())
            where = "; ".join(f"rank {rank} on host {plan.placement_of(rank).host} is {each}" for rank, each in ranks)
            raise TimeoutError(
                f"not started after {self._start_deadline_s:g} s: {where or f'host {self._host} is {progress.replica}'}"
            )

    def _stuck_links(self, launch: Launch, progress: Progress) -> str:
        """Return a message that names the cards whose links hang, and says what to try."""
        stuck: dict[str, list[str]] = {}
        for rank in sorted(rank for rank, phase in progress.ranks.items() if phase in _LINK_PHASES):
            stuck.setdefault(launch.plan.placement_of(rank).host, []).append(str(launch.plan.gpu_of(rank)))
        where = " and ".join(f"GPU {', '.join(gpus)} of host {host}" for host, gpus in stuck.items())
        advice = [BROKEN_LINK_ADVICE] * any(launch.host_settings[host].p2p for host in stuck)
        if len(launch.host_settings) > 1:
            advice.append("Between hosts, check each `address` and `interface`, the firewall and `rdma`")
        advice += [HUNG_LINK_WARNING] * (not launch.on_cpu)
        advice.append("On a host that is only slow, raise `connect_deadline_s`")
        return f"still {self._phase} after {self._connect_deadline_s:g} s, on {where}. {'. '.join(advice)}."
