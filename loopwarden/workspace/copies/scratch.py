"""The two kinds of scratch view: one that the sandbox lays over a copy, and the user's folder itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from loopwarden.processes import Access, Ran, Scratch
from loopwarden.workspace.copies.copy import Copy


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


@dataclass(frozen=True)
class InFolder:
    copy: Copy

    async def run(
        self,
        command: str,
        *,
        apart: bool = False,
        env: Mapping[str, str] | None = None,
        access: Access | None = None,
    ) -> Ran:
        return await self.copy.run(command, check=True, apart=apart, env=env, access=access)
