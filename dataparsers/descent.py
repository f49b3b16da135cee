"""The DataParser of a descent."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataParserConfig
from nerfstudio.plugins.registry_dataparser import DataParserSpecification

from dataparsers.descent_dataset import DescentOutputs
from sciray.holdout import select_held_out_patches
from sciray.reading.descents import DescentOptions, read_descent
from sciray.terrain.descent import Descent


@dataclass
class DescentDataParserConfig(DescentOptions, DataParserConfig):
    """The path of the descent, and the metadata that its files do not state."""

    _target: type = field(default_factory=lambda: DescentDataParser)


class DescentDataParser(DataParser):
    """Both splits contain every frame. The evaluation split is a set of held-out patches of pixels."""

    config: DescentDataParserConfig

    @cached_property
    def _descent(self) -> Descent:
        return read_descent(self.config.data, self.config)

    def _generate_dataparser_outputs(self, split: str = "train", **kwargs: Any) -> DescentOutputs:
        held_out_mask = select_held_out_patches(self._descent.images.shape[:3])
        return DescentOutputs.from_descent(self._descent, ~held_out_mask if split == "train" else held_out_mask)


specification = DataParserSpecification(DescentDataParserConfig(), "Posed descent images, at their full bit depth.")
