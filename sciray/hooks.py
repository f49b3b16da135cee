"""An import hook that patches Nerfstudio's commands. `sciray.pth` installs it in every interpreter.

Nerfstudio has no entry point for subcommands or for loading runs, and it imports plugins before the modules below are
fully initialised. This module runs at every interpreter start, so it imports nothing until one of them is imported.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any


class _Patch:
    """How one module of Nerfstudio is extended. It is no dataclass, because importing `dataclasses` is slow.

    Args:
        command_name: the console script that runs the module, if there is one.
        function_name: the function in `sciray.host.patches` that modifies the module.
        group_name: the key in `sciray.cli.main.GROUPS` of the subcommands to add, instead of calling a function.
    """

    def __init__(self, command_name: str | None, *, function_name: str = "", group_name: str = "") -> None:
        self.command_name = command_name
        self.function_name = function_name
        self.group_name = group_name


_PATCHES = {
    "nerfstudio.scripts.eval": _Patch("ns-eval", function_name="add_truth_option"),
    "nerfstudio.scripts.exporter": _Patch("ns-export", group_name="export"),
    "nerfstudio.scripts.process_data": _Patch("ns-process-data", group_name="process"),
    "nerfstudio.scripts.render": _Patch("ns-render", function_name="add_orbit_command"),
    "nerfstudio.scripts.train": _Patch("ns-train", function_name="patch_training_script"),
    "nerfstudio.scripts.viewer.run_viewer": _Patch("ns-viewer", function_name="patch_viewer_script"),
    "nerfstudio.utils.eval_utils": _Patch(None, function_name="patch_run_loading"),
}


class _PatchingLoader:
    def __init__(self, stock_loader: Any, patch: _Patch) -> None:
        self.stock_loader = stock_loader
        self.patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock_loader, name)

    def get_code(self, name: str) -> CodeType:
        """Return code that imports the patched module, because `python -m` does not call `exec_module`."""
        if self.patch.command_name is None:
            return self.stock_loader.get_code(name)
        return compile(f"from {name} import entrypoint\nif __name__ == '__main__': entrypoint()", __file__, "exec")

    def exec_module(self, module: ModuleType) -> None:
        if not self._is_main_program(module):
            self.stock_loader.exec_module(module)
        elif self._is_sciray_subcommand():
            # The stock modules take many seconds to import, and need Open3D and OpenGL, which sciray does not.
            from sciray.cli.main import main

            vars(module)["entrypoint"] = lambda: main([self.patch.group_name, *sys.argv[1:]])
            return
        else:
            self._execute_main_module(module)
        self._apply_patch(module)

    def _is_main_program(self, module: ModuleType) -> bool:
        if self.patch.command_name is None:
            return False
        program_name = sys.argv[0].replace("\\", "/").rpartition("/")[2].removesuffix(".exe")
        return program_name == self.patch.command_name or sys.argv[0] == module.__file__

    def _is_sciray_subcommand(self) -> bool:
        if not self.patch.group_name or len(sys.argv) < 2:
            return False
        from sciray.cli.main import GROUPS

        return sys.argv[1] in GROUPS[self.patch.group_name]

    def _execute_main_module(self, module: ModuleType) -> None:
        """Import a command's module with the collector paused. Only sciray's commands change global state."""
        import atexit
        import gc

        from sciray.gc_control import pause_gc
        from sciray.host import scope

        is_sciray_command = scope.is_sciray_command(sys.argv[1:]) or sys.argv[1:] in (["-h"], ["--help"])
        if is_sciray_command:
            scope.add_warning_filters()
        with pause_gc():
            self.stock_loader.exec_module(module)
            if is_sciray_command:
                gc.freeze()  # Otherwise the next collection traverses every imported object.
                atexit.register(gc.unfreeze)  # Otherwise Triton reports its objects as leaked.

    def _apply_patch(self, module: ModuleType) -> None:
        from sciray.host import commands

        if self.patch.group_name:
            from sciray.cli.main import GROUPS

            commands.add_commands(module, GROUPS[self.patch.group_name])
        else:
            from sciray.host import patches

            getattr(patches, self.patch.function_name)(module)
        if self.patch.command_name is not None:
            commands.wrap_entrypoint(module)


class _PatchingFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader = _PatchingLoader(spec.loader, _PATCHES[name])
        return spec


def install() -> None:
    """Register the hook. Installed copies of `sciray.pth` call this function by name."""
    if _PatchingFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PatchingFinder)
