!!python/object:sciray.host.trainer.ScirayTrainerConfig
_target: !!python/name:sciray.host.trainer.ScirayTrainer ''
data: null
experiment_name: scan
gradient_accumulation_steps: {}
load_checkpoint: null
load_config: null
load_dir: null
load_scheduler: true
load_step: null
log_gradients: false
logging: !!python/object:nerfstudio.configs.base_config.LoggingConfig
  local_writer: !!python/object:nerfstudio.configs.base_config.LocalWriterConfig
    _target: !!python/name:nerfstudio.utils.writer.LocalWriter ''
    enable: false
    max_log_size: 10
    stats_to_track: !!python/tuple
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Train Iter (time)
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - ETA (time)
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Test PSNR
  max_buffer_size: 20
  profiler: none
  relative_log_dir: !!python/object/apply:pathlib.PosixPath []
  steps_per_log: 10
machine: !!python/object:nerfstudio.configs.base_config.MachineConfig
  device_type: cuda
  dist_url: auto
  machine_rank: 0
  num_devices: 1
  num_machines: 1
  seed: 42
max_num_iterations: 6
method_name: xgaussian
mixed_precision: false
optimizers:
  features:
    optimizer: !!python/object:sciray.host.optimizers.FusedAdamConfig
      _target: &id001 !!python/name:torch.optim.adam.Adam ''
      betas: &id002 !!python/tuple
      - 0.9
      - 0.99
      eps: 1.0e-15
      fused: true
      lr: 0.0004
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:sciray.host.optimizers.PlannedScheduleConfig
      _target: &id003 !!python/name:sciray.host.optimizers.PlannedSchedule ''
      cool_down: true
      cosine: false
      decay: 0.3
      steps: 1
      warm_up: 10
  means:
    optimizer: !!python/object:sciray.host.optimizers.FusedAdamConfig
      _target: *id001
      betas: *id002
      eps: 1.0e-15
      fused: true
      lr: 0.02
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:sciray.host.optimizers.PlannedScheduleConfig
      _target: *id003
      cool_down: true
      cosine: false
      decay: 0.3
      steps: 1
      warm_up: 10
  quats:
    optimizer: !!python/object:sciray.host.optimizers.FusedAdamConfig
      _target: *id001
      betas: *id002
      eps: 1.0e-15
      fused: true
      lr: 0.01
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:sciray.host.optimizers.PlannedScheduleConfig
      _target: *id003
      cool_down: true
      cosine: false
      decay: 0.3
      steps: 1
      warm_up: 10
  scales:
    optimizer: !!python/object:sciray.host.optimizers.FusedAdamConfig
      _target: *id001
      betas: *id002
      eps: 1.0e-15
      fused: true
      lr: 0.01
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:sciray.host.optimizers.PlannedScheduleConfig
      _target: *id003
      cool_down: true
      cosine: false
      decay: 0.3
      steps: 1
      warm_up: 10
output_dir: !!python/object/apply:pathlib.PosixPath
- /
- stored
pipeline: !!python/object:sciray.host.pipeline.StrictPipelineConfig
  _target: !!python/name:sciray.host.pipeline.StrictPipeline ''
  datamanager: !!python/object:xgaussian_ns.config.XGaussianDataManagerConfig
    _target: !!python/name:sciray.host.xray_views.ViewDataManager ''
    camera_optimizer: null
    camera_res_scale_factor: 1.0
    collate_fn: !!python/name:nerfstudio.data.utils.nerfstudio_collate.nerfstudio_collate ''
    data: &id004 !!python/object/apply:pathlib.PosixPath
    - /
    - stored
    - scan.h5
    dataparser: !!python/object:dataparsers.xray.XrayDataParserConfig
      _target: !!python/name:dataparsers.xray.XrayDataParser ''
      air_level: null
      arc: null
      axis_column: null
      beam_row: null
      binning: null
      calibrate: true
      data: *id004
      eval_data: null
      every: 1
      images: null
      mm_per_unit: null
      pixel_size: null
      source_to_axis: null
      source_to_detector: null
      step: null
      suppress_rings: true
      train_views: null
    eval_image_indices: !!python/tuple
    - 0
    eval_num_images_to_sample_from: -1
    eval_num_rays_per_batch: 0
    eval_num_times_to_repeat_images: -1
    images_on_gpu: false
    masks_on_gpu: false
    patch_size: 1
    pixel_sampler: !!python/object:nerfstudio.data.pixel_samplers.PixelSamplerConfig
      _target: !!python/name:nerfstudio.data.pixel_samplers.PixelSampler ''
      fisheye_crop_radius: null
      ignore_mask: false
      is_equirectangular: false
      keep_full_image: false
      max_num_iterations: 100
      num_rays_per_batch: 4096
      rejection_sample_mask: true
    train_num_images_to_sample_from: -1
    train_num_rays_per_batch: 0
    train_num_times_to_repeat_images: -1
    views_per_step: 5
  model: !!python/object:xgaussian_ns.model.XGaussianModelConfig
    _target: !!python/name:xgaussian_ns.model.XGaussianModel ''
    blending: additive
    collider_params: null
    density: !!python/object:xgaussian_ns.density.DensityConfig
      first: 0.1
      last: 0.3
      least_gap: 1
      reset_at: null
      rounds: 2
      split_above: null
      threshold: null
    discrepancy: auto
    enable_collider: false
    eval_num_rays_per_chunk: 4096
    features: 16
    implementation: drjit
    loss_coefficients: {}
    max_gaussians: 150
    prompt: null
    smoothing: 1.0
    ssim_share: 0.2
    start: !!python/object:xgaussian_ns.start.StartConfig
      count: null
      fit_steps: 80
      growth_rounds: 7
      kind: tv
    steering: true
project_name: nerfstudio-project
prompt: null
relative_model_dir: !!python/object/apply:pathlib.PosixPath
- nerfstudio_models
run_dir: !!python/object/apply:pathlib.PosixPath
- /
- stored
- xgaussian
save_only_latest_checkpoint: true
start_paused: false
steps_per_eval_all_images: 25000
steps_per_eval_batch: 25
steps_per_eval_image: 100
steps_per_save: 100
timestamp: run
use_grad_scaler: false
viewer: !!python/object:nerfstudio.configs.base_config.ViewerConfig
  camera_frustum_scale: 1.0
  default_composite_depth: true
  image_format: jpeg
  jpeg_quality: 90
  make_share_url: false
  max_num_display_images: 60
  num_rays_per_chunk: 32768
  quit_on_train_completion: true
  relative_log_filename: viewer_log_filename.txt
  websocket_host: 127.0.0.1
  websocket_port: null
  websocket_port_default: 7007
vis: tensorboard
