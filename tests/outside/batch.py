"""A user's script, with the official client: `batch.py ITEMS CAP [--tools] [--long-first]`.

It has a conversation for each item, prints a line for each, and goes on after an item that fails.
"""

import sys

import openai

client = openai.OpenAI(max_retries=0)
items, cap = map(int, sys.argv[1:3])
options = {"max_tokens": cap} if cap else {}
if "--tools" in sys.argv:
    options["tools"] = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]

for item in range(items):
    padding = " long" * 80 if "--long-first" in sys.argv and item == 0 else ""
    messages = [{"role": "user", "content": f"Item {item}{padding}"}]
    try:
        while True:
            reply = client.chat.completions.create(model="test", messages=messages, **options).choices[0]
            if not reply.message.tool_calls:
                break
            messages.append(reply.message)
            for call in reply.message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "nothing"})
        print(item, reply.finish_reason, flush=True)
    except openai.APIError as error:
        print(item, "failed:", error.message, flush=True)
