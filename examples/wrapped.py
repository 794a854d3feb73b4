"""`loopwarden wrap` around a script that would call a model for ever. It needs no key.

The provider is a STAND-IN, served below, which bills a made-up $0.30 for a whole reply. All else is real:
the script, the gateway, the cap and the record. The same with a real provider is:

    loopwarden wrap --budget 1 -- python runaway.py
"""

import json
import shlex
import subprocess
import sys
import tempfile
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RUNAWAY = """
import itertools, os, sys
import httpx

url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
for number in itertools.count(1):
    messages = [{"role": "user", "content": f"Write chapter {number}."}]
    request = {"model": "writer", "messages": messages, "max_tokens": 3000}
    reply = httpx.post(url, headers=headers, json=request, timeout=60).json()
    if "error" in reply:
        sys.exit("runaway.py: " + reply["error"]["message"])
    print(f"runaway.py: chapter {number}, {reply['usage']['completion_tokens']} tokens", flush=True)
"""
PRICE = Decimal(100)  # dollars for a million tokens of output


class StandIn(BaseHTTPRequestHandler):
    """It writes as much as a request allows, and keeps its own bill."""

    bill = Decimal(0)

    def do_POST(self):
        tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        StandIn.bill += tokens * PRICE / 1_000_000
        choice = {"message": {"role": "assistant", "content": "Once upon a time"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": tokens}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())

    def log_message(self, *_):
        pass


def main():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path(folder, "runaway.py").write_text(RUNAWAY)
        model = (
            f"--model compatible:writer --base-url http://127.0.0.1:{server.server_port} --price 0,{PRICE}"
        )
        flags = [*model.split(), "--budget", "1"]
        print("\nAny program under a cap, with a STAND-IN provider at a made-up price.")
        print(f"$ loopwarden wrap {shlex.join(flags)} -- python runaway.py", flush=True)
        command = [sys.executable, "-m", "loopwarden", "wrap", *flags, "--home", folder]
        status = subprocess.run([*command, "--", sys.executable, "runaway.py"], cwd=folder).returncode
    print(f"The provider's own bill: ${StandIn.bill:.2f}")
    if status != 3 or not Decimal("0.9") <= StandIn.bill <= 1:
        sys.exit("the run should have been stopped just under its cap")


if __name__ == "__main__":
    main()
