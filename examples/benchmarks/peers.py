"""Other programs on the same inputs. RTK and y-tal run in their own interpreters, since they pin other versions.

Each `compare_with_` function returns text to append to a table's cell.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import ProcessStats, run_command

from sciray.formats import images
from sciray.formats.terrain import transforms
from sciray.formats.volumes import read_volume
from sciray.kernels.bridge import get_default_device
from sciray.terrain.descent import Descent

# Nerfacto's LPIPS metric downloads weights, and is not scored here.
DISABLE_LPIPS_CODE = (
    "import torch, torchmetrics.image.lpip as m; m.LearnedPerceptualImagePatchSimilarity = torch.nn.Identity"
)
_NERFACTO_BATCH_SIZE = 4096


def _run_timing_script(python: Path, script_name: str, *arguments: Path) -> float:
    """Return the seconds that the script prints last."""
    return float(run_command(python, Path(__file__).with_name(script_name), *arguments).output.splitlines()[-1])


def _format_comparison(prefix: str, peer_seconds: float, own_seconds: float) -> str:
    return f". {prefix}{peer_seconds:.3g} s, **{peer_seconds / own_seconds:.1f}x**"


def compare_with_rtk(
    python: Path | None,
    scan_path: Path,
    grid_path: Path,
    own_seconds: float,
    format_score: Callable[[np.ndarray], str],
) -> str:
    if python is None:
        return ""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "rtk.mha")
        seconds = _run_timing_script(python, "rtk_fdk.py", scan_path, grid_path, output_path)
        return _format_comparison(f"RTK: {format_score(read_volume(output_path).values)}, ", seconds, own_seconds)


def compare_with_ytal(python: Path | None, capture_path: Path, own_seconds: float) -> str:
    if python is None:
        return ""
    return _format_comparison("y-tal: ", _run_timing_script(python, "ytal_fk.py", capture_path), own_seconds)


def _write_srgb_copy(directory: Path, descent: Descent) -> tuple[str, ...]:
    """Write the descent with 8-bit RGB images, and return their names."""
    srgb = 255 * images.encode_srgb(descent.images / descent.white_level).repeat(3 // descent.images.shape[3], 3)
    names = tuple(f"{index:03d}.png" for index in range(len(descent.frames)))
    transforms.write_descent(directory, replace(descent, images=srgb, names=names), np.uint8)
    return names


def compare_with_colmap(descent: Descent, own_seconds: float) -> str:
    """COLMAP runs with its default settings, and starts from the true intrinsics."""
    import pycolmap

    pycolmap.logging.minloglevel = 3
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        names, database_path = _write_srgb_copy(directory, descent), directory / "features.db"
        intrinsics = ",".join(map(str, descent.frames.lenses[0, :8]))
        start_time = time.perf_counter()
        reader_options = pycolmap.ImageReaderOptions(camera_model="OPENCV_FISHEYE", camera_params=intrinsics)
        pycolmap.extract_features(database_path, directory, names, pycolmap.CameraMode.SINGLE, reader_options)
        pycolmap.match_exhaustive(database_path)
        models = pycolmap.incremental_mapping(database_path, directory, directory / "models").values()
        posed_count = max((model.num_reg_images() for model in models), default=0)
        seconds = time.perf_counter() - start_time
    return _format_comparison(f"COLMAP's defaults: {posed_count} posed, ", seconds, own_seconds)


def train_nerfacto(directory: Path, descent: Descent, step_count: int) -> ProcessStats:
    """Train in `directory` on an 8-bit copy of `descent`, since nerfacto reads no deeper images."""
    _write_srgb_copy(directory, descent)
    code = f"{DISABLE_LPIPS_CODE}; from nerfstudio.scripts.train import entrypoint; entrypoint()"
    options = (
        f"--max-num-iterations {step_count} --machine.device-type {get_default_device().type} --mixed-precision False "
        "--vis tensorboard --steps-per-eval-image 0 --steps-per-eval-batch 0 "
        "--pipeline.model.implementation torch --pipeline.model.camera-optimizer.mode off "
        "nerfstudio-data --orientation-method none --eval-mode all"
    )
    paths = "--data", directory, "--output-dir", directory
    return run_command(sys.executable, "-c", code, "nerfacto", *paths, *options.split())


def estimate_nerfacto_epoch(descent: Descent) -> float:
    """Return the seconds in which nerfacto would sample as many rays as there are pixels, from five steps."""
    with tempfile.TemporaryDirectory() as directory:
        one_step, six_steps = (train_nerfacto(Path(directory), descent, count).seconds for count in (1, 6))
    step_count = np.isfinite(descent.images[..., 0]).sum() / _NERFACTO_BATCH_SIZE
    return (six_steps - one_step) / 5 * step_count
