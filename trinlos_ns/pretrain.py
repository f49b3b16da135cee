"""Trains the network from scratch on simulated captures: `python -m trinlos_ns.pretrain --output weights.pt`."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import nn

from sciray.errors import exit_on_user_error
from sciray.files import check_overwrite, stage_files
from sciray.formats import meshes
from sciray.kernels.bridge import get_default_device
from sciray.nlos.shapes import Mesh
from trinlos_ns import losses, training_samples, weights
from trinlos_ns.muon import Muon
from trinlos_ns.network import NetworkConfig, TriplaneNetwork
from trinlos_ns.replay_buffer import ReplayBuffer
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG

_WARM_UP_STEP_COUNT = 40
_MAX_GRADIENT_NORM = 0.3
_STEPS_PER_SAVE = 200


@dataclass
class Pretrain:
    """Train TriNLOS on random scenes and acquisition setups."""

    output: Path
    """The weights file to write."""
    steps: int = 9000
    """Number of steps, over which the learning rate follows a cosine schedule."""
    meshes: Path | None = None
    """A directory of meshes to use in addition to the procedural shapes."""
    batch: int = 6
    """Batch size: one new capture, and the others from the replay buffer."""
    rate: float = 5e-3
    """Peak learning rate."""
    points: tuple[int, ...] = (32, 40, 40, 48, 48, 48, 48, 64)
    """Wall points along a side, in successive equal fractions of the steps."""
    seed: int = 0
    """Seed of the scenes and of the initial weights."""
    sizes: NetworkConfig = field(default_factory=NetworkConfig)

    @exit_on_user_error()
    def main(self) -> None:
        check_overwrite([self.output], overwrite=False)
        torch.manual_seed(self.seed)
        rng = np.random.default_rng(self.seed)
        device, config = get_default_device(), DEFAULT_SOLVER_CONFIG
        user_meshes = self._read_meshes()
        network = TriplaneNetwork(self.sizes).to(device)
        optimizers = _create_optimizers(network)
        replay_buffer = ReplayBuffer(rng)
        loss_sums: dict[str, torch.Tensor] = {}
        for step in range(1, self.steps + 1):
            progress = (step - 1) / self.steps
            decay = 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = self.rate * min(step / _WARM_UP_STEP_COUNT, 1) * decay
            point_count = self.points[int(progress * len(self.points))]
            setup = training_samples.sample_setup(rng, point_count, config.preparation)
            sample = training_samples.simulate_sample(setup, rng, user_meshes, config.preparation.preprocessing, device)
            batch = replay_buffer.sample_batch(network, sample, self.batch)
            prediction = network(batch.initial_volume, batch.geometry)
            terms = losses.compute_supervised_losses(prediction, batch.target, config.losses)
            network.zero_grad()
            torch.stack(list(terms.values())).sum().backward()
            if nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM).isfinite():
                for optimizer in optimizers:
                    optimizer.step()
                loss_sums = {name: loss_sums.get(name, 0) + term.detach() for name, term in terms.items()}
            if step % _STEPS_PER_SAVE == 0:
                means = ", ".join(f"{name} {float(total) / _STEPS_PER_SAVE:.4f}" for name, total in loss_sums.items())
                print(f"step {step}, {progress:.0%}: {means}", flush=True)
                loss_sums = {}
                self._save_weights(network)
        self._save_weights(network)

    def _read_meshes(self) -> list[Mesh]:
        paths = sorted(self.meshes.iterdir()) if self.meshes else []
        return [meshes.read_mesh(path) for path in paths if path.suffix.lower() in meshes.SUFFIXES]

    def _save_weights(self, network: TriplaneNetwork) -> None:
        with stage_files(self.output.parent) as directory:
            weights.save_network(network, directory / self.output.name)


def _create_optimizers(network: TriplaneNetwork) -> list[torch.optim.Optimizer]:
    """Return Muon for the dense matrices, and AdamW for biases, depthwise kernels and narrow layers."""

    def is_dense_matrix(parameter: nn.Parameter) -> bool:
        return parameter.ndim > 1 and min(parameter.flatten(1).shape) >= 16 and parameter.shape[1] > 1

    matrices = [parameter for parameter in network.parameters() if is_dense_matrix(parameter)]
    others = [parameter for parameter in network.parameters() if not is_dense_matrix(parameter)]
    return [Muon(matrices, weight_decay=0.05), torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True)]


if __name__ == "__main__":
    tyro.cli(Pretrain).main()
