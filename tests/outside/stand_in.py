"""A small coding agent. With `--print` it takes Claude Code's options and prints as that does. Otherwise
its last argument is the prompt, and it prints its answer."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

TOOLS = [{"name": "shell", "input_schema": {"type": "object", "properties": {"command": {"type": "string"}}}}]


def option(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


def ask(messages):
    body = {"model": "claude-test", "max_tokens": 4000, "messages": messages, "tools": TOOLS}
    body["system"] = option("--append-system-prompt") or "Work."
    url, key = os.environ["ANTHROPIC_BASE_URL"], os.environ["ANTHROPIC_API_KEY"]
    request = urllib.request.Request(f"{url}/v1/messages", json.dumps(body).encode(), {"x-api-key": key})
    try:
        return json.load(urllib.request.urlopen(request))["content"]
    except urllib.error.HTTPError as error:
        sys.exit(error.read().decode())


def work(messages, save):
    while True:
        save()
        messages.append({"role": "assistant", "content": (blocks := ask(messages))})
        results = [
            {"type": "tool_result", "tool_use_id": each["id"], "content": run(each["input"]["command"])}
            for each in blocks
            if each["type"] == "tool_use"
        ]
        if not results:
            save()
            return blocks[0]["text"]
        messages.append({"role": "user", "content": results})


def run(command):
    return subprocess.getoutput(command) or "ok"


def as_claude():
    resumed = option("--resume")
    file = Path(os.environ["CLAUDE_CONFIG_DIR"]) / (resumed or str(uuid.uuid4()))
    messages = [
        *(json.loads(file.read_text()) if resumed else ()),
        {"role": "user", "content": sys.stdin.read()},
    ]
    print(json.dumps({"type": "system", "subtype": "init", "session_id": file.name}), flush=True)
    answer = work(messages, lambda: file.write_text(json.dumps(messages)))
    print(json.dumps({"type": "result", "is_error": False, "result": answer}))


if __name__ == "__main__":
    if "--print" in sys.argv:
        as_claude()
    else:
        print(work([{"role": "user", "content": sys.argv[-1]}], lambda: None))
