"""This module holds the prompts. They were written for this project, and the filler text is generated."""

import random
import secrets

_WHO = ("baker", "pilot", "surveyor", "nurse", "miller", "tailor", "keeper", "driver", "student", "farmer")
_DID = ("mended", "counted", "painted", "carried", "weighed", "borrowed", "packed", "inspected", "sold", "cleaned")
_WHAT = ("ladders", "lamps", "barrels", "maps", "wheels", "blankets", "kettles", "crates", "ropes", "windows")
_WHERE = ("harbour", "market", "orchard", "station", "workshop", "library", "bridge", "valley", "school", "tower")
_WHEN = ("at dawn", "before noon", "after the rain", "in the spring", "late at night", "on market day")


def filler(sentences: int, rng: random.Random) -> list[str]:
    pick = rng.choice
    return [
        f"The {pick(_WHO)} {pick(_DID)} the {pick(_WHAT)} near the {pick(_WHERE)} {pick(_WHEN)}."
        for _ in range(sentences)
    ]


def uncached(text: str) -> str:
    """Put a random tag before `text`, so that no prefix cache holds it.

    The tag has 12 decimal digits, which make the same number of tokens each time, or nearly.
    """
    return f"Note {secrets.randbelow(9 * 10**11) + 10**11}. {text}"


def story() -> str:
    """Return a random prompt. Streams that write the same text share experts, and so run faster than real ones."""
    pick = secrets.choice
    return uncached(
        f"Write a long story about a {pick(_WHO)} who {pick(_DID)} the {pick(_WHAT)} at the {pick(_WHERE)}.\n\n"
    )


_AGENT = "You are an agent in a repository. You may run shell commands, and read and edit files. "

_STOCK_FILE = '''"""Keep count of what a small shop has in stock."""

from dataclasses import dataclass, field


@dataclass
class Item:
    name: str
    price_cents: int
    count: int = 0


@dataclass
class Stock:
    items: dict[str, Item] = field(default_factory=dict)

    def receive(self, name: str, price_cents: int, count: int) -> None:
        item = self.items.setdefault(name, Item(name, price_cents))
        item.count += count

    def sell(self, name: str, count: int) -> int:
        item = self.items[name]
        if count > item.count:
            raise ValueError(f"only {item.count} of {name} are left")
        item.count -= count
        return count * item.price_cents

    def running_low(self, least: int = 5) -> list[str]:
        return sorted(item.name for item in self.items.values() if item.count < least)

    def value_cents(self) -> int:
        return sum(item.count * item.price_cents for item in self.items.values())
'''
_RETRY_FILE = """import { setTimeout as sleep } from "node:timers/promises";

const RETRIED_STATUSES = new Set([429, 502, 503]);

export async function fetchWithRetry(url, options = {}) {
  const { attempts = 4, firstDelayMs = 200, ...request } = options;
  let delayMs = firstDelayMs;
  for (let attempt = 1; ; attempt += 1) {
    const response = await fetch(url, request);
    if (!RETRIED_STATUSES.has(response.status) || attempt === attempts) {
      return response;
    }
    const askedSeconds = Number(response.headers.get("retry-after"));
    await sleep(askedSeconds > 0 ? askedSeconds * 1000 : delayMs);
    delayMs *= 2;
  }
}

export async function fetchJson(url, options) {
  const response = await fetchWithRetry(url, options);
  if (!response.ok) {
    throw new Error(`${url} answered with status ${response.status}`);
  }
  return response.json();
}
"""
_WHOLE_FILE = "Reply with the whole new file and nothing else."
_BLOCKS = "Reply only with SEARCH and REPLACE blocks that have three lines of context."

EDITS = "edits"
"""The answers of this workload are mostly copied from its prompts."""

WORKLOADS = {
    "coding": (
        "Write a Python class for a cache that drops the least recently used entry and lets entries expire. Add tests.",
        "Write a Go function that merges overlapping time ranges, with table-driven tests.",
        "Write SQL that gives each customer's longest run of consecutive days with an order, and explain it.",
        "This Rust does not compile. Say why and mend it.\n\nfn longest(a: &str, b: &str) -> &str {\n"
        "    if a.len() > b.len() { a } else { b }\n}",
    ),
    "agent": (
        _AGENT + "`pytest -x` printed:\n\nFAILED tests/test_cart.py::test_total - assert 29.999999999999996 == 30.0\n\n"
        "cart.py holds:\n\ndef total(items):\n    return sum(item.price * item.count for item in items)\n\n"
        "Plan your next steps, and give the edit as a unified diff.",
        _AGENT + "`df -h` shows /var at 98%, and `du` puts 41G in /var/log/app. The service must stay up. "
        'List your commands as a JSON array of objects with "command", "reason" and "risk".',
        _AGENT + "`grep -rn fetch_user src` printed:\n\nsrc/api.py:14:def fetch_user(id):\n"
        "src/views.py:52:    user = fetch_user(request.id)\nsrc/jobs.py:9:from api import fetch_user\n\n"
        "Rename it to load_user and keep the old name working with a warning. Show each edit.",
        _AGENT + "The build began to fail with `ERESOLVE unable to resolve dependency tree` after a merge. "
        "Say how you would find the cause, command by command, and then write the pull request's description.",
    ),
    "prose": (
        "Write an essay on why towns grew where rivers meet the sea.",
        "Write a short story about a night guard who finds one painting too many in the museum.",
        "Explain to a twelve-year-old why the Moon always shows us the same face.",
        "Write a letter to a friend about a week of walking in the mountains in bad weather.",
    ),
    EDITS: (
        f"{_STOCK_FILE}\nMake `receive` update the price of an item that exists. {_WHOLE_FILE}",
        f"{_STOCK_FILE}\nMake `sell` refuse a count below one, and lower the default of `least` to 3. {_BLOCKS}",
        f"{_RETRY_FILE}\nAlso retry on status 504. {_WHOLE_FILE}",
        f"{_RETRY_FILE}\nCap the delay at ten seconds, and put the response's text in the error. {_BLOCKS}",
    ),
}
