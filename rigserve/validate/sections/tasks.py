"""Build tasks with known answers. Generated tasks are the same in every run, and a user may add more from a file."""

import json
import math
import random
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from rigserve.common.errors import UserError
from rigserve.common.files import read_text
from rigserve.common.unicode import well_formed_json
from rigserve.validate.client.prompts import filler
from rigserve.validate.client.replies import Message

MAX_TASKS, MAX_TASKS_BYTES = 10_000, 32 << 20

_ANSWER_FORMAT = "\n\nEnd your reply with a line of the form `Answer: ...`"
_NUMBER = re.compile(r"(?<![\d.])-?\d+(?:,\d{3})*(?:\.\d+)?", re.ASCII)
_BARE_POINT = re.compile(r"(?<![^\s$*`{(-])\.(?=\d)")
_WORDS = ("copper", "maple", "harbour", "velvet", "comet", "lantern", "orchid", "tundra", "falcon", "quartz")
_CITIES = ("Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Perth", "Zürich", "São Paulo")


class Task(NamedTuple):
    prompt: str
    wanted: Any
    read: Callable[[Message, Any], Any]
    """This finds the answer in a reply, in the same form as `wanted`."""
    options: tuple[tuple[str, Any], ...] = ()
    """These fields are added to the request."""


def _content(message: Message) -> str:
    """Return the message's text without its reasoning."""
    return (message.content or "").rpartition("</think>")[2].strip()


def plain(text: str) -> str:
    """Normalise an answer, so that `**1,200.0**` equals `1200`, and `Red, green.` equals `red green`."""
    text = _BARE_POINT.sub("0.", text).strip(" \t\r\n*`$.\"'")
    if _NUMBER.fullmatch(text):
        return f"{Decimal(text.replace(',', '')).normalize():f}"
    return " ".join(re.findall(r"[^\s,;*`\"']+", text.casefold()))


def final_answer(message: Message, wanted: str) -> str:
    """Return the normalised answer on the last `Answer:` line, or else the reply's last number or line."""
    content = _BARE_POINT.sub("0.", _content(message).replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    marked = re.findall(r"answer[\s*]*:[\s*]*(.+)", content, re.IGNORECASE)
    if _NUMBER.fullmatch(wanted):
        numbers = _NUMBER.findall(marked[-1])[:1] if marked else _NUMBER.findall(content)
        return plain(numbers[-1]) if numbers else content[-80:]
    return plain(marked[-1] if marked else content.rpartition("\n")[2])


def _question(text: str, answer: object) -> Task:
    return Task(text + _ANSWER_FORMAT, plain(str(answer)), final_answer)


def computed() -> Iterator[Task]:
    """Yield small problems of arithmetic, sorting and code reading."""
    rng = random.Random(1)
    for _ in range(4):
        a, b, c = (rng.randrange(12, 99) for _ in range(3))
        yield _question(f"A depot has {a} crates of {b} bolts each, and ships {c} bolts. How many are left?", a * b - c)
        numbers = rng.sample(range(100, 999), 7)
        yield _question(f"What is the third largest of {', '.join(map(str, numbers))}?", sorted(numbers)[-3])
        words = rng.sample(_WORDS, 5)
        yield _question(
            f"Put these in alphabetical order, with commas between: {', '.join(words)}", " ".join(sorted(words))
        )
        stop, step = rng.randrange(15, 30), rng.randrange(3, 6)
        code = f"print(sum(n for n in range(1, {stop}) if n % {step} == 0))"
        yield _question(f"What does this Python print?\n\n{code}", sum(range(step, stop, step)))
        number = rng.randrange(40, 250)
        yield _question(f"What is the binary number {number:b} in decimal?", number)


def recall(sentences: int) -> Iterator[Task]:
    """Yield three tasks that hide a fact early, midway and late in filler text. Each text also holds a decoy."""
    for depth in (0.1, 0.5, 0.9):
        rng = random.Random(f"{sentences} {depth}")
        (door, decoy), (code, other) = rng.sample(_WORDS, 2), rng.sample(range(100_000, 999_999), 2)
        text = filler(sentences, rng)
        text.insert(int(depth * sentences), f"The code of the {door} door is {code}.")
        text.insert(rng.randrange(sentences), f"The code of the {decoy} door is {other}.")
        yield _question(f"{' '.join(text)}\n\nWhat is the code of the {door} door?", code)


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_TEXT, _COUNT, _FLAG = ({"type": kind} for kind in ("string", "integer", "boolean"))
_TOOLS = {
    "book_room": ("Book a hotel room.", _object(city=_TEXT, nights=_COUNT, breakfast=_FLAG)),
    "write_file": ("Write text to a file.", _object(path=_TEXT, text=_TEXT)),
}


def _json(text: str | None) -> Any:
    try:
        return well_formed_json(text or "")
    except (ValueError, RecursionError):
        return text


def _calls(message: Message, wanted: object) -> object:
    functions = [call.function for call in message.tool_calls or () if call.function]
    return [{"name": each.name, "arguments": _json(each.arguments)} for each in functions] or _content(message)


def tool_calls() -> Iterator[Task]:
    rng = random.Random(2)
    tools = [
        {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        for name, (description, parameters) in _TOOLS.items()
    ]

    def task(prompt: str, name: str, **arguments: object) -> Task:
        return Task(prompt, [{"name": name, "arguments": arguments}], _calls, (("tools", tools),))

    for city, word in zip(_CITIES, _WORDS, strict=False):
        nights, breakfast = rng.randrange(2, 15), rng.random() < 0.5
        prompt = f"Book me {nights} nights in {city}, {'with' if breakfast else 'without'} breakfast."
        yield task(prompt, "book_room", city=city, nights=nights, breakfast=breakfast)
        path, text = f"notes/{word}.txt", f'say "{word}" if a < {nights}'
        prompt = f"Write exactly the text between the bars, with no newline, to {path}: |{text}|"
        yield task(prompt, "write_file", path=path, text=text)


def schemas() -> Iterator[Task]:
    rng = random.Random(3)
    item = _object(name={"type": "string", "enum": list(_WORDS)}, count=_COUNT)
    schema = _object(city=_TEXT, urgent=_FLAG, items={"type": "array", "items": item})
    options = (("response_format", {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}),)
    for city in _CITIES * 2:
        items = [{"name": word, "count": rng.randrange(2, 50)} for word in rng.sample(_WORDS, 2)]
        listed, urgent = " and then ".join(f"{i['count']} of {i['name']}" for i in items), rng.random() < 0.5
        prompt = (
            f"An order for {city} is {'' if urgent else 'not '}urgent, and lists {listed}. "
            "Give it as JSON, with city, urgent, and items that each have name and count."
        )
        order = {"city": city, "urgent": urgent, "items": items}
        yield Task(prompt, order, lambda message, wanted: _json(_content(message)), options)


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each entry of a JSON Lines file or a JSON array, with its place in the file for error messages."""
    text = read_text(path, MAX_TASKS_BYTES)
    array = text.lstrip().startswith("[")
    for number, line in enumerate([text] if array else text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            place, problem = number + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "too deep or too long")
            raise UserError(f"{path}, line {place}: {problem}; give one JSON object a line, or one array") from None
        yield from ((f"entry {n}", each) for n, each in enumerate(value, 1)) if array else [(f"line {number}", value)]


def read_tasks(path: Path) -> list[Task]:
    tasks: list[Task] = []
    for place, entry in _entries(path):
        fields = {key.strip().lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
        question, answer = fields.get("question", fields.get("prompt")), fields.get("answer")
        answer = f"{Decimal(str(answer)):f}" if type(answer) is float and math.isfinite(answer) else answer
        # A GSM8K answer shows its working first, and its result after `####`.
        final = str(answer).rpartition("####")[2] if type(answer) in (str, int) else ""
        if not (isinstance(question, str) and question.strip() and plain(final)):
            raise UserError(f'{path}, {place}: a task needs a "question" in text, and an "answer" in text or a number')
        if len(tasks) == MAX_TASKS:
            raise UserError(f"{path} has more than the limit of {MAX_TASKS:,} tasks")
        tasks.append(_question(*(text.encode(errors="replace").decode() for text in (question, final))))
    if not tasks:
        raise UserError(f"{path} holds no task")
    return tasks
