"""From format 3, which release 0.1.0 wrote, to format 4."""

from sciray.migration.table import Migration, State, rename_key_segments, rename_keys

_SCAN_READ_OPTIONS = {"allow_mismatch": True, "exclude_views": (), "normalize_flux": False}
"""These runs were trained on all their views, unchecked and at one flux level."""

_XRAY_SPEC_FIELDS = {
    "scale": "reference_attenuation",
    "full": "intensity_scale",
    "pixel": "pixel_size",
    "budget": "max_gaussian_count",
}
_TRINLOS_MODULES = {
    "first": "first_conv",
    "second": "second_conv",
    "enter": "input_conv",
    "leave": "output_conv",
    "attend": "qkv_projection",
    "gate": "gate_projection",
    "after_attention": "attention_output",
    "after_gate": "feedforward_output",
    "before": "encoder",
    "coarse": "bottleneck",
    "after": "decoder",
    "down": "downsample",
    "up": "upsample",
    "queries": "query_projection",
    "answers": "key_value_projection",
    "merge": "output_projection",
    "fall_off": "falloff_exponent",
    "gate_depth": "log_gate_depth",
    "gate_power": "gate_exponent",
    "local": "local_encoder",
    "wide": "global_encoder",
    "lifted": "lift_projection",
    "codes": "position_encodings",
    "rig": "geometry_embedding",
    "exchanges": "cross_attentions",
    "fuse": "fusion_blocks",
    "surface": "surface_head",
    "intensity": "intensity_head",
    "depth": "depth_head",
}
_TERRAIN_SOLVER_FIELDS = {
    "cells": "final_cell_count",
    "corrections": "pose_corrections",
    "anchors": "control_points",
    "before_momentum": "previous_heights",
}
_PLANETARY_PAPER_MODULES = {
    "branches": "scene",
    "radiance": "radiance_field",
    "height": "height_field",
    "light": "lighting_mlp",
    "colour": "albedo_mlp",
    "grid": "hash_grid",
    "soil": "normalized_hapke_parameters",
    "log_constants": "log_density_constants",
}


def _migrate_xray_state(state: State) -> State:
    """ghnaf's voxels, spec and network move from its renderer into its Field."""
    state = rename_key_segments(state, {"field": "network", "renderer": "field", "lattice": "voxels"}, "renderer.")
    state = rename_keys(state, {"field.pull": "field.gradient_norm_sums"})
    spec = rename_keys(state["field._extra_state"], _XRAY_SPEC_FIELDS)
    # The regularisation weight is computed at every start.
    del spec["strength"]
    return state | {"field._extra_state": spec}


def _migrate_trinlos_state(state: State) -> State:
    """The hidden scene moves from a record in the Field's spec into its buffers."""
    state = rename_key_segments(state, _TRINLOS_MODULES, "field.network.")
    scene = state["field._extra_state"]["hidden"]
    depth = scene["depth"]["array"]
    return state | {
        "field._extra_state": {"wall": scene["wall"], "slices": scene["slices"]},
        "field.intensity": scene["intensity"]["array"],
        "field.volume": scene["volume"]["array"],
        "field.depth": depth.nan_to_num(0),
        "field.has_depth": depth.isfinite(),
    }


def _migrate_terrain_state(state: State) -> State:
    """The terrain moves from a record in the Field's spec into its buffers, and the solver's state into the Model."""
    state = rename_key_segments(state, _PLANETARY_PAPER_MODULES, "branches.")
    solver_state = rename_keys(state["field._extra_state"], _TERRAIN_SOLVER_FIELDS)
    terrain = solver_state.pop("terrain")
    grid, photometry = terrain["height_map"]["grid"], terrain["photometry"]
    buffers = {
        "heights": terrain["height_map"]["heights"],
        **{name: terrain[name] for name in ("albedo", "view_counts", "uncertainty")},
        **{name: photometry[name] for name in ("gains", "hapke_parameters")},
    }
    state |= {f"field.{name}": tensor for name, tensor in buffers.items() if tensor is not None}
    state["field._extra_state"] = {
        "grid": grid,
        **{name: terrain[name] for name in ("site", "sun", "white_level")},
        "channel_count": len(terrain["albedo"]),
        "frame_count": len(photometry["gains"]),
        "has_uncertainty": terrain["uncertainty"] is not None,
        "has_hapke_parameters": photometry["hapke_parameters"] is not None,
    }
    is_paper_method = "scene._extra_state" in state
    if not is_paper_method:
        return state | {"_extra_state": solver_state}
    scene_spec = rename_keys(state["scene._extra_state"], {"low": "min_z", "high": "max_z", "points": "mvs_points"})
    scene_spec["grid"] = grid | {"cell_count": solver_state["final_cell_count"]}
    return state | {"scene._extra_state": scene_spec}


FORMAT_3_TO_4 = Migration(
    class_paths={
        "ghnaf_ns.field.GhnafFieldConfig": "ghnaf_ns.network.GhnafNetworkConfig",
        "ghnaf_ns.lattice.LatticeConfig": "ghnaf_ns.options.VoxelRendererConfig",
        "ghnaf_ns.rays.RayConfig": "ghnaf_ns.options.RayRendererConfig",
        "sciray.host.descent_data.DescentDataManager": "planetary_ns.datamanager.DescentDataManager",
        "sciray.host.optimizers.PlannedSchedule": "sciray.host.optimizers.DecayScheduler",
        "sciray.host.optimizers.PlannedScheduleConfig": "sciray.host.optimizers.DecaySchedulerConfig",
        "sciray.host.pipeline.StrictPipeline": "sciray.host.pipeline.ScirayPipeline",
        "sciray.host.pipeline.StrictPipelineConfig": "sciray.host.pipeline.ScirayPipelineConfig",
        "sciray.host.transient_data.TransientDataManager": "trinlos_ns.datamanager.TransientDataManager",
        "sciray.host.xray_rays.RayDataManager": "ghnaf_ns.datamanager.RayDataManager",
        "sciray.host.xray_views.ViewDataManager": "xgaussian_ns.datamanager.ViewDataManager",
        "sciray.xray.solver.ProjectedMomentum": "sciray.xray.pwls.ProjectedMomentum",
        "trinlos_ns.network.Sizes": "trinlos_ns.network.NetworkConfig",
        "xgaussian_ns.density.DensityConfig": "xgaussian_ns.densification.DensificationConfig",
        "xgaussian_ns.start.StartConfig": "xgaussian_ns.options.InitializationConfig",
    },
    config_keys={"sciray.host.optimizers.PlannedScheduleConfig": {"steps": "step_count"}},
    config_defaults={
        "dataparsers.cbct.CbctDataParserConfig": _SCAN_READ_OPTIONS,
        "dataparsers.xray.XrayDataParserConfig": _SCAN_READ_OPTIONS,
    },
    record_names={
        "blended_gaussians": "composited_gaussians",
        "chart": "ground_grid",
        "ground": "height_map",
        "lattices": "voxel_field",
        "points": "ground_points",
    },
    record_fields={
        "blended_gaussians": {"shapes": "ellipsoids"},
        "chart": {"centre": "center", "knee": "warp_radius", "cells": "cell_count"},
        "gaussians": {"shapes": "ellipsoids"},
        "ground": {"chart": "grid"},
        "photometry": {"soil": "hapke_parameters"},
        "terrain": {"ground": "height_map", "views": "view_counts", "white": "white_level"},
    },
    model_states={
        "xray_result": _migrate_xray_state,
        "hidden": _migrate_trinlos_state,
        "terrain": _migrate_terrain_state,
    },
)
