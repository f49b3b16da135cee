"""Files of network weights, and reconstruction with the pretrained ones that ship with the package."""

from dataclasses import asdict
from pathlib import Path

import torch

from sciray.nlos.capture import Capture, Hidden
from sciray.nlos.preparation import prepare_capture
from trinlos_ns.inference import predict_scene
from trinlos_ns.network import NetworkConfig, TriplaneNetwork
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG, TrinlosSolverConfig

SHIPPED_PATH = Path(__file__).with_name("weights.pt")


def save_network(network: TriplaneNetwork, path: Path) -> None:
    state = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    torch.save({"sizes": asdict(network.config), "weights": state}, path)


def load_network(path: Path = SHIPPED_PATH) -> TriplaneNetwork:
    contents = torch.load(path, weights_only=True)
    network = TriplaneNetwork(NetworkConfig(**contents["sizes"]))
    network.load_state_dict(contents["weights"])
    return network


def reconstruct(
    capture: Capture,
    device: torch.device,
    network: TriplaneNetwork | None = None,
    config: TrinlosSolverConfig = DEFAULT_SOLVER_CONFIG,
) -> tuple[Hidden, tuple[str, ...]]:
    """Return the hidden scene and the notes on its capture. `network` defaults to the shipped one.

    This is the entry point "trinlos" of the group "sciray.solvers".
    """
    prepared = prepare_capture(capture, config.preparation, device)
    network = (network or load_network()).to(device)
    return predict_scene(network, prepared, config.inference), prepared.capture.notes
