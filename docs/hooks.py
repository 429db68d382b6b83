"""Fills the manual's page of command options from the commands themselves."""

import subprocess
import sys


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "commands.md":
        return markdown
    command = [sys.executable, "-m", "typer", "--app", "app", "pcp_core.cli", "utils", "docs"]
    options = ["--name", "pcp", "--title", "Command options"]
    return subprocess.check_output([*command, *options], text=True)
