"""One table of timed commands and calls."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from common import NS_TRAIN, SCIRAY, print_header, print_row, run_command, time_calls

_ENABLE_JIT_LOG = "import drjit; drjit.set_log_level(drjit.LogLevel.Info); "
_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1.0}

type ResultFormatter = Callable[[float], str]
"""Returns a row's last cell, given its seconds."""


class Table:
    """A row's seconds exclude the compilation of kernels, which happens once, since Dr.Jit caches them."""

    def __init__(self, title: str, output_directory: Path, *, headlines_only: bool = False) -> None:
        self.output_directory = output_directory
        self.is_complete = not headlines_only
        print_header(title, "s", "Compiling, s", "GB", "Result")

    def time_command(self, name: str, *command: object, format_result: ResultFormatter | None = None) -> None:
        """Add a row for a whole process. `command` begins with SCIRAY or NS_TRAIN."""
        _, _, code, *arguments = command
        stats = run_command(sys.executable, "-c", f"{_ENABLE_JIT_LOG}{code}", *arguments)
        builds = re.findall(r"cache miss, build: ([\d.]+) (\w+)", stats.output)
        compile_seconds = sum(float(duration) * _SECONDS_PER_UNIT[unit] for duration, unit in builds)
        seconds = stats.seconds - compile_seconds
        result = format_result(seconds) if format_result else ""
        print_row(name, _format_seconds(seconds), f"{compile_seconds:.1f}", f"{stats.peak_memory_gb:.1f}", result)

    def time_call(
        self,
        name: str,
        function: Callable[[], object],
        format_result: ResultFormatter | None = None,
        repeat_count: int = 2,
    ) -> None:
        """Add a row for the best of a few calls. The first call's extra time counts as compilation."""
        times = time_calls(function, repeat_count)
        result = format_result(times.best) if format_result else ""
        print_row(name, _format_seconds(times.best), f"{max(times.first - times.best, 0):.1f}", "", result)

    def time_training(self, method: str, data_path: Path, score_run: Callable[[Path], str]) -> Path:
        """Add a row for ns-train, and return the run's config.yml, which is also the argument of `score_run`."""
        config_path = self.output_directory / "runs" / method / "run/config.yml"
        options = "--output-dir", self.output_directory, "--experiment-name", "runs", "--timestamp", "run"
        command = *NS_TRAIN, method, "--data", data_path, *options
        self.time_command(f"`ns-train {method}`", *command, format_result=lambda _: score_run(config_path))
        return config_path

    def time_exports(self, config_path: Path, *export_names: str) -> None:
        if not self.is_complete:
            return
        for name in export_names:
            options = "--load-config", config_path, "--output-dir", config_path.parent / name
            self.time_command(f"- export `{name}`", *SCIRAY, "export", name, *options)


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.0f}" if seconds >= 10 else f"{seconds:.2g}"
