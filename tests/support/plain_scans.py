"""A parallel-beam scan of spheres in closed form, as the images and scan.toml of a laboratory set-up."""

import numpy as np
import tifffile

from sciray.reading.scans import ScanOptions, open_scan

ROW_COUNT, COLUMN_COUNT, VIEW_COUNT, AIR_COUNT = 40, 48, 24, 30_000
DEGREES = 360 / VIEW_COUNT * np.arange(VIEW_COUNT)
GEOMETRY = {"source_to_axis": 0, "pixel_size": 1}
SPHERES = [((0, 0, 0), 17, 0.02), ((8, 3, 2), 5, 0.04), ((-6, 8, -5), 4, 0.05)]
"""Centre, radius and attenuation."""
GAIN = np.outer(np.linspace(0.8, 1, ROW_COUNT), 0.9 + 0.1 * np.cos(np.arange(COLUMN_COUNT) / 4))
DARK_LEVEL = np.random.default_rng(0).uniform(900, 1100, GAIN.shape)


def project_spheres(degrees=DEGREES, spheres=SPHERES):
    """Return (views, rows, columns) line integrals."""
    angles = np.radians(degrees)[:, None, None]
    heights, offsets = (ROW_COUNT - 1) / 2 - np.arange(ROW_COUNT), np.arange(COLUMN_COUNT) - (COLUMN_COUNT - 1) / 2
    line_integrals = 0
    for (x, y, z), radius, attenuation in spheres:
        squared_distances = (offsets - x * np.sin(angles) - y * np.cos(angles)) ** 2 + (heights[:, None] - z) ** 2
        line_integrals = line_integrals + 2 * attenuation * np.sqrt(np.maximum(radius**2 - squared_distances, 0))
    return line_integrals


LINE_INTEGRALS = project_spheres()
COUNTS = np.rint(AIR_COUNT * np.exp(-LINE_INTEGRALS)).astype(np.uint16)


def simulate_exposure(line_integrals, seed=0, air_count=AIR_COUNT):
    """Return noisy counts of a detector with uneven gain and a dark level."""
    expected = air_count * GAIN * np.exp(-line_integrals) + DARK_LEVEL
    return np.random.default_rng(seed).poisson(expected).astype(np.uint16)


RAW_VIEWS = simulate_exposure(LINE_INTEGRALS)
FLATS = simulate_exposure(np.zeros((3, *GAIN.shape)), 1)
DARKS = simulate_exposure(np.zeros((2, *GAIN.shape)), 2, air_count=0)


def write_images(directory, name_template, images, first_index=0, **options):
    paths = [directory / name_template.format(index) for index in range(first_index, first_index + len(images))]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, image, **options)
    return tuple(map(str, paths))


def write_settings(directory, **entries):
    """Write a scan.toml. An entry of None is left out."""
    entries = GEOMETRY | {"arc": 360} | entries
    path = directory / "scan.toml"
    path.write_text("".join(f"{name} = {value!r}\n" for name, value in entries.items() if value is not None))
    return path


def open_raw_scan(path, **options):
    return open_scan(path, ScanOptions(**options)).raw_scan


def stack_frames(frames):
    return np.array([frames[index] for index in range(len(frames))])


def get_inferences(raw_scan):
    return {inference.parameter: inference.value for inference in raw_scan.manifest.inferences}


def list_unused_names(raw_scan):
    return {path.rpartition("/")[2] for paths in raw_scan.manifest.unused_files.values() for path in paths}
