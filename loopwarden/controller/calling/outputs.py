"""Reading a model's reply as a type of the caller's."""

from __future__ import annotations

import json
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model

from loopwarden.controller.replaying.return_types import cached_by_type
from loopwarden.errors import UsageError
from loopwarden.validation import problems

# The JSON's own strings may hold fences, so they are passed over whole.
_FENCED = re.compile(r"""```(?:json)?((?:"(?:[^"\\\n]|\\.)*+"|[^"])*?)```""")


class Output:
    def __init__(self, kind: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.schema = self._adapter.json_schema()
            self._wrapper = None
            if self.schema.get("type") != "object":  # providers take only an object as structured output
                self._wrapper = create_model("Reply", value=(kind, ...))
                self.schema = self._wrapper.model_json_schema()
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                f"output must be a type that pydantic validates, not {kind!r:.80}: {cause}"
            ) from None
        self.instructions = f"Reply with only JSON that fits this JSON Schema:\n{json.dumps(self.schema)}"

    def read(self, text: str) -> Any:
        """The value, or a ValueError whose message tells the model what to mend."""
        if not text.lstrip().startswith(("{", "[", '"')) and (fenced := _FENCED.search(text)):
            text = fenced[1].strip()
        try:
            if self._wrapper and re.match(r'\s*\{\s*"value"', text):
                return vars(self._wrapper.model_validate_json(text))["value"]
            return self._adapter.validate_json(text)
        except ValidationError as error:
            raise ValueError(problems(error, "the reply")) from None


output_for = cached_by_type(Output)
