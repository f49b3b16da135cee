"""Runs and times commands, and prints Markdown tables, for all benchmarks."""

import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import drjit
import torch

SCIRAY = (sys.executable, "-c", "from sciray.cli.main import main; main()")
# The import hook recognises the command by its name.
_NS_TRAIN_CODE = "import sys; sys.argv[0] = 'ns-train'; from nerfstudio.scripts.train import entrypoint; entrypoint()"
NS_TRAIN = (sys.executable, "-c", _NS_TRAIN_CODE)

# A process inherits its parent's peak memory, so a small launcher starts the command and prints its peak in kB.
_LAUNCHER_CODE = (
    "import os, sys; _, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0); "
    "print('', usage.ru_maxrss); sys.exit(bool(status))"
)


class ProcessStats(NamedTuple):
    seconds: float
    """Wall-clock time."""
    peak_memory_gb: float
    output: str
    """stdout and stderr."""


class CallTimes(NamedTuple):
    """In seconds."""

    first: float
    """It may include the compilation of kernels."""
    best: float
    """Of the later calls."""


def run_command(*command: object) -> ProcessStats:
    """Run `command` in a new process. If it fails, exit with the end of its output."""
    arguments = [sys.executable, "-S", "-c", _LAUNCHER_CODE, *map(str, command)]
    start_time = time.perf_counter()
    process = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    seconds = time.perf_counter() - start_time
    output, _, kilobytes = process.stdout.rpartition(" ")
    if process.returncode:
        raise SystemExit(output[-3000:])
    return ProcessStats(seconds, int(kilobytes) / 2**20, output)


def time_calls(function: Callable[[], object], repeat_count: int) -> CallTimes:
    """Call `function` 1 + `repeat_count` times."""
    seconds = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start_time)
    return CallTimes(seconds[0], min(seconds[1:]))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_cost(stats: ProcessStats) -> tuple[str, str]:
    """Return the cells of the columns "s" and "GB"."""
    return f"{stats.seconds:.0f}", f"{stats.peak_memory_gb:.1f}"


def print_machine() -> None:
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, Dr.Jit {drjit.__version__}")


@contextmanager
def train_method(method: str, data_path: Path, options: str = "") -> Iterator[tuple[Path, ProcessStats]]:
    """Run ns-train in a temporary directory, and yield the run's config.yml and the cost of the whole command."""
    with tempfile.TemporaryDirectory() as directory:
        stats = run_command(*NS_TRAIN, method, "--data", data_path, "--output-dir", directory, *options.split())
        yield next(Path(directory).rglob("config.yml")), stats


def export_run(export_name: str, config_path: Path, *options: object) -> Path:
    """Return the directory that holds the export."""
    output_directory = config_path.parent / export_name
    paths = "--load-config", config_path, "--output-dir", output_directory
    run_command(*SCIRAY, "export", export_name, *paths, *options)
    return output_directory
