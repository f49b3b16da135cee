"""A pytest plugin for `make gpu`: skips a test module that imports a file-format library which the host lacks."""

import pytest

OPTIONAL_LIBRARIES = {
    "SimpleITK",
    "imagecodecs",
    "laspy",
    "olefile",
    "pdr",
    "playwright",
    "pycolmap",
    "pydicom",
    "pyproj",
    "rasterio",
}


class SkippingModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL_LIBRARIES:
                pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return SkippingModule.from_parent(parent, path=module_path)
