"""Volumes in every format, read back by sciray and by ITK."""

from dataclasses import replace
from typing import get_args

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from sciray.cli.output import VolumeCommand
from sciray.errors import UserError
from sciray.files import stage_files
from sciray.formats.volumes import CODECS, VolumeFormat, read_grid, read_volume, write_volume
from sciray.xray.grid import Grid, LazyVolume, Volume

STEPS = Rotation.from_rotvec([0.2, -0.4, 0.1]).as_matrix()[::-1] * np.array([[0.5], [0.7], [1.1]])
VOLUME = Volume(np.random.default_rng(0).random((3, 5, 4), np.float32), Grid((3, 5, 4), np.array([3.0, -8, 1]), STEPS))


def test_format_option_lists_every_codec():
    assert get_args(VolumeFormat.__value__) == tuple(CODECS)


@pytest.mark.parametrize("name", ["v.nii.gz", "v.mha", "v.nrrd", "v.tif"])
def test_volume_round_trips(tmp_path, name):
    write_volume(tmp_path / name, VOLUME, "attenuation")
    np.testing.assert_array_equal(read_volume(tmp_path / name).values, VOLUME.values)
    np.testing.assert_allclose(read_grid(tmp_path / name).corners, VOLUME.grid.corners, atol=1e-5)


@pytest.mark.parametrize("name", ["v.nii.gz", "v.mha", "v.nrrd"])
def test_itk_locates_a_voxel_at_its_position(tmp_path, name):
    write_volume(tmp_path / name, VOLUME, "attenuation")
    image = sitk.ReadImage(tmp_path / name)
    index = image.TransformPhysicalPointToIndex(VOLUME.grid.positions(np.array([2, 1, 3])).tolist())
    assert image[index] == VOLUME.values[2, 1, 3]


@pytest.mark.parametrize(("name", "is_compressed"), [("v.mha", True), ("v.mhd", False), ("v.mhd", True)])
def test_metaimage_from_itk_is_read(tmp_path, name, is_compressed):
    write_volume(tmp_path / "v.nrrd", VOLUME, "attenuation")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "v.nrrd"), tmp_path / name, is_compressed)
    volume = read_volume(tmp_path / name)
    np.testing.assert_array_equal(volume.values, VOLUME.values)
    np.testing.assert_allclose(volume.grid.corners, VOLUME.grid.corners)


@pytest.mark.parametrize("name", ["v.nii.gz", "v.mha", "v.tif", "v.raw"])
def test_invalid_file_is_rejected(tmp_path, name):
    (tmp_path / name).write_bytes(b"not a volume")
    with pytest.raises(UserError, match=name):
        read_volume(tmp_path / name)


def test_failed_write_leaves_the_old_file(tmp_path):
    def write_and_fail():
        with stage_files(tmp_path) as directory:
            (directory / "a").write_text("new")
            raise OSError("disk full")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_and_fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("handedness", [1, -1])
def test_dicom_is_read_back_at_its_position_and_in_hounsfield_units(tmp_path, handedness):
    rotation = Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix()
    grid = Grid(
        (5, 6, 7), np.array([10.0, -20, 30]), np.array([[0, 0, 2.0 * handedness], [0, 1.5, 0], [0.5, 0, 0]]) @ rotation
    )
    values = np.random.default_rng(0).uniform(0, 0.06, grid.shape).astype(np.float32)
    output = VolumeCommand(output_dir=tmp_path, format="dicom", water=0.02, overwrite=True)
    output.write_volumes({"attenuation": Volume(np.zeros((9, 6, 7)), replace(grid, shape=(9, 6, 7)))})
    output.write_volumes({"attenuation": Volume(values, grid)})
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "volume.dicom")))
    assert image.GetSize() == (7, 6, 5)
    for index in ((0, 0, 0), (4, 2, 5)):
        itk_index = image.TransformPhysicalPointToContinuousIndex(grid.positions(np.array(index)).tolist())
        assert itk_index == pytest.approx(np.round(itk_index), abs=1e-3)
        assert image[[round(value) for value in itk_index]] == pytest.approx(
            values[index] / 0.02 * 1000 - 1000, abs=0.51
        )
    first = pydicom.dcmread(tmp_path / "volume.dicom/00001.dcm")
    assert (first.Modality, first.RescaleType, first.ImagePositionPatient) == ("CT", "HU", [10, -20, 30])
    (tmp_path / "volume.dicom/notes.txt").touch()
    with pytest.raises(UserError, match="would be lost"):
        output.select_grid(grid, ["attenuation"])


@pytest.mark.parametrize("name", ["v.nii.gz", "v.nii", "v.mha", "v.nrrd", "v.tif"])
def test_volume_is_written_slab_by_slab(tmp_path, monkeypatch, name):
    monkeypatch.setattr("sciray.xray.grid._SLAB_VOXELS", 45)

    def compute_z(grid):
        return grid.positions(np.moveaxis(np.indices(grid.shape), 0, -1))[..., 2].astype(np.float32)

    write_volume(tmp_path / name, LazyVolume(compute_z, VOLUME.grid), "")
    np.testing.assert_allclose(read_volume(tmp_path / name).values, compute_z(VOLUME.grid), rtol=1e-6)


@pytest.mark.parametrize("slice_count", [1, 3])
@pytest.mark.parametrize("handedness", [1, -1])
def test_dicom_export_is_read_back_as_grid_and_volume(tmp_path, slice_count, handedness):
    steps = STEPS * [[handedness if slice_count > 1 else 1], [1], [1]]
    volume = Volume(VOLUME.values[:slice_count], Grid((slice_count, 5, 4), VOLUME.grid.origin, steps))
    write_volume(tmp_path / "v.dicom", volume, "attenuation")
    directory = (tmp_path / "v.dicom").rename(tmp_path / "series")
    np.testing.assert_allclose(read_grid(directory).corners, volume.grid.corners, atol=1e-6)
    np.testing.assert_allclose(read_volume(directory).values, volume.values, atol=2e-5)


def test_dicom_series_with_a_missing_slice_is_rejected(tmp_path):
    write_volume(tmp_path / "v.dicom", Volume(np.ones((4, 5, 4)), replace(VOLUME.grid, shape=(4, 5, 4))), "")
    (tmp_path / "v.dicom/00002.dcm").unlink()
    with pytest.raises(UserError, match=r"0\.5 to 1 mm apart"):
        read_grid(tmp_path / "v.dicom")


def test_dicom_export_has_the_attributes_of_a_dicomdir(tmp_path):
    write_volume(tmp_path / "v.dicom", VOLUME, "attenuation")
    image = pydicom.dcmread(tmp_path / "v.dicom/00001.dcm")
    assert "Laterality" in image
    assert all((image.PatientID, image.StudyID, image.StudyDate, image.StudyTime))


@pytest.mark.parametrize("description", ["\N{MICRO SIGN} in 1/mm", "\N{MICRO SIGN}\n" * 60])
def test_description_may_be_long_or_outside_ascii(tmp_path, description):
    for name in ("v.nii.gz", "v.mha", "v.nrrd", "v.tif", "v.dicom"):
        write_volume(tmp_path / name, VOLUME, description)
        np.testing.assert_allclose(read_volume(tmp_path / name).values, VOLUME.values, atol=2e-5)
    assert nibabel.load(tmp_path / "v.nii.gz").header["descrip"].item().decode().startswith("\N{MICRO SIGN} ")
    assert pydicom.dcmread(tmp_path / "v.dicom/00001.dcm").SeriesDescription.startswith("\N{MICRO SIGN} ")
