"""Write traces for `rigserve bench pipeline --trace` from the edits in a git repository's history.

    python -m scripts.edit_traces rewrite --count 3 --seed 1 >rewrite.jsonl

Each prompt holds a commit's subject and one Python file as it was. The answer is the new file (`rewrite`), or the
change as search-and-replace blocks with three lines of context (`replace`).
"""

import argparse
import difflib
import json
import random
import subprocess
from collections.abc import Iterator
from itertools import islice

FEWEST_LINES, MOST_LINES, MOST_NEW_SHARE, MOST_BLOCKS = 40, 120, 0.05, 4


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True, timeout=60).stdout


def edits(revision: str, seed: int) -> Iterator[tuple[str, str, list[str], list[str]]]:
    """Yield a commit's subject, a path, and that file's lines before and after, in a random order."""
    changes = []
    for entry in git("log", revision, "--diff-filter=M", "--format=%x00%H %s", "--name-only", "--", "*.py").split("\0"):
        header, *paths = entry.strip().split("\n")
        changes += [(*header.split(" ", 1), path) for path in paths if path]
    random.Random(seed).shuffle(changes)
    for commit, subject, path in changes:
        old, new = (git("show", f"{at}:{path}").splitlines(keepends=True) for at in (f"{commit}^", commit))
        if FEWEST_LINES <= len(old) <= MOST_LINES:
            yield subject, path, old, new


def rewrite(path: str, old: list[str], new: list[str]) -> str | None:
    kept = sum(block.size for block in difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks())
    return "".join(new) if 0 < len(new) - kept <= MOST_NEW_SHARE * len(new) else None


def replace(path: str, old: list[str], new: list[str]) -> str | None:
    blocks = []
    for group in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(3):
        before, after = "".join(old[group[0][1] : group[-1][2]]), "".join(new[group[0][3] : group[-1][4]])
        blocks.append(f"{path}\n<<<<<<< SEARCH\n{before}=======\n{after}>>>>>>> REPLACE\n")
    return "\n".join(blocks) if len(blocks) <= MOST_BLOCKS else None


def traces(kind: str, revision: str, seed: int) -> Iterator[dict[str, str]]:
    for subject, path, old, new in edits(revision, seed):
        if answer := {"rewrite": rewrite, "replace": replace}[kind](path, old, new):
            yield {"prompt": f"Here is {path}:\n\n{''.join(old)}\n{subject}.\n", "answer": answer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["rewrite", "replace"])
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--revision", default="HEAD", help="Take the edits from the history up to this commit.")
    options = parser.parse_args()
    for trace in islice(traces(options.kind, options.revision, options.seed), options.count):
        print(json.dumps(trace))


if __name__ == "__main__":
    main()
