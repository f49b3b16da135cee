"""The DataParser for one transient capture, or for a tree of directories that each hold a capture and its truth."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataParserConfig
from nerfstudio.plugins.registry_dataparser import DataParserSpecification

from dataparsers.transient_dataset import Example, TransientOutputs
from sciray.errors import UserError
from sciray.formats.nlos import hidden_scene
from sciray.formats.nlos.options import CaptureOptions
from sciray.reading.captures import find_captures, read_capture

_MAX_HELD_OUT_COUNT = 8


@dataclass
class TransientDataParserConfig(CaptureOptions, DataParserConfig):
    """The location of the captures, and the geometry that their files lack."""

    _target: type = field(default_factory=lambda: TransientDataParser)


class TransientDataParser(DataParser):
    """Holds out the last tenth of a supervised data set. A single capture is in both splits."""

    config: TransientDataParserConfig

    def _generate_dataparser_outputs(self, split: str = "train", **kwargs: Any) -> TransientOutputs:
        path = self.config.data
        path.stat()  # A missing path raises here, with the operating system's message.
        directories = [] if find_captures(path) else hidden_scene.find_truth_directories(path)
        if len(directories) == 1:
            raise UserError(
                f"supervised training needs at least two captures, but {path} holds one. "
                f"To adapt to it, give {directories[0]}."
            )
        if directories:
            held_out_count = min(len(directories) // 10 + 1, _MAX_HELD_OUT_COUNT)
            directories = directories[:-held_out_count] if split == "train" else directories[-held_out_count:]
            examples = [Example(directory, self.config, has_truth=True) for directory in directories]
        else:
            examples = [self._single_example]
        return TransientOutputs.from_examples(examples, examples[0].load_capture().wall)

    @cached_property
    def _single_example(self) -> Example:
        capture = read_capture(self.config.data, self.config)
        return Example(self.config.data, self.config, has_truth=False, capture=capture)


specification = DataParserSpecification(TransientDataParserConfig(), "Transient captures from a relay wall.")
