"""The images of a directory by their role, with the manifest that is built while they are sorted."""

from dataclasses import dataclass, field, replace

import numpy as np

from sciray.formats.ct import series, stacks
from sciray.formats.ct.field_roles import ROLE_NAMES
from sciray.formats.ct.image_groups import ImageGroup
from sciray.formats.ct.stacks import ImageSource
from sciray.manifest import Manifest
from sciray.xray.frame_content import FieldRole
from sciray.xray.raw_scan import Frames, concatenate_frames, select_frames


@dataclass
class SortedImages:
    projections: ImageGroup
    view_indices: range
    """Indices into `projections`, whose first and last images may be flat or dark fields."""
    fields: dict[FieldRole, list[Frames]] = field(default_factory=lambda: {role: [] for role in ROLE_NAMES})
    used_sources: set[ImageSource] = field(default_factory=set)
    manifest: Manifest = field(default_factory=Manifest)
    notes: tuple[str, ...] = ()

    @property
    def frames(self) -> Frames:
        return select_frames(self.projections.stack.frames, np.array(self.view_indices))

    def join_fields(self, role: FieldRole) -> Frames:
        return concatenate_frames(self.fields[role])

    def record_sources(self, role_name: str, sources: list[ImageSource]) -> None:
        self.used_sources.update(sources)
        self.manifest = self.manifest.with_used_files(role_name, (source.path for source in sources))

    def add_fields(self, role: FieldRole, group: ImageGroup) -> None:
        self.fields[role].append(group.stack.frames)
        self.record_sources(ROLE_NAMES[role], group.sources)

    def skip_group(self, reason: str, group: ImageGroup) -> None:
        self.manifest = self.manifest.with_unused_files(reason, map(str, group.sources))

    def build_manifest(self) -> Manifest:
        """Return the manifest, with the arrays that were not read from the .npz files that were."""
        archives = sorted({source.path for source in self.used_sources if source.member is not None})
        members = [ImageSource(path, name) for path in archives for name in stacks.read_member_shapes(path)]
        unused = [str(source) for source in members if source not in self.used_sources]
        # A .npy of angles was skipped as an image before it was read.
        used = set(map(str, self.used_sources))
        skipped = {
            reason: tuple(sorted(set(paths) - used, key=series.compute_natural_key))
            for reason, paths in self.manifest.unused_files.items()
        }
        manifest = replace(self.manifest, unused_files={reason: paths for reason, paths in skipped.items() if paths})
        return manifest.with_unused_files("an array with no known role", unused)
