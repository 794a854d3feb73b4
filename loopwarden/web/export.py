"""One HTML file that steps through a run offline."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from pathlib import Path
from typing import Any

from loopwarden.journal import Store
from loopwarden.report.timeline import describe, read_steps
from loopwarden.text import brief
from loopwarden.web import views
from loopwarden.web.standing import Follower

STATIC = Path(__file__).parent / "static"
STEP_DIFFS = 200
"""How many steps that changed files, from the last one back, carry their own diff."""

_DIFFS_SO_FAR = 10_000_000  # characters; each repeats most of the one before
_MODULES = ("dom", "format", "diagram", "chart", "detail", "steps", "work", "run", "replay")


def export_html(store: Store, run_id: str) -> str:
    record = views.record(store, run_id)
    runs = {each: _run(store, each) for each in _family(record)}
    data = {"record": record, "runs": runs}
    # With no "<" in it, nothing in the data can end its script element.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    style, script = _read("page.css"), _script()
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    icon = base64.b64encode(_read("icon.svg").encode()).decode()
    return _read("replay.html").format(
        title=html.escape(brief(runs[run_id]["view"]["goal"] or run_id)),
        icon=f"data:image/svg+xml;base64,{icon}",
        policy=policy,
        style=style,
        script=script,
        data=embedded,
    )


def _family(record: dict[str, Any]) -> list[str]:
    return [record["run"]["run_id"], *(each for child in record["children"] for each in _family(child))]


def _run(store: Store, run_id: str) -> dict[str, Any]:
    follower = Follower(store, run_id)
    view = follower.head() | (follower.update() or {})
    edits = [row["step"] for row in view["steps"] if row["has_diff"]][-STEP_DIFFS:]
    steps = read_steps(store, run_id)
    return {
        "view": view,
        "parts": {step.number: [part.to_dict() for part in describe(step)] for step in steps},
        "report": views.report(store, run_id),
        "diff": views.diff(store, run_id),
        "diffs": {step: views.diff(store, run_id, step) for step in edits},
        "so_far": views.diffs_so_far(store, run_id, STEP_DIFFS, _DIFFS_SO_FAR),
    }


def _script() -> str:
    """The modules as one, since a file on disk cannot import. So their top-level names must differ."""
    source = "\n".join(_read(f"{name}.js") for name in _MODULES)
    return re.sub(r"^import [^;]*;\n|^export ", "", source, flags=re.MULTILINE)


def _read(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
