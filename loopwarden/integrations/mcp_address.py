"""One line that says where an MCP server is: `[cd DIR &&] [NAME=value ...] COMMAND|URL|FILE.json`."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from loopwarden.errors import UsageError
from loopwarden.masking import MASK, VARIABLE, joined, masked, secrets_in, with_variables

_SCRIPT = re.compile(r"|\.(py[cz]?|[cm]?[jt]s|(ba)?sh|rb|pl|php|lua|go|jar|dll|wasm|r)", re.IGNORECASE)


@dataclass(frozen=True, slots=True, repr=False)
class ServerAddress:
    folder: str | None
    values: tuple[str, ...]
    """Each `NAME=value` is a variable for a command, or a header for a URL."""
    words: tuple[str, ...]
    label: str = ""
    """What to call a server from a file, whose words are not for the record."""

    @classmethod
    def parse(cls, line: str) -> ServerAddress:
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise UsageError(f"cannot read an MCP server's command: {str(error).lower()}") from None
        folder = None
        if words[:1] == ["cd"] and words[2:3] == ["&&"]:
            folder, words = words[1], words[3:]
        start = next((at for at, word in enumerate(words) if not re.match(r"[\w-]+=", word)), None)
        if start is None:
            raise UsageError("an MCP server needs a command or a URL")
        address = cls(folder, tuple(words[:start]), tuple(words[start:]))
        if address.remote and len(address.words) > 1:
            raise UsageError(f"nothing may follow the URL in {address}; headers go before it, as Name=value")
        if address.servers_file and address.values:
            raise UsageError(f"nothing may go before {address}; put each server's variables in that file")
        return address

    def __str__(self) -> str:
        """Fit to store and to show."""
        return self.label or masked(joined(list(self.words)))

    @property
    def remote(self) -> bool:
        return self.words[0].lower().startswith(("http://", "https://"))

    @property
    def servers_file(self) -> Path | None:
        """The file that lists the servers, if the line names one."""
        if self.remote or len(self.words) > 1 or not self.words[0].lower().endswith(".json"):
            return None
        return Path(os.path.expanduser(self.folder or "."), os.path.expanduser(self.words[0]))

    def filled(self) -> tuple[list[str], dict[str, str]]:
        """The words and the values, with each `${NAME}` taken from the environment."""
        if any(MASK in word for word in (*self.values, *self.words)):
            raise UsageError(
                f"the secret for the MCP server {self} was not stored: give --mcp again. "
                "Written as ${NAME}, a secret is read from the environment each time"
            )
        pairs = (value.split("=", 1) for value in self.values)
        return [self._fill(word) for word in self.words], {name: self._fill(text) for name, text in pairs}

    def files(self) -> list[Path]:
        """The programs and scripts that a command names. Its data files are its own to write."""
        words = [] if self.remote else self.filled()[0]
        paths = (Path(os.path.expanduser(self.folder or "."), word.rpartition("=")[2]) for word in words)
        files = [path for path in paths if os.path.isfile(path)]
        return [file for file in files if _SCRIPT.fullmatch(file.suffix) or os.access(file, os.X_OK)]

    def secrets(self) -> list[str]:
        line = joined([*self.values, *self.words])
        found = secrets_in(line)
        tokens = (secret.rpartition(" ")[2] for secret in found)  # as in `Bearer TOKEN`
        return [*found, *tokens, *(os.environ.get(name, "") for name in VARIABLE.findall(line))]

    def _fill(self, word: str) -> str:
        return with_variables(os.path.expanduser(word), f"the MCP server {self}")


def anchored(line: str, folder: Path) -> str:
    """`line` with its folder spelt out, so that the same server starts from anywhere."""
    address = ServerAddress.parse(line)
    if address.remote:
        return line
    folder = (folder / os.path.expanduser(address.folder or ".")).resolve()
    words = address.words
    if address.servers_file:  # past any link, which a command in a workspace could point elsewhere
        words = (str((folder / os.path.expanduser(words[0])).resolve()),)
        words = words if words[0].lower().endswith(".json") else address.words
    return joined(["cd", str(folder), "&&", *address.values, *words])
