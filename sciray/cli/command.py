"""The base class of all subcommands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Annotated, Any, ClassVar, Self

import tyro

from sciray.console import show_log_records
from sciray.errors import exit_on_user_error
from sciray.options import name_flags_in_errors
from sciray.reading.inputs import InputOptions


@dataclass(kw_only=True)
class Command:
    """A subcommand. Its fields are its options, its docstring is its help, and `execute_command` does its work."""

    option_groups: ClassVar[Mapping[str, type]] = {}
    """Base classes whose fields --help lists in a section of their own, by the section's title."""

    @classmethod
    def from_arguments(cls, program: str, arguments: Sequence[str]) -> Self:
        """Parse a command line. For --help or an invalid argument, print the usage and exit."""
        if not cls.option_groups:
            return tyro.cli(cls, prog=program, args=arguments)
        parsed: Any = tyro.cli(cls._nest_option_groups(), prog=program, args=arguments)
        values = {member.name: getattr(parsed, member.name) for member in fields(cls)}
        for index in range(len(cls.option_groups)):
            values |= vars(getattr(parsed, f"group_{index}"))
        return cls(**values)

    @classmethod
    def _nest_option_groups(cls) -> type:
        """Return a subclass with the same flags, in which each option group is a nested dataclass.

        tyro gives a section of the help to nested dataclasses only.
        """
        members: list[Any] = []
        for index, (title, group) in enumerate(cls.option_groups.items()):
            members += [(member.name, Annotated[Any, tyro.conf.Suppress], None) for member in fields(group)]
            markers = tyro.conf.arg(name=title), tyro.conf.OmitArgPrefixes
            members.append((f"group_{index}", Annotated[group, *markers], field(default_factory=group)))
        return make_dataclass(cls.__name__, members, bases=(cls,), namespace={"__doc__": cls.__doc__}, kw_only=True)

    def main(self) -> None:
        """Execute the command, print its log records, and exit with one message on a UserError.

        Parameter names become flags. That includes the read options, since a note may advise on reading the data anew.
        Nerfstudio's scripts call this method.
        """
        with exit_on_user_error(), show_log_records(), name_flags_in_errors(InputOptions), name_flags_in_errors(self):
            self.execute_command()

    def execute_command(self) -> None:
        raise NotImplementedError
