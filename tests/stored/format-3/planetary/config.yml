!!python/object:sciray.host.trainer.ScirayTrainerConfig
_target: !!python/name:sciray.host.trainer.ScirayTrainer ''
data: null
experiment_name: descent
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
  steps_per_log: 1
machine: !!python/object:nerfstudio.configs.base_config.MachineConfig
  device_type: cuda
  dist_url: auto
  machine_rank: 0
  num_devices: 1
  num_machines: 1
  seed: 42
max_num_iterations: 6
method_name: planetary
mixed_precision: false
optimizers: {}
output_dir: !!python/object/apply:pathlib.PosixPath
- /
- stored
pipeline: !!python/object:sciray.host.pipeline.StrictPipelineConfig
  _target: !!python/name:sciray.host.pipeline.StrictPipeline ''
  datamanager: !!python/object:planetary_ns.config.PlanetaryDataManagerConfig
    _target: !!python/name:sciray.host.descent_data.DescentDataManager ''
    altimetry: null
    altimetry_sigma: 1.0
    camera_optimizer: null
    camera_res_scale_factor: 1.0
    collate_fn: !!python/name:nerfstudio.data.utils.nerfstudio_collate.nerfstudio_collate ''
    data: &id001 !!python/object/apply:pathlib.PosixPath
    - /
    - stored
    - descent
    dataparser: !!python/object:dataparsers.descent.DescentDataParserConfig
      _target: !!python/name:dataparsers.descent.DescentDataParser ''
      altitude: null
      body: null
      data: *id001
      metres_per_unit: null
      sun: null
      telemetry: null
    eval_image_indices: !!python/tuple
    - 0
    eval_num_images_to_sample_from: -1
    eval_num_rays_per_batch: 4096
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
    prior: null
    prior_sigma: 10.0
    train_num_images_to_sample_from: -1
    train_num_rays_per_batch: 4096
    train_num_times_to_repeat_images: -1
  model: !!python/object:planetary_ns.model.PlanetaryModelConfig
    _target: !!python/name:planetary_ns.model.PlanetaryModel ''
    collider_params: null
    enable_collider: false
    eval_num_rays_per_chunk: 4096
    learn_soil: true
    loss_coefficients: {}
    max_cells: 64
    prompt: null
    refine_poses: true
    shape_from_shading: 1.0
    soil: auto
    sweep: true
project_name: nerfstudio-project
prompt: null
relative_model_dir: !!python/object/apply:pathlib.PosixPath
- nerfstudio_models
run_dir: !!python/object/apply:pathlib.PosixPath
- /
- stored
- planetary
save_only_latest_checkpoint: true
start_paused: false
steps_per_eval_all_images: 25000
steps_per_eval_batch: 1
steps_per_eval_image: 1000
steps_per_save: 10
timestamp: run
use_grad_scaler: false
viewer: !!python/object:nerfstudio.configs.base_config.ViewerConfig
  camera_frustum_scale: 0.2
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
