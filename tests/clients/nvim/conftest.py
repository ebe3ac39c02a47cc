import asyncio
import json
import subprocess
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from tests.support.programs import need
from tests.support.terminal import prints
from tests.support.waiting import SECONDS, deadline, eventually

PLUGIN = Path(__file__).parents[3] / "clients" / "nvim"
INSTALL = "Neovim 0.9 or newer (conda-forge: nvim)"


class Editor:
    """A real headless Neovim. Only `vim.notify` and `vim.ui` are replaced, as plugins replace them."""

    def __init__(self, process):
        self.process = process

    async def lua(self, code, *arguments):
        self.process.stdin.write(json.dumps([code, arguments]).encode() + b"\n")
        answer = json.loads(await prints(self.process.stdout, b"\n", f"Neovim to run {code}"))
        assert answer["ok"], answer["value"]
        return answer.get("value")

    async def command(self, line):
        await self.lua("vim.cmd(...)", line)

    async def press(self, keys, answer=None):
        if answer is not None:
            await self.will_answer(answer)
        await self.lua(
            "vim.api.nvim_feedkeys(vim.api.nvim_replace_termcodes(..., true, true, true), 'tx', false)", keys
        )

    async def will_answer(self, text):
        await self.lua("table.insert(answers, (...))", text)

    async def lines(self):
        return await self.lua("return vim.api.nvim_buf_get_lines(0, 0, -1, false)")

    async def shows(self, *words):
        """The current buffer's lines, once one of them has all these words."""

        async def there():
            lines = await self.lines()
            return any(all(word in line for word in words) for line in lines) and lines

        return await eventually(there, f"a line in Neovim with {words}")

    async def until(self, expression):
        return await eventually(lambda: self.lua(f"return {expression}"), f"{expression} in Neovim")

    async def told(self, words):
        async def there():
            return next((notice for notice in await self.lua("return notices") if words in notice), None)

        return await eventually(there, f"a notice in Neovim with {words!r}")

    async def follow(self):
        await self.lua("require('fleetd').setup()")
        await self.until("require('fleetd.fleet').loaded")

    async def close(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        async with deadline("Neovim to exit"):
            _, errors = await self.process.communicate()
        assert b"stack traceback" not in errors, errors.decode()


@pytest.fixture(scope="session")
def nvim():
    program = need("nvim", INSTALL)
    if subprocess.run(
        [program, "--clean", "-es", "+if !has('nvim-0.9') | cquit | endif", "+quit"], input=b"", timeout=SECONDS
    ).returncode:
        pytest.skip(f"{program} is too old or does not run: install {INSTALL}")
    return program


@pytest.fixture
async def open_editor(nvim):
    async def start(fleet, **env):
        process = await asyncio.create_subprocess_exec(
            *(nvim, "--clean", "--headless", "-n", "--cmd", "lua vim.opt.runtimepath:prepend(vim.env.PLUGIN)"),
            *("-S", Path(__file__).with_name("driver.lua")),
            env={**fleet.env, "PLUGIN": str(PLUGIN), **env},
            cwd=fleet.work,
            limit=2**26,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        editor = Editor(process)
        editors.push_async_callback(editor.close)
        return editor

    async with AsyncExitStack() as editors:
        yield start


@pytest.fixture
async def editor(fleet, open_editor):
    """One that follows the daemon."""
    editor = await open_editor(fleet)
    await editor.follow()
    return editor
