"""Headers that declare sizes beyond the available memory, and damage that fuzzing found."""

import io
import pickle
import resource
import struct
import zipfile
from contextlib import contextmanager
from functools import partial

import h5py
import numpy as np
import psutil
import pytest
import scipy.io
import tifffile

from sciray.cli.main import main
from sciray.errors import UserError
from sciray.formats import images, volumes
from sciray.xray.grid import Grid, Volume

HUGE_SHAPE = (1500, 1500, 1500)


@contextmanager
def limit_memory(extra_bytes=2**31):
    """Limit the address space, so that allocating a declared size fails instead of exhausting the machine."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + extra_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def encode_npy_header():
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": HUGE_SHAPE})
    return stream.getvalue()


def write_npz(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("counts.npy", encode_npy_header())


def write_hdf5(path, name):
    with h5py.File(path, "w") as file:
        file.create_dataset(name, (8, 10**6, 10**6), "f4", chunks=(1, 8, 8))
        file["exchange/theta" if "/" in name else "t"] = np.arange(8.0)


def write_matlab(path):
    scipy.io.savemat(path, {"counts": np.ones((3, 5, 7))})
    data = path.read_bytes().replace(struct.pack("<3i", 3, 5, 7), struct.pack("<3i", *HUGE_SHAPE))
    path.write_bytes(data.replace(struct.pack("<2I", 9, 840), struct.pack("<2I", 9, 2**32 - 8)))


def write_colmap(path):
    path.write_bytes(struct.pack("<Q", 2**60))


WRITERS = {
    "a.npy": lambda path: path.write_bytes(encode_npy_header()),
    "a.npz": write_npz,
    "a.h5": partial(write_hdf5, name="H"),
    "b.h5": partial(write_hdf5, name="exchange/data"),
    "c.mat": partial(write_hdf5, name="data"),
    "a.mat": write_matlab,
    "a.pickle": lambda path: path.write_bytes(pickle.PROTO + b"\4" + pickle.BINBYTES8 + struct.pack("<Q", 2**40)),
    "cameras.bin": write_colmap,
    "b.npy": lambda path: path.write_bytes(encode_npy_header().replace(b"}", b"(")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_input_is_rejected_by_name(tmp_path, name):
    WRITERS[name](tmp_path / name)
    options = [] if name in ("b.h5", "cameras.bin") else ["--bin-ps", "4", "--wall-size", "1"]
    with limit_memory(), pytest.raises(SystemExit, match=name):
        main(["inspect", str(tmp_path), *options])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a.mha", b"DimSize = 7 5 3", b"DimSize = 1500 1500 1500"),
        ("a.nrrd", b"sizes: 7 5 3", b"sizes: 1500 1500 1500"),
        ("a.nii", struct.pack("<3h", 7, 5, 3), struct.pack("<3h", *HUGE_SHAPE)),
        ("a.mha", b"Offset = 0.0", b"Offset = nan"),
        ("a.mha", b"ElementSpacing = 1.0", b"ElementSpacing = 0"),
    ],
)
def test_invalid_volume_header_is_rejected_by_name(tmp_path, name, old, new):
    volumes.write_volume(
        path := tmp_path / name, Volume(np.ones((3, 5, 7)), Grid((3, 5, 7), np.zeros(3), np.eye(3))), ""
    )
    path.write_bytes(path.read_bytes().replace(old, new))
    with limit_memory(), pytest.raises(SystemExit, match=name):
        main(["simulate", "ct", "--volume", str(path), "--output-dir", str(tmp_path / "scan")])


def test_image_that_declares_too_many_pixels_is_rejected(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.ones((4, 4), np.uint16))
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(2**30)
    with limit_memory(), pytest.raises(UserError, match=r"a\.tif"):
        images.decode_image(path)


def test_hdf5_file_with_a_damaged_index_is_rejected(capture_dir, tmp_path):
    (tmp_path / "a.h5").write_bytes((capture_dir / "capture.hdf5").read_bytes().replace(b"SNOD", b"XXXX"))
    with pytest.raises(SystemExit, match=r"a\.h5"):
        main(["inspect", str(tmp_path)])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.tif"])
def test_truncated_volume_is_rejected(tmp_path, name):
    values = np.random.default_rng(0).random((20, 20, 20))
    volumes.write_volume(path := tmp_path / name, Volume(values, Grid(values.shape, np.zeros(3), np.eye(3))), "")
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(UserError, match=name):
        volumes.read_volume(path)


@pytest.mark.parametrize("options", [{"imagej": True}, {"metadata": None}, {"metadata": None, "compression": "zlib"}])
def test_truncated_tiff_stack_is_rejected(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", np.random.default_rng(0).random((30, 20, 20), np.float32), **options)
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(SystemExit, match="truncated"):
        main(["inspect", str(path), "--source-to-axis", "0", "--pixel-size", "1", "--arc", "180"])
