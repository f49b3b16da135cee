"""The HTML report of a training run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sciray import checkpoint
from sciray.host.runs import open_run
from sciray.host.scope import suppress_nerfstudio_warnings
from sciray.host.settings import get_visible_values, select_names
from sciray.visualization.figures import plot_curves
from sciray.visualization.report import Section, render_page

_REPORTED_SETTINGS = ("pipeline.*", "machine.seed")


@torch.no_grad()
@suppress_nerfstudio_warnings()
def create_report(config_path: Path) -> str:
    """Return the report of the run whose config.yml or directory is `config_path`, as one HTML page."""
    config, pipeline, checkpoint_path = open_run(config_path)
    saved = checkpoint.load_checkpoint(checkpoint_path)
    data_section, *result_sections = pipeline.model.create_visualizer(pipeline.datamanager).create_sections()
    progress = f"{saved['step'] + 1} of {config.max_num_iterations} planned steps."
    sections = [
        replace(data_section, metadata={"data": str(config.pipeline.datamanager.data), **data_section.metadata}),
        *result_sections,
        Section("Convergence", f"{progress} {pipeline.model.psnr_description}", [_plot_history(saved)]),
        Section("Input files", notes=pipeline.describe_inputs()),
        Section("Versions at training", metadata=saved["sciray"]["versions"]),
        Section("Settings", metadata=_format_settings(config), is_collapsed=True),
    ]
    sections = [replace(section, notes=list(map(config.pipeline.name_flags, section.notes))) for section in sections]
    return render_page(f"{config.method_name}: {config.experiment_name}", sections)


def _plot_history(saved: dict[str, Any]) -> bytes:
    history = saved["sciray"]["history"]
    curves = {name: tuple(zip(*scores, strict=True)) for name, scores in history.items() if scores}
    return plot_curves(curves, "Step", "PSNR, dB")


def _format_settings(config: Any) -> dict[str, str]:
    values = get_visible_values(config)
    return {name: str(values[name]) for name in select_names(values, _REPORTED_SETTINGS) if values[name] is not None}
