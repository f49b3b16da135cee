"""One simulated scan, written as each scanner would write it."""

from functools import cache

import h5py
import numpy as np
import tifffile
from scipy.io import savemat

from sciray.xray import phantom
from sciray.xray.geometry import Geometry
from tests.support import scenes
from tests.support.ole_files import write_ole_file

ROW_COUNT, COLUMN_COUNT, PITCH, SOURCE_TO_AXIS, SOURCE_TO_DETECTOR, VIEW_COUNT, AIR_COUNT = (
    44,
    52,
    3.4,
    300,
    450,
    36,
    50_000,
)
DEGREES = 360 / VIEW_COUNT * np.arange(VIEW_COUNT)


def compute_view_vectors(degrees=DEGREES):
    """Return a Geometry's vectors. The sample rotates anticlockwise about z, and the source starts on +x."""
    angles = -np.radians(degrees)
    outward = np.stack([np.cos(angles), np.sin(angles), 0 * angles], -1)
    down = np.tile([0, 0, -PITCH], (len(angles), 1))
    return (
        SOURCE_TO_AXIS * outward,
        (SOURCE_TO_AXIS - SOURCE_TO_DETECTOR) * outward,
        PITCH * np.cross([0, 0, 1], outward),
        down,
    )


TRUE_GEOMETRY = Geometry(*compute_view_vectors(), (ROW_COUNT, COLUMN_COUNT))
TO_NIKON = np.array([[0, -1, 0], [-1, 0, 0], [0, 0, 1]])
TO_NEXUS = np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])
"""From the frame of `TRUE_GEOMETRY` to the format's."""
CLOCKWISE_ORDER = -np.arange(VIEW_COUNT) % VIEW_COUNT
_CLOCKWISE_WITH_REPEAT = np.append(CLOCKWISE_ORDER, 0)


def assert_geometry_equal(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(
        actual.compute_projection_matrices(), expected.compute_projection_matrices(), atol=tolerance
    )


@cache
def compute_line_integrals():
    return phantom.compute_line_integrals(TRUE_GEOMETRY, scenes.CPU).numpy()


def simulate_counts(air=AIR_COUNT, dark=0):
    return np.rint(air * np.exp(-compute_line_integrals()) + dark).astype(np.uint16)


GAIN = np.random.default_rng(0).uniform(0.8, 1.1, (ROW_COUNT, COLUMN_COUNT))
DARK = np.random.default_rng(1).integers(80, 120, (ROW_COUNT, COLUMN_COUNT)).astype(np.uint16)
FLAT = np.rint(AIR_COUNT * GAIN + DARK).astype(np.uint16)


def write_images(directory, pattern, stack, first_number=1):
    for index, image in enumerate(stack, first_number):
        tifffile.imwrite(directory / pattern.format(index), image)


def write_header(path, entries, section="[General]"):
    path.write_text("\n".join([section, *(f"{name}={value}" for name, value in entries.items())]) + "\n", "utf8")
    return path


def write_nikon(directory, name="part", **changes):
    write_images(directory, name + "_{:04d}.tif", [*simulate_counts(), simulate_counts()[0]])
    entries = {
        "Name": name,
        "SrcToObject": SOURCE_TO_AXIS + 0.0,
        "SrcToDetector": SOURCE_TO_DETECTOR,
        "DetectorPixelsX": COLUMN_COUNT,
        "DetectorPixelsY": ROW_COUNT,
        "DetectorPixelSizeX": PITCH,
        "DetectorPixelSizeY": PITCH,
        "WhiteLevel": AIR_COUNT,
        "Projections": VIEW_COUNT,
        "InitialAngle": 180.0,
        "AngularStep": 360 / VIEW_COUNT,
    }
    return write_header(directory / f"{name}.xtekct", entries | changes, "[XTekCT]")


def write_skyscan(directory, **changes):
    write_images(directory, "part~00{:08d}.tif", simulate_counts()[_CLOCKWISE_WITH_REPEAT], 0)
    write_images(directory, "part~01{:08d}.tif", simulate_counts()[:3], 0)
    tifffile.imwrite(directory / "part~00_arc.tif", simulate_counts()[0])
    entries = {
        "Camera Pixel Size (um)": 7.4,
        "Filename Prefix": "part~00",
        "Number Of Files": f" {VIEW_COUNT + 1}",
        "Number Of Rows": ROW_COUNT,
        "Number Of Columns": COLUMN_COUNT,
        "Object to Source (mm)": SOURCE_TO_AXIS + 0.0,
        "Camera to Source (mm)": SOURCE_TO_DETECTOR,
        "Image Pixel Size (um)": 1000 * PITCH * SOURCE_TO_AXIS / SOURCE_TO_DETECTOR,
        "Reference Intensity": AIR_COUNT,
        "Rotation Step (deg)": 360 / VIEW_COUNT,
        "Rotation Direction": "CC",
    }
    write_header(directory / "part~00_rec.log", entries)
    return write_header(directory / "part~00.log", entries | changes)


def write_fips(directory):
    write_images(directory, "part_{:04d}.tif", simulate_counts()[_CLOCKWISE_WITH_REPEAT])
    entries = {
        "ProjectName": "part",
        "GeometryType": "Cone",
        "DistanceSourceDetector": SOURCE_TO_DETECTOR / 10,
        "DistanceSourceOrigin": SOURCE_TO_AXIS / 10,
        "DistanceUnit": "cm",
        "NumberImages": VIEW_COUNT + 1,
        "AngleFirst": 0,
        "AngleInterval": 360 / VIEW_COUNT,
        "AngleLast": 360,
        "PixelSize": PITCH,
        "PixelSizeUnit": "mm",
    }
    return write_header(directory / "part_.txt", entries)


def write_cwi(directory):
    def rotate_images(stack):
        return np.swapaxes(stack, 1, 2)[:, ::-1]

    write_images(
        directory,
        "scan_{:06d}.tif",
        rotate_images(simulate_counts(AIR_COUNT * GAIN, DARK)[_CLOCKWISE_WITH_REPEAT]),
        0,
    )
    write_images(directory, "io{:06d}.tif", rotate_images([FLAT, FLAT]), 0)
    write_images(directory, "di{:06d}.tif", rotate_images([DARK]), 0)
    np.savetxt(directory / "scan_geom_original.geom", np.hstack(compute_view_vectors(np.append(DEGREES, 360) + 7)))
    np.savetxt(directory / "scan_geom_corrected.geom", np.hstack(compute_view_vectors(np.append(DEGREES, 360))))
    return directory / "scan_geom_corrected.geom"


def write_astra(directory):
    np.save(directory / "sinogram.npy", compute_line_integrals().swapaxes(0, 1))
    np.savetxt(directory / "vectors.geom", np.hstack(compute_view_vectors()), delimiter=",")
    return directory / "vectors.geom"


def write_nxtomo(directory):
    with h5py.File(directory / "frames.h5", "w") as file:
        file["data"] = [DARK, FLAT, *simulate_counts(AIR_COUNT * GAIN, DARK), 0 * FLAT, FLAT]
    with h5py.File(directory / "part.nxs", "w") as file:
        entry = file.create_group("entry1/tomo_entry")
        entry["definition"], entry["sample/rotation_angle"] = "NXtomo", np.radians([0, 0, *DEGREES, 0, 0])
        entry["instrument/detector/data"] = h5py.ExternalLink("frames.h5", "data")
        entry["instrument/detector/image_key"] = [2, 1, *[0] * VIEW_COUNT, 3, 1]
        lengths = {"detector/x_pixel_size": (PITCH * 1000, "um"), "detector/y_pixel_size": (PITCH, "mm")}
        lengths |= {
            "detector/distance": ((SOURCE_TO_DETECTOR - SOURCE_TO_AXIS) / 1000, "m"),
            "source/distance": (-SOURCE_TO_AXIS, "mm"),
        }
        for name, (value, unit) in lengths.items():
            entry.create_dataset(f"instrument/{name}", data=value).attrs["units"] = unit
    return directory / "part.nxs"


def write_dxchange(directory):
    with h5py.File(directory / "part.h5", "w") as file:
        exchange = file.create_group("exchange")
        exchange.update(
            data=simulate_counts(AIR_COUNT * GAIN, DARK), data_white=[FLAT] * 3, data_dark=[DARK], theta=DEGREES
        )
    return directory / "part.h5"


def write_plain(directory):
    (directory / "Flats").mkdir()
    write_images(
        directory, "view {}.TIF", [*simulate_counts(AIR_COUNT * GAIN, DARK), simulate_counts(AIR_COUNT * GAIN, DARK)[0]]
    )
    write_images(directory, "Flats/{}.tif", [FLAT, FLAT])
    write_images(directory, "dark_{}.tif", [DARK])
    entries = {
        "source_to_axis": SOURCE_TO_AXIS + 0.0,
        "source_to_detector": SOURCE_TO_DETECTOR,
        "pixel_size": PITCH,
        "arc": 360,
    }
    return write_header(directory / "scan.toml", entries, "# bench 2")


def write_waygate(directory, **geometry_changes):
    """The sample rotates clockwise, and [CalibValue] repeats a name of [CT]."""
    write_images(directory, "part{:05d}.tif", simulate_counts()[_CLOCKWISE_WITH_REPEAT])
    voxel_size = PITCH * SOURCE_TO_AXIS / SOURCE_TO_DETECTOR
    geometry = {
        "FDD": SOURCE_TO_DETECTOR,
        "FOD": SOURCE_TO_AXIS + 0.0,
        "VoxelSizeX": voxel_size,
        "VoxelSizeY": voxel_size,
    }
    sections = {
        "Geometry": geometry | {"cx": (COLUMN_COUNT - 1) / 2, "cy": (ROW_COUNT - 1) / 2} | geometry_changes,
        "CalibValue": {"NumberImages": 18},
        "CT": {"NumberImages": VIEW_COUNT, "RotationSector": 360.0},
        "Image": {"DimX": COLUMN_COUNT, "DimY": ROW_COUNT, "FreeRay": AIR_COUNT},
        "Detector": {"PixelsizeX": PITCH / 2},
    }
    lines = (
        line
        for section, entries in sections.items()
        for line in (f"[{section}]", *(f"{name}={value}" for name, value in entries.items()))
    )
    (directory / "part.pca").write_text("\n".join(lines) + "\n")
    return directory / "part.pca"


def write_zeiss(directory, images=None, changes=None):
    """Images are stored bottom row first. `changes` replaces streams, or removes those that are None."""
    images = simulate_counts(AIR_COUNT * GAIN) if images is None else images
    integers = {
        "NoOfImages": VIEW_COUNT,
        "ImageHeight": ROW_COUNT,
        "ImageWidth": COLUMN_COUNT,
        "DataType": 5,
        "XrayGeometry": 1,
    }
    streams = {f"ImageInfo/{name}": np.int32(value) for name, value in integers.items()}
    streams |= {f"ImageData1/Image{number}": image[::-1] for number, image in enumerate(images, 1)}
    streams |= {
        "ImageInfo/Angles": np.float32(DEGREES),
        "ImageInfo/PixelSize": np.float32(1000 * PITCH * SOURCE_TO_AXIS / SOURCE_TO_DETECTOR),
        "ImageInfo/StoRADistance": np.float32([-SOURCE_TO_AXIS] * VIEW_COUNT),
        "ImageInfo/DtoRADistance": np.float32([SOURCE_TO_DETECTOR - SOURCE_TO_AXIS] * VIEW_COUNT),
        "ReferenceData/DataType": np.int32(10),
        "ReferenceData/Image": np.float32(AIR_COUNT * GAIN)[::-1],
    }
    streams |= changes or {}
    write_ole_file(directory / "part.txrm", {name: values for name, values in streams.items() if values is not None})
    return directory / "part.txrm"


def build_heltomo_struct(sinogram_type="3d"):
    """The source rotates anticlockwise."""
    views = compute_line_integrals()[CLOCKWISE_ORDER]
    parameters = {
        "geometryType": "Cone",
        "distanceSourceOrigin": SOURCE_TO_AXIS + 0.0,
        "distanceSourceDetector": SOURCE_TO_DETECTOR + 0.0,
        "distanceUnit": "mm",
        "angles": DEGREES,
        "pixelSize": PITCH / 4,
        "pixelSizePost": PITCH,
    }
    sinogram = views.transpose(2, 0, 1) if sinogram_type == "3d" else views[:, ROW_COUNT // 2]
    return {"type": sinogram_type, "sinogram": sinogram, "parameters": parameters}


def write_heltomo(directory):
    savemat(directory / "part.mat", {"CtData": build_heltomo_struct()})
    return directory / "part.mat"


def write_nexus(directory):
    """With no NXtomo definition, and the flat and dark fields in their own files."""
    stacks = {"flat_field.h5": [FLAT] * 2, "dark_field.h5": DARK, "part.nxs": simulate_counts(AIR_COUNT * GAIN, DARK)}
    for name, stack in stacks.items():
        with h5py.File(directory / name, "w") as file:
            file["entry/detector/data"] = stack
            file["entry/detector"].attrs["NX_class"] = "NXdata"
    with h5py.File(directory / "part.nxs", "r+") as file:
        file.create_dataset("entry/instrument/stage/ss1_rot", data=DEGREES).attrs["units"] = "deg"
        file.create_dataset("entry/instrument/stage/tilt", data=1e-4 * np.sin(DEGREES)).attrs["units"] = "deg"
        file.create_dataset("entry/detector/x_pixel_size", data=PITCH / 1000).attrs["units"] = "m"
    return directory / "part.nxs"


WRITERS = {
    "nikon": write_nikon,
    "skyscan": write_skyscan,
    "fips": write_fips,
    "cwi": write_cwi,
    "astra": write_astra,
    "nxtomo": write_nxtomo,
    "dxchange": write_dxchange,
    "plain": write_plain,
}
