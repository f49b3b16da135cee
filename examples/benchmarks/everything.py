"""Times every feature through the interface that users call, on simulated inputs.

python examples/benchmarks/everything.py [--parts ct nlos terrain kernels start-up huge] [--sizes 1x 10x paper]
"""

import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import Literal

import features
import huge
import kernels
import scenes
import tyro
from common import print_machine
from table import Table

Part = Literal["ct", "nlos", "terrain", "kernels", "start-up", "huge"]


def main(
    parts: tuple[Part, ...] = ("ct", "nlos", "terrain", "kernels", "start-up"),
    sizes: tuple[scenes.Size, ...] = ("1x", "10x"),
    headlines: bool = False,
    rtk_python: Path | None = None,
    ytal_python: Path | None = None,
    inputs: Path | None = None,
) -> None:
    """Args:
    parts: The tables to make. `huge` writes 8 GB to the temporary directory.
    sizes: Sizes of the inputs: the usual one, ten times as much data, and that of the method's paper.
    headlines: Only training and rendering, which need neither ITK nor GDAL.
    rtk_python: A Python that has itk-rtk, to compare FDK with.
    ytal_python: A Python that has y-tal, to compare f-k migration with.
    inputs: A directory in which to cache the simulated inputs.
    """
    print_machine()
    instruments = {
        "ct": (scenes.create_ct_scene, partial(features.benchmark_ct, rtk_python=rtk_python)),
        "nlos": (scenes.create_nlos_scene, partial(features.benchmark_nlos, ytal_python=ytal_python)),
        "terrain": (scenes.create_terrain_scene, features.benchmark_terrain),
    }
    failed_parts = []
    for part in parts:
        try:
            with tempfile.TemporaryDirectory() as temporary_directory:
                directory = Path(temporary_directory)
                if part in instruments:
                    create_scene, benchmark_scene = instruments[part]
                    for size in sizes:
                        scene = create_scene(inputs or directory, size)
                        benchmark_scene(Table(scene.title, directory / size, headlines_only=headlines), scene)
                elif part == "huge":
                    huge.benchmark_large_data(directory)
                elif part == "kernels":
                    kernels.benchmark_kernels()
                else:
                    features.benchmark_startup()
        except (Exception, SystemExit):
            # The parts are independent, so one failure must not hide the results of the others.
            traceback.print_exc()
            failed_parts.append(part)
    if failed_parts:
        raise SystemExit(f"These parts failed: {', '.join(failed_parts)}.")


if __name__ == "__main__":
    tyro.cli(main)
