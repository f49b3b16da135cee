"""Runs Nerfstudio's commands in the test process, because each takes many seconds to import."""

import importlib
import signal
import sys
from unittest import mock

import tyro

from sciray.cli.main import main
from sciray.formats.volumes import read_volume
from sciray.image_metrics import compute_psnr
from sciray.reading.scans import read_scan

SMALL_GHNAF_OPTIONS = ("--pipeline.model.discrepancy", "off", "--pipeline.model.max-voxels", "100000")
SMALL_XGAUSSIAN_OPTIONS = (
    *("--pipeline.model.discrepancy", "off"),
    *("--pipeline.model.max-gaussians", "4000"),
    *("--pipeline.model.start.fit-steps", "40"),
)
SMALL_PLANETARY_PAPER_OPTIONS = (
    *("--pipeline.model.layers", "4", "--pipeline.model.width", "16", "--pipeline.model.samples", "8", "8"),
    *("--pipeline.model.max-cells", "64", "--pipeline.datamanager.train-num-rays-per-batch", "64"),
    *("--pipeline.datamanager.eval-num-rays-per-batch", "64"),
)


def run_nerfstudio_script(script, *arguments):
    """Call the entry point of the module `nerfstudio.scripts.<script>`."""
    module = importlib.import_module(f"nerfstudio.scripts.{script}")
    with mock.patch.object(sys, "argv", [script, *map(str, arguments)]):
        module.entrypoint()


def interrupt_at_step(step):
    """Return a context manager in which training receives SIGINT during `step`."""
    from sciray.host.trainer import ScirayTrainer

    train_iteration = ScirayTrainer.train_iteration

    def train_with_interrupt(trainer, current_step):
        if current_step == step:
            signal.raise_signal(signal.SIGINT)
        return train_iteration(trainer, current_step)

    return mock.patch.object(ScirayTrainer, "train_iteration", train_with_interrupt)


def resume_run(method, config_path, *options):
    run_nerfstudio_script("train", method, "--load-config", config_path, *options)


def train_method(method, data, output_dir, *options):
    """Run ns-train, and return the run's config.yml. Only the parser of `method` is built, which is faster."""
    from nerfstudio.configs.method_configs import all_methods
    from nerfstudio.scripts import train

    default = all_methods[method]
    arguments = ["--data", data, "--output-dir", output_dir, "--vis", "tensorboard", "--timestamp", "run", *options]
    config = tyro.cli(tyro.conf.FlagConversionOff[type(default)], default=default, args=list(map(str, arguments)))
    train.main(config)
    return config.get_base_dir() / "config.yml"


def run_sciray(*arguments):
    main([str(argument) for argument in arguments])


def export_run(kind, config_path, output_directory, *options):
    """Run `sciray export <kind>`, and return `output_directory`."""
    run_sciray("export", kind, "--load-config", config_path, "--output-dir", output_directory, *options)
    return output_directory


def compute_novel_view_psnr(config_path, reference_scan_path, output_directory):
    """Return the PSNR of the run's exported projections, at the geometry of the reference scan."""
    rendered = read_scan(export_run("projections", config_path, output_directory, "--like", reference_scan_path))
    return compute_psnr(rendered.projections, read_scan(reference_scan_path).projections)


def compute_volume_psnr(config_path, scan_directory, output_directory):
    """Return the PSNR of the run's exported volume against the truth.mha in `scan_directory`."""
    truth_path = scan_directory / "truth.mha"
    export_run("volume", config_path, output_directory, "--like", truth_path, "--format", "mha")
    return compute_psnr(read_volume(output_directory / "volume.mha").values, read_volume(truth_path).values)
