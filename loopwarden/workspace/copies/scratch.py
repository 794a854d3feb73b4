"""The two kinds of scratch view: one that the sandbox lays over a copy, and the user's folder itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from loopwarden.processes import Access, Ran, Scratch
from loopwarden.processes.copying import signature
from loopwarden.processes.paths import entries_under
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.store.folder import Folder

Times = dict[str, list[int] | None]


@dataclass(frozen=True)
class Diverted:
    copy: Copy
    scratch: Scratch

    async def run(
        self,
        command: str,
        *,
        apart: bool = False,
        env: Mapping[str, str] | None = None,
        access: Access | None = None,
    ) -> Ran:
        access, run = await self.copy.access(access), self.copy.commands.run
        return await run(command, check=True, apart=apart, env=env, access=access, scratch=self.scratch)

    async def written(self) -> dict[str, Path]:
        return await blocking(self.scratch.written)


@dataclass(frozen=True)
class InFolder:
    copy: Copy
    before: Times

    async def run(
        self,
        command: str,
        *,
        apart: bool = False,
        env: Mapping[str, str] | None = None,
        access: Access | None = None,
    ) -> Ran:
        return await self.copy.run(command, check=True, apart=apart, env=env, access=access)

    async def written(self) -> dict[str, Path]:
        folder = self.copy.folder
        now = await blocking(file_times, folder)
        return {path: folder.path / path for path, times in now.items() if times != self.before.get(path)}


def file_times(folder: Folder) -> Times:
    """Those of every file that is neither private nor an installed package's."""
    listing, top = folder.scan(), folder.path
    paths = [*listing.visible, *listing.ignored]
    for skipped in (each for each in listing.skipped if not folder.layout.is_made_by_tools(each)):
        files = (each for each in entries_under(top / skipped) if each.is_file(follow_symlinks=False))
        paths += (each.path[len(str(top)) + 1 :] for each in files)
    return {path: signature(f"{top}/{path}") for path in paths}
