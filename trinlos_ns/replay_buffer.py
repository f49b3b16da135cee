"""Batches of one new sample and several replayed ones, since the initial volume costs more than the network."""

from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from sciray.kernels.bridge import upload_async
from sciray.nlos.surfels import GroundTruth
from trinlos_ns.network import TriplaneNetwork, encode_geometry
from trinlos_ns.training_samples import MEDIUM_SLICE_COUNT, TrainingSample

_CAPACITY_BYTES = 2**30


class EncodedSample(NamedTuple):
    """The network's inputs and target, for one sample or with a leading batch axis."""

    initial_volume: Tensor
    geometry: Tensor
    target: GroundTruth


class ReplayBuffer:
    """Keeps the initial volumes of the most recent samples, in half precision."""

    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self.entries: list[EncodedSample] = []

    def add_sample(self, network: TriplaneNetwork, sample: TrainingSample) -> EncodedSample:
        """Store the encoded `sample`, and return it in full precision and with its gradient."""
        volume = network.physics(sample.capture, sample.slices)
        geometry = upload_async(encode_geometry(sample.capture, sample.slices), volume)
        encoded = EncodedSample(volume, geometry, sample.target)
        stored_volume = volume.detach().half()
        self.entries.append(encoded._replace(initial_volume=stored_volume))
        capacity = max(_CAPACITY_BYTES // stored_volume.nbytes, 1)
        del self.entries[:-capacity]
        return encoded

    def sample_batch(self, network: TriplaneNetwork, sample: TrainingSample, batch_size: int) -> EncodedSample:
        """Return `sample` and stored samples of the same shape, each flipped and transposed at random.

        Only `sample` has a gradient with respect to the stem and the ELCT.
        """
        new_entry = self.add_sample(network, sample)
        # A batch of deep volumes is smaller, so that it has about the same number of voxels.
        batch_size = min(batch_size, max(batch_size * MEDIUM_SLICE_COUNT // sample.slices.count, 2))
        candidates = [entry for entry in self.entries if entry.initial_volume.shape == new_entry.initial_volume.shape]
        indices = self.rng.integers(len(candidates), size=min(batch_size, len(candidates)) - 1)
        entries = [self._augment_sample(entry) for entry in (new_entry, *(candidates[index] for index in indices))]
        targets = [entry.target for entry in entries]
        return EncodedSample(
            torch.stack([entry.initial_volume for entry in entries]),
            torch.stack([entry.geometry for entry in entries]),
            GroundTruth._make(torch.stack(images) for images in zip(*targets, strict=True)),
        )

    def _augment_sample(self, entry: EncodedSample) -> EncodedSample:
        rows, columns = entry.initial_volume.shape[-2:]
        flipped_dims = [dim for dim in (-2, -1) if self.rng.random() < 0.5]
        is_transposed = rows == columns and self.rng.random() < 0.5

        def transform_image(image: Tensor) -> Tensor:
            return (image.mT if is_transposed else image).flip(flipped_dims)

        target = GroundTruth._make(map(transform_image, entry.target))
        return EncodedSample(transform_image(entry.initial_volume.float()), entry.geometry, target)
