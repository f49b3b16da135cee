"""`sciray doctor`: checks the installation, and names the fix for each failure."""

import importlib
import platform
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

from sciray.cli.command import Command
from sciray.errors import UserError

FORMAT_LIBRARIES = (
    "SimpleITK",
    "cv2",
    "h5py",
    "hdf5plugin",
    "imagecodecs",
    "laspy",
    "nibabel",
    "olefile",
    "pdr",
    "pycolmap",
    "pydicom",
    "pyproj",
    "rasterio",
    "tifffile",
    "trimesh",
)
"""Each is imported only when its format is read or written."""


@dataclass
class Doctor(Command):
    """Check the device, the kernels and the installation."""

    def execute_command(self) -> None:
        required_checks = {
            "versions": _describe_versions,
            "kernels": _check_kernels,
            "methods": _check_methods,
            "ns-export volume": _check_import_hook,
            "file formats": _check_format_libraries,
        }
        optional_checks = {"ns-render videos": _find_ffmpeg, "stock ns-export": _check_mesh_libraries}
        failed = [name for name, check in required_checks.items() if not _run_check(name, check, "FAILED")]
        for name, check in optional_checks.items():
            _run_check(name, check, "absent")
        if failed:
            raise UserError(f"these checks failed: {', '.join(failed)}.")


def _run_check(name: str, check: Callable[[], str], failure_label: str) -> bool:
    """Print one line with the text that `check` returns or raises, and return whether it passed."""
    try:
        print(f"{'ok':<8}{name:<18}{check()}")
    except Exception as error:  # A broken library can raise anything, and the other checks must still run.
        print(f"{failure_label:<8}{name:<18}{error}")
        return False
    return True


def _describe_versions() -> str:
    packages = (f"{name} {metadata.version(name)}" for name in ("sciray", "nerfstudio", "torch", "drjit"))
    return ", ".join([f"Python {platform.python_version()}", *packages])


def _check_kernels() -> str:
    import drjit
    import torch

    from sciray.kernels.bridge import get_default_device
    from sciray.xray.projector import Rays, project_rays

    device = get_default_device()
    ray = Rays(torch.tensor([[-1.0, 1, 1]], device=device), torch.tensor([[1.0, 0, 0]], device=device))
    line_integral = float(project_rays(torch.ones(4, 4, 4, device=device), ray))
    if line_integral != 4:
        raise UserError(f"the projector returns {line_integral} instead of 4 on {device}.")
    if device.type == "cuda":
        return f"CUDA on {torch.cuda.get_device_name()}"
    return f"CPU, {drjit.thread_count()} threads, LLVM {'.'.join(map(str, drjit.detail.llvm_version()))}"


def _check_methods() -> str:
    from sciray.host.scope import suppress_nerfstudio_warnings

    with suppress_nerfstudio_warnings():
        from sciray.host.compatibility import check_host_versions

        check_host_versions()
        entry_points = metadata.distribution("sciray").entry_points.select(group="nerfstudio.method_configs")
        return ", ".join(sorted(entry_point.load().config.method_name for entry_point in entry_points))


def _check_import_hook() -> str:
    if "sciray.hooks" not in sys.modules:
        raise UserError("sciray.pth was not run. Install with pip or uv, without --target, or use `sciray export`.")
    return "the hook is installed"


def _check_format_libraries() -> str:
    for name in FORMAT_LIBRARIES:
        try:
            importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise UserError(f"{name} does not load: {error}. Reinstall it.") from None
    return "their libraries load"


def _find_ffmpeg() -> str:
    if (path := shutil.which("ffmpeg")) is None:
        raise UserError("install ffmpeg.")
    return path


def _check_mesh_libraries() -> str:
    try:
        for name in ("open3d", "pymeshlab"):
            importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise UserError(f"{error}. On Debian or Ubuntu, `make setup` installs the libraries.") from None
    return "Open3D and PyMeshLab load"
