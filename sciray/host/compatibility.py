"""Detects the versions of Nerfstudio and viser that sciray's trainer and viewer do not support."""

from importlib.metadata import version

from nerfstudio.data.datamanagers.base_datamanager import DataManager
from torch import nn

from sciray.errors import UserError

_NERFSTUDIO_VERSION, _VISER_VERSION = "1.1.5", "0.2.7"


def check_host_versions() -> None:
    """Raise a `UserError` unless Nerfstudio and viser are the releases whose internals sciray overrides."""
    nerfstudio_version, viser_version = version("nerfstudio"), version("viser")
    # The main branch has the same version number as the release, but another DataManager base class.
    if not issubclass(DataManager, nn.Module):
        nerfstudio_version += " (main branch)"
    if (nerfstudio_version, viser_version) != (_NERFSTUDIO_VERSION, _VISER_VERSION):
        raise UserError(
            f"sciray needs the released Nerfstudio {_NERFSTUDIO_VERSION} with viser {_VISER_VERSION}, and found "
            f"Nerfstudio {nerfstudio_version} with viser {viser_version}. Install sciray in its own environment, "
            f"or run: pip uninstall -y nerfstudio && pip install nerfstudio=={_NERFSTUDIO_VERSION}"
        )
