"""The manual's commands parse, and its links resolve."""

import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import tyro

from sciray.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GROUPS = {"sciray": [], "ns-export": ["export"], "ns-process-data": ["process"]}
COMMANDS = {
    tuple(shlex.split(line, comments=True))
    for page in PAGES
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    for line in block.splitlines()
}


def test_documented_commands_parse():
    from nerfstudio.configs.method_configs import all_methods

    parse, parsed = tyro.cli, []

    def parse_without_running(*arguments, **options):
        parsed.append(parse(*arguments, **options))
        return parsed[-1]

    with mock.patch("tyro.cli", parse_without_running), mock.patch("sciray.cli.command.Command.main"):
        for command, *words in COMMANDS:
            if command in GROUPS:
                main(GROUPS[command] + words)
            elif command == "ns-train":
                default = all_methods[words[0]]
                tyro.cli(tyro.conf.FlagConversionOff[type(default)], default=default, args=words[1:])
    assert len(parsed) > 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if section else [""]
        assert section in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
            file,
            section,
        )
