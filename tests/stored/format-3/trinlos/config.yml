!!python/object:sciray.host.trainer.ScirayTrainerConfig
_target: !!python/name:sciray.host.trainer.ScirayTrainer ''
data: null
experiment_name: format-3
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
max_num_iterations: 500
method_name: trinlos
mixed_precision: false
optimizers:
  biases:
    optimizer: !!python/object:sciray.host.optimizers.FusedAdamConfig
      _target: &id001 !!python/name:torch.optim.adamw.AdamW ''
      betas: &id002 !!python/tuple
      - 0.9
      - 0.99
      eps: 1.0e-08
      fused: true
      lr: 0.004
      max_norm: 0.3
      weight_decay: 0.0
    scheduler: !!python/object:sciray.host.optimizers.PlannedScheduleConfig
      _target: &id003 !!python/name:sciray.host.optimizers.PlannedSchedule ''
      cool_down: false
      cosine: true
      decay: 0.01
      steps: 1
      warm_up: 10
  weights:
    optimizer: !!python/object:sciray.host.optimizers.FusedAdamConfig
      _target: *id001
      betas: *id002
      eps: 1.0e-08
      fused: true
      lr: 0.004
      max_norm: 0.3
      weight_decay: 0.0001
    scheduler: !!python/object:sciray.host.optimizers.PlannedScheduleConfig
      _target: *id003
      cool_down: false
      cosine: true
      decay: 0.01
      steps: 1
      warm_up: 10
output_dir: !!python/object/apply:pathlib.PosixPath
- /
- stored
pipeline: !!python/object:sciray.host.pipeline.StrictPipelineConfig
  _target: !!python/name:sciray.host.pipeline.StrictPipeline ''
  datamanager: !!python/object:trinlos_ns.config.TrinlosDataManagerConfig
    _target: !!python/name:sciray.host.transient_data.TransientDataManager ''
    camera_optimizer: null
    camera_res_scale_factor: 1.0
    collate_fn: !!python/name:nerfstudio.data.utils.nerfstudio_collate.nerfstudio_collate ''
    data: &id004 !!python/object/apply:pathlib.PosixPath
    - /
    - stored
    - capture.h5
    dataparser: !!python/object:dataparsers.transient.TransientDataParserConfig
      _target: !!python/name:dataparsers.transient.TransientDataParser ''
      axes: null
      bin_ps: null
      data: *id004
      spot: null
      time_zero: null
      wall_size: null
    eval_image_indices: !!python/tuple
    - 0
    eval_num_images_to_sample_from: -1
    eval_num_rays_per_batch: 1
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
    train_num_rays_per_batch: 1
    train_num_times_to_repeat_images: -1
  model: !!python/object:trinlos_ns.model.TrinlosModelConfig
    _target: !!python/name:trinlos_ns.model.TrinlosModel ''
    agreement: 2.0
    batch: 2
    collider_params: null
    enable_collider: false
    eval_num_rays_per_chunk: 4096
    loss_coefficients: {}
    pretrained: false
    prompt: null
    sizes: !!python/object:trinlos_ns.network.Sizes
      blocks_depth_gradient: true
      convnext: true
      cross_attention: true
      head: 8
      plane: 4
      published: false
      restormer: false
      volume: 4
project_name: nerfstudio-project
prompt: null
relative_model_dir: !!python/object/apply:pathlib.PosixPath
- nerfstudio_models
run_dir: !!python/object/apply:pathlib.PosixPath
- /
- stored
- trinlos
save_only_latest_checkpoint: true
start_paused: false
steps_per_eval_all_images: 25000
steps_per_eval_batch: 10
steps_per_eval_image: 100
steps_per_save: 50
timestamp: run
use_grad_scaler: false
viewer: !!python/object:nerfstudio.configs.base_config.ViewerConfig
  camera_frustum_scale: 0.5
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
