"""The rows of each instrument's table of timings."""

import io
import math
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from common import NS_TRAIN, SCIRAY, print_header, print_row, run_command, time_calls
from headless import create_headless_panel, iterate_display_modes
from PIL import Image
from scenes import Scene
from table import Table

import sciray
from sciray import checkpoint, evaluation
from sciray.formats.volumes import read_volume
from sciray.host.runs import open_run
from sciray.host.xray.scene import to_cameras
from sciray.image_metrics import compute_psnr
from sciray.kernels.bridge import get_default_device
from sciray.nlos.preparation import prepare_capture
from sciray.terrain.maps import MapSampler
from sciray.visualization.camera import Camera
from sciray.xray.consistency import check_scan
from trinlos_ns import inference, weights
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG


def benchmark_ct(table: Table, scene: Scene, rtk_python: Path | None) -> None:
    truth = read_volume(scene.truth_path)

    def format_psnr(values: np.ndarray) -> str:
        return f"{compute_psnr(values, truth.values):.1f} dB"

    def score_run(config_path: Path) -> str:
        return format_psnr(sciray.load(config_path, like=truth.grid).values)

    if table.is_complete:
        scan = sciray.read(scene.data_path, calibrate=False)
        table.time_call("Read", partial(sciray.read, scene.data_path, calibrate=False))
        table.time_call("Calibrate and check", partial(check_scan, scan), repeat_count=1)
        _time_inspect_and_process(table, scene, "ct")
        run_fdk = partial(sciray.reconstruct, scan, "fdk", like=truth.grid)
        compare = partial(peers.compare_with_rtk, rtk_python, scene.data_path, scene.truth_path)
        table.time_call(
            "FDK, call", run_fdk, lambda seconds: format_psnr(run_fdk().values) + compare(seconds, format_psnr)
        )
        for method in ("fdk", "tv"):
            _time_reconstruct(table, scene, method, "--like", scene.truth_path)

    config_path = table.time_training("ghnaf", scene.data_path, score_run)
    table.time_exports(config_path, "volume", "projections", "surface", "report")
    _time_viewer(table, config_path)

    config_path = table.time_training("xgaussian", scene.data_path, score_run)
    table.time_exports(config_path, "volume", "projections", "gaussians")
    model = open_run(config_path)[1].model
    camera = to_cameras(model.metadata.geometry.rotate_to_angles(np.array([0.7])), model.metadata.scene_frame)
    table.time_call("- a new view", partial(model.get_outputs_for_camera, camera), _format_rate, repeat_count=30)


def benchmark_nlos(table: Table, scene: Scene, ytal_python: Path | None) -> None:
    capture, device = sciray.read(scene.data_path), get_default_device()

    def format_psnr(estimate: sciray.Hidden) -> str:
        if estimate.wall.shape != capture.wall.shape:
            return "Binned to {}x{}".format(*estimate.wall.shape)
        return f"{evaluation.score_hidden_scene(estimate, scene.truth_path)['image_psnr']:.1f} dB"

    if table.is_complete:
        table.time_call("Read", partial(sciray.read, scene.data_path))
        _time_inspect_and_process(table, scene, "nlos")
        # y-tal would need 40 GB for a larger capture.
        compare = partial(peers.compare_with_ytal, ytal_python if scene.size == "1x" else None, scene.data_path)
        run_fk = partial(sciray.reconstruct, capture, "fk")
        table.time_call("f-k, call", run_fk, lambda seconds: format_psnr(run_fk()) + compare(seconds))
        for method in ("lct", "rsd", "trinlos"):
            _time_reconstruct(table, scene, method)

    run_trinlos = partial(sciray.reconstruct, capture, "trinlos")
    table.time_call("`trinlos`, call", run_trinlos, lambda _: format_psnr(run_trinlos()))
    network = weights.load_network().to(device)
    prepared = prepare_capture(capture, DEFAULT_SOLVER_CONFIG.preparation, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    run_network = partial(inference.predict_scene, network, prepared)
    table.time_call("- its transform and network", run_network, _format_gpu_memory)

    config_path = table.time_training("trinlos", scene.data_path, lambda path: format_psnr(sciray.load(path)))
    table.time_exports(config_path, "depth", "volume", "surface", "report")
    if table.is_complete:
        panel = create_headless_panel(open_run(config_path)[1])
        table.time_call("- viewer, a new state", lambda: panel.set_visualizer(panel.visualizer))


def benchmark_terrain(table: Table, scene: Scene) -> None:
    def score_run(config_path: Path) -> str:
        """Return the mean height error within 5 km of the site."""
        device = get_default_device()
        truth = checkpoint.unpack_record(torch.load(scene.truth_path, "cpu", weights_only=True), device)
        coordinates = np.arange(-5000, 5001, 20.0)
        x, y = np.meshgrid(coordinates, coordinates)
        heights, true_heights = (
            MapSampler(terrain, 20).sample_layers(x, y)["dem"]
            for terrain in (checkpoint.read_result(config_path, device), truth)
        )
        return f"{np.nanmean(np.abs(heights - true_heights)):.2f} m"

    if table.is_complete:
        table.time_call("Read", partial(sciray.read, scene.data_path), repeat_count=1)
        table.time_command("`inspect`", *SCIRAY, "inspect", scene.data_path)
        _time_pose_estimation(table, scene)
    config_path = table.time_training("planetary", scene.data_path, score_run)
    table.time_exports(config_path, "dem", "surface", "report")
    _time_viewer(table, config_path)
    if table.is_complete and scene.size == "1x":
        seconds = peers.estimate_nerfacto_epoch(sciray.read(scene.data_path))
        print_row("nerfacto, one pass over the pixels", f"{seconds:.0f}", "", "", "From five steps")


def benchmark_startup() -> None:
    print_header("Start-up", "Median, s", "Range")
    disable_sciray_code = (
        "import sys, importlib.metadata as m; m.entry_points = lambda **_: m.EntryPoints(); "
        "sys.meta_path[:] = [finder for finder in sys.meta_path if finder.__module__ != 'sciray.hooks']; "
    )
    commands = {
        "`sciray --help`": SCIRAY,
        "`ns-train --help`": NS_TRAIN,
        "`ns-train --help`, without sciray": (sys.executable, "-c", disable_sciray_code + NS_TRAIN[2]),
    }
    # The order alternates, so that a drift in the machine's speed affects all commands equally.
    durations = {name: [] for name in commands}
    for repetition in range(12):
        for name in reversed(commands) if repetition % 2 else commands:
            durations[name].append(run_command(*commands[name], "--help").seconds)
    for name, seconds in durations.items():
        print_row(name, f"{np.median(seconds):.1f}", f"{min(seconds):.1f} to {max(seconds):.1f}")


def _format_rate(seconds: float) -> str:
    return f"{1 / seconds:.0f} a second"


def _format_gpu_memory(_: float) -> str:
    return f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GB on the GPU" if torch.cuda.is_available() else ""


def _time_inspect_and_process(table: Table, scene: Scene, subcommand: str) -> None:
    table.time_command("`inspect`", *SCIRAY, "inspect", scene.data_path)
    paths = "--data", scene.data_path, "--output-dir", table.output_directory
    table.time_command("`ns-process-data`", *SCIRAY, "process", subcommand, *paths)


def _time_reconstruct(table: Table, scene: Scene, method: str, *options: object) -> None:
    options = "--method", method, "--output-dir", table.output_directory / method, *options
    table.time_command(f"`reconstruct`, {method}", *SCIRAY, "reconstruct", scene.data_path, *options)


def _time_pose_estimation(table: Table, scene: Scene) -> None:
    image_directory, posed_directory = table.output_directory / "images", table.output_directory / "posed"
    shutil.copytree(scene.data_path, image_directory, ignore=shutil.ignore_patterns("*-mask.png", "*.json", "*.pt"))

    def format_result(seconds: float) -> str:
        text = f"{len(sciray.read(posed_directory).frames)} frames posed"
        if scene.size == "1x":
            text += peers.compare_with_colmap(sciray.read(scene.data_path), seconds)
        return text

    options = "--data", image_directory, "--output-dir", posed_directory
    options += "--fisheye", "--field-of-view", 150, "--altitude", 2500
    table.time_command("`ns-process-data`", *SCIRAY, "process", "descent", *options, format_result=format_result)


@torch.no_grad()
def _time_viewer(table: Table, config_path: Path) -> None:
    """Add a row for the slowest display mode at 512x512, with the JPEG encoding but without the browser."""
    if not table.is_complete:
        return
    panel = create_headless_panel(open_run(config_path)[1])
    camera = Camera.from_look_at(*panel.get_initial_view(), (512, 512), math.radians(75))

    def render_frame() -> None:
        Image.fromarray(panel.render_image(camera)).save(io.BytesIO(), "JPEG")

    seconds = {mode: time_calls(render_frame, 6).best for mode in iterate_display_modes(panel)}
    slowest = max(seconds, key=seconds.__getitem__)
    print_row("- viewer frame", f"{seconds[slowest]:.2g}", "", "", f"{slowest}, {_format_rate(seconds[slowest])}")
