"""Runs `node --test`, `cargo test` or `go test` so that it reports each test, and prints what it would have.

    python shim.py PROGRAM ARGUMENT...

A report is a JSON list of rows, each with a status, a test's name and its file or package.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

HERE = os.path.dirname(os.path.abspath(__file__))
REPORT = f"{HERE}/reports/{time.time_ns() // 1000}-{os.getpid()}.rows"
Rows = dict[tuple[str, str], str]


def become(words: list[str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(words[0], words)


def follow(words: list[str], read: Callable[[Iterable[str], Rows], Iterator[str]]) -> NoReturn:
    rows: Rows = {}
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for text in read((line.decode(errors="replace") for line in process.stdout or ()), rows):
            sys.stdout.buffer.write(text.encode(errors="replace"))
            sys.stdout.buffer.flush()
    with open(REPORT, "w", encoding="utf-8") as file:
        json.dump([[status, *key] for key, status in rows.items()], file)
    sys.exit(process.returncode if process.returncode >= 0 else 128 - process.returncode)


def node(program: str, given: list[str]) -> NoReturn:
    """Each reporter needs a destination, once there are two."""
    options = " ".join([os.environ.get("NODE_OPTIONS", ""), *given])
    if not all(word.startswith("-") for word in given[:1]):  # `--test` is a script's own flag
        become([program, *given])
    ours = [f"--test-reporter={HERE}/node.cjs", f"--test-reporter-destination={REPORT}"]
    if "--test-reporter" not in options:
        major = int(subprocess.check_output([program, "--version"])[1:].partition(b".")[0])
        ours += [f"--test-reporter={'spec' if major >= 23 else 'tap'}", "--test-reporter-destination=stdout"]
    elif "--test-reporter-destination" not in options:
        ours.append("--test-reporter-destination=stdout")
    if "--test-reporter" in os.environ.get("NODE_OPTIONS", "") and "-destination" not in options:
        ours.insert(0, ours.pop())
    os.environ["LOOPWARDEN_IN_TEST"] = "1"
    become([program, *ours, *given])


def cargo(program: str, given: list[str]) -> NoReturn:
    """Stable Rust has no report for machines, and its quiet output has no names."""
    at = next(at for at, word in enumerate(given) if not word.startswith(("+", "-")))
    if given[at] not in ("test", "t"):
        become([program, *given])
    quiet = not {"-q", "--quiet"}.isdisjoint(given)

    def read(lines: Iterable[str], rows: Rows) -> Iterator[str]:
        target, running, waiting = "", False, ""
        for line in lines:
            plain = re.sub(r"\x1b(\[[0-9;]*m|\(B)", "", line).rstrip()
            if found := re.match(
                r" +(?:Running (?:unittests )?(\S+) \(.*?([\w-]+?)-\w+\)|Doc-tests (\S+))", plain
            ):
                target = found[1] if (found[1] or "").startswith("tests/") else found[2] or found[3]
            elif re.fullmatch(r"running \d+ tests?", plain):
                running, rows["", target] = True, "broken"  # until it has printed its totals
            elif plain.startswith("test result: "):
                running = False
                rows.pop(("", target), None)
            elif plain in ("failures:", "successes:"):  # what the tests printed follows
                running = False
            elif plain.startswith("error: could not compile"):
                rows["", ""] = "broken"
            elif running:
                # With --nocapture, what a test prints can come between its name and its result.
                if found := re.search(r"test (.+?)(?: - should panic)? \.\.\. ?(.*)", plain):
                    waiting, plain = found[1], found[2]
                if waiting and (found := re.fullmatch(r"ignored.*|.*(ok|FAILED)", plain)):
                    name = re.sub(r"\(line \d+\)", "(example)", waiting)  # edits move a doctest
                    while (name, target) in rows and "(example)" in name:
                        name += "+"
                    rows[name, target] = {"ok": "passed", "FAILED": "failed"}.get(found[1], "skipped")
                    waiting = ""
                    if quiet and found[1] == "ok":
                        continue
            yield line

    rest = [word for word in given if word not in ("-q", "--quiet", "--no-fail-fast")]
    rest.insert(rest.index(given[at]) + 1, "--no-fail-fast")
    os.environ["LOOPWARDEN_IN_TEST"] = "1"
    follow([program, *rest], read)


def go(program: str, given: list[str]) -> NoReturn:
    if given[0] != "test" or "-c" in given:
        become([program, *given])
    raw, verbose = (
        not {"-json", "--json"}.isdisjoint(given),
        any(re.match("-v|-bench", word) for word in given),
    )

    def read(lines: Iterable[str], rows: Rows) -> Iterator[str]:
        held: dict[tuple[str, str], str] = {}
        for line in lines:
            try:
                event = {**json.loads(line)}
            except (ValueError, TypeError):
                event = {"Output": line}
            key, action = (event.get("Test", ""), event.get("Package", "")), event.get("Action")
            text = event.get("Output", "")
            if found := re.match(r"FAIL\t(\S+) \[\w+ failed\]", text):
                rows["", found[1]] = "broken"
            if key[0] and action in ("run", "pass", "fail", "skip"):  # one that never ends has failed
                rows[key] = {"pass": "passed", "skip": "skipped"}.get(action, "failed")
            elif action == "skip":
                rows[key] = "skipped"
            elif action == "fail" and not any(rows[each] == "failed" for each in rows if each[1] == key[1]):
                rows[key] = "broken"
            if key[0] and not verbose:  # only a failed test's output is shown
                held[key] = held.get(key, "") + ("" if text.startswith("=== ") else text)
                text = held.pop(key) if action in ("pass", "fail", "skip") else ""
                text = text if action == "fail" else ""
            yield line if raw else text
        yield "" if raw else "".join(held.values())

    os.environ["LOOPWARDEN_IN_TEST"] = "1"
    # Without a count it would replay a cached pass, which may have been a lucky one.
    follow([program, "test", "-json", "-count=1", *given[1:]], read)


if __name__ == "__main__":
    {"node": node, "cargo": cargo, "go": go}[os.path.basename(sys.argv[1])](sys.argv[1], sys.argv[2:])
