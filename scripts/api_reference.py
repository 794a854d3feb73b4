"""Writes docs/api/ from the signatures and docstrings in the source. `make docs` runs it."""

from __future__ import annotations

import re
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/api"
MODULES = [
    *("loopwarden", "loopwarden.agent", "loopwarden.budget", "loopwarden.controller", "loopwarden.errors"),
    *("loopwarden.fsm", "loopwarden.gateway", "loopwarden.guards", "loopwarden.integrations.langchain"),
    *("loopwarden.integrations.mcp", "loopwarden.integrations.otel", "loopwarden.integrations.temporal"),
    *("loopwarden.journal", "loopwarden.journal.events", "loopwarden.launch", "loopwarden.models"),
    *("loopwarden.optimise", "loopwarden.outside"),
    *("loopwarden.testing", "loopwarden.testing.strategies", "loopwarden.tools", "loopwarden.workspace"),
]
# What the reference names is a promise, so it leaves out the parts that only loopwarden or LangChain calls.
PLUMBING = re.compile(
    r""".*\.(
        RunSpec | events\.(KINDS | ENGINE_EVENTS) | Runner\.(missing | needs) | Workspace\.employ
        | Context\.(tell | lowlevel)
        | GuardHandler\.(on_\w+ | raise_error | run_inline) | GuardMiddleware\.\w+
        | Policy\.(line | counts_tool_calls) | SharedBudget\.(account | charged) | Settings\.names
        | BudgetEnforcer\.(adjust_held | balance) | (Context | Hold | Store | Serving)\.__init__
        | ToolResult\.of | HttpModel\.(stand_in | check_key)
    )""",
    re.VERBOSE,
)
NOTE = "<!-- Made by `make docs`. Change the docstrings in the source, not this page. -->"
WIDTH = 100


def exports(module: griffe.Module) -> dict[str, griffe.Object]:
    """What `__all__` lists. Without one, what the module defines or imports as `name as name`."""
    if module.path == "loopwarden":  # its __all__ is computed
        names = re.findall(r"import (\w+) as \1$", module.source, re.MULTILINE)
    else:
        names = module.exports or [name for name, each in module.members.items() if not each.is_alias]
    found = {name: target(module[name]) for name in sorted(map(str, names), key=str.lower)}
    return {name: each for name, each in found.items() if is_public(each) and not each.is_module}


def is_public(member: griffe.Object) -> bool:
    return not member.name.startswith("_") and not PLUMBING.fullmatch(member.path)


def target(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def members(cls: griffe.Class) -> dict[str, griffe.Object]:
    """Methods, properties and declared fields, and other attributes only if they have a docstring."""
    owners = [cls, *(base for base in cls.resolved_bases if not is_public(base))]
    found = [target(member) for owner in owners for member in owner.members.values()]
    return {
        each.name: each
        for each in found
        if is_public(each) and (each.docstring or not set_in_constructor(each))
    }


def set_in_constructor(member: griffe.Object) -> bool:
    return member.is_attribute and member.lines[0].lstrip().startswith("self.")


def parameters(function: griffe.Function) -> Iterator[str]:
    Kind = griffe.ParameterKind
    listed = [each for each in function.parameters if each.name not in ("self", "cls", "draw")]
    for before, each, after in zip([None, *listed], listed, [*listed[1:], None], strict=False):
        if each.kind is Kind.keyword_only and not (
            before and before.kind in (each.kind, Kind.var_positional)
        ):
            yield "*"
        stars = {Kind.var_positional: "*", Kind.var_keyword: "**"}.get(each.kind, "")
        default = f" = {each.default}" if each.default is not None and not stars else ""
        yield f"{stars}{each.name}{f': {each.annotation}' if each.annotation else ''}{default}"
        if each.kind is Kind.positional_only and not (after and after.kind is each.kind):
            yield "/"


def signature(name: str, function: griffe.Function, *, wrap: bool = False) -> str:
    returns = "" if str(function.returns) == "None" else f" -> {function.returns}"
    listed, start = list(parameters(function)), f"{'async ' * ('async' in function.labels)}{name}"
    line = f"{start}({', '.join(listed)}){returns}"
    if wrap and len(line) > WIDTH:
        return "".join([f"{start}(\n", *(f"    {each},\n" for each in listed), f"){returns}"])
    return line


def prose(member: griffe.Object) -> str:
    """The docstring, with each mention of a page of the manual as a link."""
    text = member.docstring.value if member.docstring else ""
    text = re.sub(r"(?<=\n)(\w+): ", r"- `\1`: ", text)  # a line that explains an argument
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](../\1)", text)


def bullet(name: str, member: griffe.Object) -> str:
    if isinstance(member, griffe.Function):
        name = signature(f"{member.parent.name}.{name}" if "classmethod" in member.labels else name, member)
    elif isinstance(member, griffe.Attribute):
        name += f": {member.annotation}" if member.annotation else ""
        if member.value is not None and not set_in_constructor(member):
            name += (
                f" = {member.value if isinstance(member.value, str) else '...'}"  # only a literal is shown
            )
    return f"- `{name}`" + (f"  \n{textwrap.indent(prose(member), '  ')}" if member.docstring else "")


def section(name: str, item: griffe.Object) -> Iterator[str]:
    yield f"## {name}"
    call = item.all_members.get("__init__") if isinstance(item, griffe.Class) else item
    call = call and target(call)
    if (
        isinstance(call, griffe.Function)
        and "dataclass" not in item.labels
        and not PLUMBING.fullmatch(call.path)
    ):
        yield f"```py\n{signature(name, call, wrap=True)}\n```"
    yield prose(item)
    if isinstance(item, griffe.Class):
        kinds = ["A dataclass."] * ("dataclass" in item.labels)
        bases = [f"`{base}`" for base in item.bases if not str(base).startswith("_")]
        kinds += [f"Derives from {', '.join(bases)}."] * bool(bases)
        yield " ".join(kinds)
        yield "\n".join(bullet(*member) for member in members(item).items())


def public() -> dict[griffe.Module, dict[str, griffe.Object]]:
    package = griffe.load("loopwarden", search_paths=[ROOT], allow_inspection=False)
    modules = [package.modules_collection[path] for path in MODULES]
    return {module: exports(module) for module in modules}


def pages(api: dict[griffe.Module, dict[str, griffe.Object]]) -> dict[str, str]:
    """The text of each file. A name that two modules export is described under the first."""
    made, first, rows = {}, {}, []
    for module, names in api.items():
        file, links, sections = f"{module.path}.md", [], []
        for name, item in names.items():
            home = first.setdefault(item.path, file)
            links.append(f"[`{name}`]({home * (home != file)}#{name.lower()})")
            sections += section(name, item) if home == file else []
        made[file] = [NOTE, f"# {module.path}", prose(module), ", ".join(links), *sections]
        sentence = re.split(r"(?<=\.)\s", prose(module))[0]
        rows.append(f"| [`{module.path}`]({file}) | {sentence} |")
    made["README.md"] = [
        NOTE,
        "# The Python API",
        "\n".join(["| Module | What it has |", "|---|---|", *rows]),
    ]
    return {file: "\n\n".join(filter(None, parts)) + "\n" for file, parts in made.items()}


def undocumented(api: dict[griffe.Module, dict[str, griffe.Object]]) -> list[str]:
    """Exports, methods and properties that have no docstring. A field's name and type may be enough."""
    items = [item for names in api.values() for item in names.values()]
    inside = [each for item in items if isinstance(item, griffe.Class) for each in members(item).values()]
    items += [each for each in inside if each.is_function or "property" in each.labels]
    return sorted({item.path for item in items if not item.docstring})


if __name__ == "__main__":
    made = pages(public())
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for file, text in made.items():
        (FOLDER / file).write_text(text, encoding="utf-8")
