"""Stores a tiny run of each method in tests/stored/format-N. Run it once for each new checkpoint format."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml

import sciray
from sciray import checkpoint
from sciray.cli.main import main
from sciray.host import runs, safe_config


class StoredRun(NamedTuple):
    input_name: str
    step_count: int
    model_options: dict[str, Any]


SIMULATIONS = {
    "scan.h5": "ct --views 12 --rows 20 --columns 20",
    "capture.h5": "nlos --points 24 --wall-size 0.8 --bins 160 --size 0.6 --seed 1 --photons 1e5",
    "descent": "descent --frames 5 --pixels 64 --top 1000 --lens pinhole",
}
SMALL_NETWORK = {"pretrained": False, "sizes.volume": 4, "sizes.plane": 4, "sizes.head": 8, "sizes.restormer": False}
RUNS = {
    "ghnaf": StoredRun("scan.h5", 6, {"max_voxels": 3000, "network.log2_table_size": 8}),
    "xgaussian": StoredRun("scan.h5", 6, {"max_gaussians": 150}),
    "trinlos": StoredRun("capture.h5", 500, SMALL_NETWORK),
    "planetary": StoredRun("descent", 6, {"max_cells": 64}),
}
RESULT_ARRAYS = {"ghnaf": "values", "xgaussian": "values", "trinlos": "intensity", "planetary": "heights"}


def store_runs(scratch_directory: Path, output_directory: Path) -> None:
    for name, options in SIMULATIONS.items():
        main(["simulate", *options.split(), "--output-dir", str(scratch_directory / f"raw-{name}")])
        sciray.save(sciray.read(scratch_directory / f"raw-{name}"), output_directory / name)
    for method, run in RUNS.items():
        settings = {f"pipeline.model.{key}": value for key, value in run.model_options.items()} | {"timestamp": "run"}
        if method == "trinlos":
            settings |= {f"optimizers.{group}.optimizer.lr": 0.004 for group in ("weights", "biases")}
        config_path = runs.train_method(
            method, output_directory / run.input_name, scratch_directory / "runs", run.step_count, settings
        )
        run_directory = output_directory / method
        shutil.copytree(config_path.parent / "nerfstudio_models", run_directory / "nerfstudio_models")
        (run_directory / "config.yml").write_text(anonymize_config(config_path, run.input_name, method))
        (run_directory / "expected.json").write_text(json.dumps(summarize_result(run_directory / "config.yml")) + "\n")


def summarize_result(config_path: Path) -> dict[str, Any]:
    """Return the shape, the mean and the standard deviation of a run's main array."""
    method = config_path.parent.name
    if method == "xgaussian-paper":
        # It has no volume, only views.
        result = checkpoint.read_result(config_path, torch.device("cpu"))
        values = result.render_scan(result.geometry).projections
    else:
        values = getattr(sciray.load(config_path), RESULT_ARRAYS[method.removesuffix("-paper")])
    return {"shape": list(values.shape), "mean": float(np.nanmean(values)), "spread": float(np.nanstd(values))}


def anonymize_config(path: Path, input_name: str, method: str) -> str:
    """Return the config as if the run had been made in /stored."""
    config = safe_config.read_config(path)
    config.output_dir, config.run_dir = Path("/stored"), Path("/stored", method)
    config.pipeline.datamanager.map_paths(lambda _: Path("/stored", input_name))
    return yaml.dump(config)


if __name__ == "__main__":
    # Provenance records absolute paths. In a temporary directory, those say nothing about the checkout.
    with tempfile.TemporaryDirectory() as scratch:
        store_runs(Path(scratch), Path(scratch, "stored"))
        destination = Path(__file__).parents[1] / f"tests/stored/format-{checkpoint.FORMAT_VERSION}"
        shutil.copytree(Path(scratch, "stored"), destination)
