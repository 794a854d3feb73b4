"""Writes docs/settings.md from the settings' help texts. `make docs` runs it."""

from pathlib import Path

from loopwarden.cli.options import shown_default
from loopwarden.settings import OPTIONS

PAGE = Path(__file__).parent.parent / "docs/settings.md"
HEAD = """\
<!-- Made by `make docs`. Change loopwarden/settings.py or scripts/settings_page.py, not this page. -->

# Settings

Each setting is a flag, and a key in the [config file](commands.md#the-config-file). With underscores, it
is also a field of `Settings` and a keyword of `Agent`. The budget, the limits and `--stuck-threshold` also
take `unlimited`. A time with no unit is in seconds.

`Agent` does not take the settings for a workspace, a coding agent, MCP, OpenTelemetry or tool files. In
Python, give it the [extension](agent.md#writing-an-extension) itself, or use
`loopwarden.launch.build(Settings(...))`.
"""
EXPLAINED_IN = {
    "Model": "[models](models.md) and [prices](budgets.md#prices)",
    "Money": "[budgets](budgets.md)",
    "Limits and guards": "[limits](budgets.md#limits) and [the stuck detector](guards.md)",
    "Tools": "[tools](agent.md#tools) and [integrations](integrations.md)",
    "Workspace": "[the overnight job](workspace.md) and [the sandbox](sandbox.md)",
    "Unattended runs": "[outages](stops.md#outages) and [notifications](unattended.md#notifications)",
    "Coding agents": "[your own coding agent](coding-agents.md)",
}


def row(name: str) -> str:
    option = OPTIONS[name]
    flag = f"--{name.replace('_', '-')} {option.metavar}".strip().replace("|", r"\|")
    return f"| `{flag}` | {shown_default(name)} | {option.help} |\n"


def page() -> str:
    text = HEAD
    for group in dict.fromkeys(option.group for option in OPTIONS.values()):
        text += f"\n## {group}\n\nSee {EXPLAINED_IN[group]}.\n\n| Flag | Default | Meaning |\n|---|---|---|\n"
        text += "".join(row(name) for name, option in OPTIONS.items() if option.group == group)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
