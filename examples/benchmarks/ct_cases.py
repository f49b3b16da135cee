"""The scans that the CT benchmarks run on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from common import SCIRAY, run_command

from sciray.formats.volumes import read_volume
from sciray.image_metrics import compute_psnr, compute_ssim
from sciray.xray.grid import Array

SIMULATION_OPTIONS = {"phantom": "", "phantom-hardened": "--hardening 0.3 --scatter 0.02"}


@dataclass(frozen=True)
class Case:
    name: str
    scan_path: Path
    truth_path: Path
    test_scan_path: Path
    """A scan from other angles. It need not exist."""

    def format_scores(self, values: Array) -> str:
        """Return "PSNR / SSIM" of a volume on the truth's grid, without its margin."""
        estimate, truth = crop_margin(values), crop_margin(read_volume(self.truth_path).values)
        return f"{compute_psnr(estimate, truth):.2f} / {compute_ssim(estimate, truth):.4f}"


def crop_margin(values: Array) -> Array:
    """Remove eight voxels at each face."""
    return values[8:-8, 8:-8, 8:-8]


@contextmanager
def open_cases(root: Path | None, names: tuple[str, ...]) -> Iterator[list[Case]]:
    """Yield the cases in `root`, or else simulated scans of the phantom. Empty `names` select all."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if root is None:
            directories = [Path(temporary_directory, name) for name in SIMULATION_OPTIONS]
        else:
            directories = [path.parent for path in sorted(root.glob("*/truth.mha"))]
        directories = [directory for directory in directories if not names or directory.name in names]
        if root is None:
            for directory in directories:
                _simulate_case(directory)
        yield [Case(path.name, path / "train", path / "truth.mha", path / "test") for path in directories]


def _simulate_case(directory: Path) -> None:
    command = *SCIRAY, "simulate", "ct", *SIMULATION_OPTIONS[directory.name].split()
    run_command(*command, "--output-dir", directory / "train")
    run_command(*command, "--output-dir", directory / "test", "--views", 11, "--photons", 0)
    (directory / "train/truth.mha").rename(directory / "truth.mha")
