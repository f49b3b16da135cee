"""The Python interface. The package itself exports these names, as `sciray.read` and so on."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_type_hints

from sciray import checkpoint, solvers
from sciray.errors import UserError
from sciray.exports.dem import Dem as Dem
from sciray.formats.terrain.geotiff import MapGrid
from sciray.instruments import Instrument, Measurement, get_instrument, identify_instrument
from sciray.kernels.bridge import get_default_device
from sciray.nlos.capture import Capture as Capture
from sciray.nlos.capture import Hidden as Hidden
from sciray.nlos.capture import Wall as Wall
from sciray.options import convert_option, format_flag, reject_arguments
from sciray.provenance import Provenance, add_reference_file
from sciray.reading.inputs import InputOptions, record_read_options
from sciray.results import wrap_result
from sciray.results.protocol import Reconstruction
from sciray.saving import attach_provenance
from sciray.saving import save as save
from sciray.summary import TRAINING_FLAG_PREFIX
from sciray.terrain.descent import Descent as Descent
from sciray.xray.geometry import Geometry as Geometry
from sciray.xray.grid import Grid
from sciray.xray.grid import Volume as Volume
from sciray.xray.scan import Scan as Scan

type GridSource = Grid | MapGrid | str | Path


def read(path: str | Path, **options: Any) -> Measurement:
    """Read a scan, a capture or a descent in any known format. `options` are those of `sciray inspect`."""
    path, annotations = Path(path), get_type_hints(InputOptions)
    if unknown_names := options.keys() - annotations.keys():
        raise UserError(f"there is no option {min(unknown_names)}. `sciray inspect --help` lists them.")
    values = {name: convert_option(name, value, annotations[name]) for name, value in options.items()}
    input_options = InputOptions(**values)
    instrument = identify_instrument(path, input_options)
    instrument.reject_inapplicable_options(input_options, path)
    measurement = instrument.read_measurement(path, input_options)
    return replace(measurement, manifest=record_read_options(measurement.manifest, input_options))


def reconstruct(
    measurement: Measurement,
    method: str | None = None,
    *,
    like: GridSource | None = None,
    smoothing: float | None = None,
    steps: int | None = None,
    settings: dict[str, Any] | None = None,
    output_dir: str | Path | None = None,
) -> Reconstruction:
    """Return a `Volume` for a scan, a `Hidden` scene for a capture, or a `Dem` for a descent.

    Args:
        measurement: from `read`, or built from arrays.
        method: a name in `sciray.solvers.METHODS`. The defaults are fdk, trinlos and planetary.
        like: the grid of the volume or the DEM, or a file that has it.
        smoothing: for tv, a factor on the regulariser's weight. The default is 1.
        steps: for a method that trains, the number of steps. The default is the method's own.
        settings: for a method that trains, options of ns-train, such as {"pipeline.model.max-voxels": 10**6}.
        output_dir: for a method that trains, where to keep the run and its data. The default keeps nothing.
    """
    instrument = get_instrument(measurement)
    entry = solvers.get_method(instrument, method)
    if not entry.accepts_smoothing:
        reject_arguments(solvers.describe_smoothing_condition(entry), smoothing=smoothing)
    smoothing = convert_option("smoothing", smoothing, float | None)
    steps = convert_option("steps", steps, int | None)
    grid = instrument.resolve_grid(like)
    manifest = add_reference_file(measurement.manifest, like)
    arguments = {"method": entry.name, "like": like, "smoothing": smoothing, "steps": steps, "output_dir": output_dir}

    if entry.solve is not None:
        condition = f"with {entry.name}, which does not train"
        reject_arguments(condition, steps=steps, settings=settings or None, output_dir=output_dir)
        options = solvers.SolverOptions(grid, smoothing)
        warnings = instrument.validate_measurement(measurement)
        reconstruction, notes = entry.solve(measurement, options)
        provenance = Provenance("sciray.reconstruct", manifest, (*warnings, *notes), arguments)
        return attach_provenance(reconstruction, provenance)

    assert entry.training_name is not None
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(output_dir or temporary_directory)
        config_path = _train_method(entry.training_name, instrument, measurement, directory, steps, settings or {})
        run = checkpoint.read_run(config_path, get_default_device())
        reconstruction = wrap_result(run.result).to_reconstruction(grid, None)
    # The run's own manifest names a copy of the measurement, which may have been deleted.
    manifest = manifest.with_residuals(**run.provenance.manifest.residuals)
    provenance = replace(run.provenance.derive_for_command("sciray.reconstruct", arguments), manifest=manifest)
    return attach_provenance(reconstruction, provenance)


def load(run: str | Path, *, like: GridSource | None = None, quantity: str | None = None) -> Reconstruction:
    """Return the latest result of a run.

    Args:
        run: its directory or its config.yml.
        like: the grid of the volume or the DEM, or a file that has it.
        quantity: for a CT run, "attenuation", which is the default, or "uncertainty".
    """
    saved_run = checkpoint.read_run(Path(run), get_default_device())
    result = wrap_result(saved_run.result)
    reconstruction = result.to_reconstruction(result.instrument.resolve_grid(like), quantity)
    provenance = saved_run.provenance.derive_for_command("sciray.load", {"like": like, "quantity": quantity})
    provenance = replace(provenance, manifest=add_reference_file(provenance.manifest, like))
    return attach_provenance(reconstruction, provenance)


def _train_method(
    training_name: str,
    instrument: Instrument[Any, Any],
    measurement: Measurement,
    directory: Path,
    step_count: int | None,
    settings: Mapping[str, Any],
) -> Path:
    """Save `measurement` in `directory`, train on that copy, and return the run's config.yml."""
    from sciray.host import runs

    data_path = directory / instrument.saved_name
    save(measurement, data_path)
    read_options = instrument.get_training_options(measurement)
    values = {format_flag(name, TRAINING_FLAG_PREFIX): value for name, value in read_options.items()}
    values |= {format_flag(name.removeprefix("--")): value for name, value in settings.items()}
    return runs.train_method(training_name, data_path, directory / "runs", step_count, values)
