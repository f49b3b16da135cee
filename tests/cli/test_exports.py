import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import expit

from sciray.formats.volumes import read_volume
from sciray.image_metrics import compute_psnr
from sciray.reading.scans import read_scan
from tests.support import scenes
from tests.support.commands import SMALL_GHNAF_OPTIONS, compute_novel_view_psnr, export_run, run_sciray, train_method


@pytest.fixture(params=["run", "gaussian_run"])
def any_run(request):
    return request.getfixturevalue(request.param)


def test_projections_use_geometry_of_reference_scan(any_run, new_views, tmp_path):
    assert compute_novel_view_psnr(any_run, new_views, tmp_path) > 32
    actual, expected = (read_scan(path).geometry.compute_projection_matrices() for path in (tmp_path, new_views))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_angles_follow_convention_of_training_scan(any_run, scan_dir, tmp_path):
    views, measured = read_scan(export_run("projections", any_run, tmp_path, "--angles", 54, -18)), read_scan(scan_dir)
    np.testing.assert_allclose(
        views.geometry.compute_projection_matrices(),
        measured.geometry[[3, 19]].compute_projection_matrices(),
        atol=1e-6,
    )
    assert compute_psnr(views.projections, measured.projections[[3, 19]]) > 38


def test_exported_projections_can_be_reconstructed(any_run, scan_dir, tmp_path):
    truth_path = scan_dir / "truth.mha"
    export_run("projections", any_run, tmp_path)
    run_sciray("reconstruct", tmp_path, "--output-dir", tmp_path, "--like", truth_path, "--format", "mha")
    assert compute_psnr(read_volume(tmp_path / "volume.mha").values, read_volume(truth_path).values) > 26


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--views", 0), "from 1"),
        (("--angles", "nan"), "finite"),
        (("--views", 3, "--angles", 1), "only one"),
        (("--like", "absent"), "does not exist"),
    ],
)
def test_projections_reject_invalid_options(run, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        export_run("projections", run, tmp_path, *options)
    assert not any(tmp_path.iterdir())


def test_projections_do_not_overwrite_the_scan(run, scan_dir):
    with pytest.raises(SystemExit, match="--overwrite"):
        export_run("projections", run, scan_dir)


def test_rescaled_run_requires_unit_of_reference_scan(scan_dir, tmp_path):
    options = "--pipeline.datamanager.dataparser.mm-per-unit 10 --max-num-iterations 3"
    config_path = train_method("ghnaf", scan_dir, tmp_path, *SMALL_GHNAF_OPTIONS, *options.split())
    with pytest.raises(SystemExit, match="--mm-per-unit"):
        export_run("projections", config_path, tmp_path, "--like", scan_dir)
    views = read_scan(export_run("projections", config_path, tmp_path, "--like", scan_dir, "--mm-per-unit", 10))
    assert compute_psnr(views.projections, read_scan(scan_dir).projections) > 28


def test_ply_file_reproduces_the_volume(gaussian_run, tmp_path):
    plyfile = pytest.importorskip("plyfile")
    vertices = plyfile.PlyData.read(export_run("gaussians", gaussian_run, tmp_path) / "gaussians.ply")["vertex"]
    volume = read_volume(
        export_run("volume", gaussian_run, tmp_path, "--voxel-size", 1, "--format", "mha") / "volume.mha"
    )

    def stack_columns(*names):
        return np.column_stack([vertices[name] for name in names])

    rotations = Rotation.from_quat(stack_columns("rot_1", "rot_2", "rot_3", "rot_0")).as_matrix()
    indices = np.random.default_rng(0).permutation(np.argwhere(volume.values > 0.01))[:200]
    offsets = volume.grid.positions(indices)[:, None] - stack_columns("x", "y", "z")
    whitened = np.einsum("pni,nij->pnj", offsets, rotations) / np.exp(stack_columns("scale_0", "scale_1", "scale_2"))
    attenuation = np.exp(-np.square(whitened).sum(-1) / 2) @ vertices["attenuation"]
    assert np.abs(attenuation - volume.values[tuple(indices.T)]).mean() < 0.03 * attenuation.mean()
    assert np.median(expit(vertices["opacity"])) > 1 / 255
    assert np.abs(stack_columns("x", "y", "z")).max() < scenes.GRID.corners.max() * 1.5


def test_gaussians_export_rejects_voxel_run(run, tmp_path):
    with pytest.raises(SystemExit, match="no Gaussians"):
        export_run("gaussians", run, tmp_path)
