"""The Nerfstudio Model of TriNLOS."""

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor, nn
from tyro.conf import Suppress

from sciray import distributed
from sciray.errors import UserError
from sciray.host.lazy_module import require_initialized
from sciray.host.model import ScirayModel, ScirayModelConfig
from sciray.nlos import metrics
from sciray.nlos.capture import FWHM_PER_SIGMA, METERS_PER_PICOSECOND, Array, Capture, Hidden, Slices
from sciray.nlos.preparation import PreparedCapture, prepare_capture
from sciray.nlos.surfels import GroundTruth
from sciray.visualization.nlos import NlosVisualizer
from trinlos_ns import inference, losses, weights
from trinlos_ns.batches import load_sample
from trinlos_ns.data_consistency import DataConsistency
from trinlos_ns.datamanager import Adaptation, TransientDataManager, TransientDataSpec
from trinlos_ns.field import TriplaneField, TriplaneSpec
from trinlos_ns.network import NetworkConfig, Prediction
from trinlos_ns.panel import NlosPanel
from trinlos_ns.rendering import render_rays
from trinlos_ns.replay_buffer import ReplayBuffer
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG, TrinlosSolverConfig
from trinlos_ns.training_samples import TrainingSample, estimate_setup

logger = logging.getLogger(__name__)


@dataclass
class TrinlosModelConfig(ScirayModelConfig):
    """The TriNLOS network and its losses."""

    _target: type = field(default_factory=lambda: TrinlosModel)
    sizes: NetworkConfig = field(default_factory=NetworkConfig)
    pretrained: bool = True
    """Start from the shipped weights, which need the default sizes."""
    batch: int = 2
    """Batch size: one new capture, and the others from the replay buffer."""
    agreement: float = 2.0
    """Weight of the data-consistency loss against the measured transients, when adapting to one capture."""
    solver: Suppress[TrinlosSolverConfig] = DEFAULT_SOLVER_CONFIG

    def check_values(self) -> None:
        if self.batch < 1:
            raise UserError(f"`batch` must be positive, not {self.batch}.")
        if not self.agreement >= 0:
            raise UserError(f"`agreement` must be 0 or positive, not {self.agreement}.")


class _TrainingState(NamedTuple):
    reference: PreparedCapture
    """The capture whose scene the Field holds."""
    replay_buffer: ReplayBuffer
    forward_model: DataConsistency | None
    """None in supervised training."""


class TrinlosModel(ScirayModel[TrainingSample, Hidden, TransientDataSpec, TransientDataManager]):
    """Fine-tunes the network, in one of two modes.

    With one capture, it minimises the supervised losses on simulations of that capture's setup, plus the
    data-consistency loss. With a directory of captures with ground truth, it minimises the supervised losses on
    those, and its result is the scene of the first held-out capture.
    """

    config: TrinlosModelConfig
    export_names = ("depth", "volume")
    panel_type = NlosPanel
    psnr_description = (
        "Both curves compare intensity images with their ground truth. The scenes are simulated if the run adapts to "
        "one capture."
    )
    is_transferable = True

    def populate_modules(self) -> None:
        self.field = TriplaneField(self.config.sizes)
        self._training_state: _TrainingState | None = None
        self._is_scene_stale = False

    @property
    def training_state(self) -> _TrainingState:
        return require_initialized(self._training_state, "training_state")

    def initialize_scene(self, datamanager: TransientDataManager) -> None:
        if self.config.pretrained:
            shipped = weights.load_network()
            if shipped.config != self.config.sizes:
                raise UserError(
                    f"the shipped weights need the default `sizes`, not {self.config.sizes}. Add `pretrained=False`."
                )
            self.field.network.load_state_dict(shipped.state_dict())
        reference = datamanager.prepare_reference_capture(self.config.solver.preparation)
        self.field.allocate_state(TriplaneSpec(reference.capture.wall, reference.slices))

    def derive_data_spec(self, datamanager: TransientDataManager) -> TransientDataSpec:
        preparation = self.config.solver.preparation
        if datamanager.is_supervised:
            return TransientDataSpec(preparation, adaptation=None)
        reference = datamanager.prepare_reference_capture(preparation)
        if not reference.layers:
            self.report_notes(reference.capture.notes)
            raise UserError(
                f"{datamanager.reference_example.path} has no signal above its noise, so there is nothing to adapt to."
            )
        forward_model, _ = self._calibrate_forward_model(reference)
        return TransientDataSpec(preparation, Adaptation(forward_model, estimate_setup(forward_model)))

    def prepare_training(self, datamanager: TransientDataManager) -> None:
        reference = datamanager.prepare_reference_capture(self.config.solver.preparation)
        adaptation = datamanager.spec.adaptation
        replay_buffer = ReplayBuffer(np.random.default_rng(distributed.get_batch_index(self.step)))
        forward_model = None if adaptation is None else adaptation.forward_model
        self._training_state = _TrainingState(reference, replay_buffer, forward_model)
        self._is_scene_stale = True
        self.report_notes(reference.capture.notes)
        if adaptation is None:
            logger.info(
                "Training on %d captures with ground truth; %d more are held out.",
                len(datamanager.training_examples),
                len(datamanager.held_out_examples),
            )
        else:
            detector = adaptation.setup.detector
            logger.info(
                "Adapting to a setup with about %.0f ps of jitter and %.1g photons.",
                FWHM_PER_SIGMA * detector.jitter / METERS_PER_PICOSECOND,
                detector.photon_count,
            )

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return the parameters with weight decay as "weights", and all others, the physics too, as "biases"."""
        groups: dict[str, list[nn.Parameter]] = {"weights": [], "biases": []}
        for name, parameter in self.field.network.named_parameters():
            has_decay = parameter.ndim > 1 and not name.startswith("physics")
            groups["weights" if has_decay else "biases"].append(parameter)
        return groups

    def get_outputs(self, sample: TrainingSample, /) -> dict[str, Any]:
        if not self.training:
            target = GroundTruth._make(image[None] for image in sample.target)
            return {"prediction": self._predict_surface(sample.capture, sample.slices), "target": target}
        self._is_scene_stale = True
        batch = self.training_state.replay_buffer.sample_batch(self.field.network, sample, self.config.batch)
        return {"prediction": self.field.network(batch.initial_volume, batch.geometry), "target": batch.target}

    def get_metrics_dict(self, outputs: dict[str, Any], batch: Any) -> dict[str, Tensor]:
        residuals = outputs["prediction"].intensity.detach() - outputs["target"].intensity
        return {"psnr": -10 * residuals.square().mean().log10()}

    def get_loss_dict(self, outputs: dict[str, Any], batch: Any, metrics_dict: Any = None) -> dict[str, Tensor]:
        terms = losses.compute_supervised_losses(outputs["prediction"], outputs["target"], self.config.solver.losses)
        if self.config.sizes.published:
            del terms["intensity_l2"]
        forward_model = self.training_state.forward_model if self.training else None
        if forward_model is not None and self.config.agreement:
            prediction = self._predict_surface(forward_model.capture, forward_model.slices)
            correlation = forward_model.compute_correlation(forward_model.render_transients(prediction))
            terms["data_consistency"] = self.config.agreement * (1 - correlation)
        return terms

    def get_result(self) -> Hidden:
        self._refresh_scene()
        return self.field.to_hidden()

    def create_visualizer(self, datamanager: TransientDataManager) -> NlosVisualizer:
        reference = datamanager.prepare_reference_capture(self.config.solver.preparation)

        def predict_counts() -> Array:
            forward_model, prediction = self._calibrate_forward_model(reference)
            return forward_model.predict_counts(prediction).cpu().numpy()

        capture = datamanager.reference_example.load_capture()
        return NlosVisualizer(self.get_result(), capture, reference.main_capture, predict_counts, self.device)

    @torch.no_grad()
    def get_outputs_for_camera_ray_bundle(self, camera_ray_bundle: RayBundle) -> dict[str, Tensor]:
        self._refresh_scene()
        return render_rays(self.field, camera_ray_bundle.to(self.device))

    @torch.no_grad()
    def get_image_metrics_and_images(
        self, outputs: dict[str, Tensor], batch: dict[str, Any]
    ) -> tuple[dict[str, float], dict[str, Tensor]]:
        """Score a capture against its ground truth, or else by the correlation with its measured transients."""
        example, solver = batch["example"], self.config.solver
        prepared = prepare_capture(example.load_capture(), solver.preparation, self.device)
        scene = inference.predict_scene(self.field.network, prepared, solver.inference)
        if example.has_truth:
            truth = load_sample(example, solver.preparation, self.device).truth
            true_depth = truth.depth.where(truth.foreground >= 0.5, torch.nan)
            scores = metrics.compute_metrics(scene, truth.intensity.cpu().numpy(), true_depth.cpu().numpy())
        else:
            forward_model, prediction = self._calibrate_forward_model(prepared)
            correlation = forward_model.compute_correlation(forward_model.render_transients(prediction))
            scores = {"correlation": float(correlation)}
        return scores, {"intensity": torch.as_tensor(scene.intensity)[..., None].expand(-1, -1, 3)}

    def _refresh_scene(self) -> None:
        """Update the Field's scene if the weights have changed. Doing so at every step would slow the training."""
        if self._is_scene_stale:
            self.field.update_scene(self.training_state.reference, self.config.solver.inference)
            self._is_scene_stale = False

    def _predict_surface(self, capture: Capture, slices: Slices) -> Prediction:
        return inference.predict_surface(self.field.network, capture, slices, self.config.solver.inference)

    @torch.no_grad()
    def _calibrate_forward_model(self, prepared: PreparedCapture) -> tuple[DataConsistency, Prediction]:
        """Return the forward model of the main slices, and the current prediction on which it is calibrated."""
        capture, slices = prepared.main_capture, prepared.slices
        prediction = self._predict_surface(capture, slices)
        forward_model = DataConsistency(capture, slices, self.device, self.config.solver.data_consistency)
        return forward_model.calibrate_forward_model(prediction), prediction
