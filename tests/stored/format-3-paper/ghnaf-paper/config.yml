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
  relative_log_dir: !!python/object/apply:pathlib.PosixPath
  - ./
  steps_per_log: 100
machine: !!python/object:nerfstudio.configs.base_config.MachineConfig
  device_type: cuda
  dist_url: auto
  machine_rank: 0
  num_devices: 1
  num_machines: 1
  seed: 42
max_num_iterations: 3
method_name: ghnaf-paper
mixed_precision: false
optimizers:
  field:
    optimizer: !!python/object:sciray.host.optimizers.FusedAdamConfig
      _target: !!python/name:torch.optim.adam.Adam ''
      betas: !!python/tuple
      - 0.9
      - 0.99
      eps: 1.0e-15
      fused: true
      lr: 0.01
      max_norm: 10.0
      weight_decay: 0
    scheduler: !!python/object:sciray.host.optimizers.PlannedScheduleConfig
      _target: !!python/name:sciray.host.optimizers.PlannedSchedule ''
      cool_down: true
      cosine: false
      decay: 0.1
      steps: 1
      warm_up: 0
output_dir: !!python/object/apply:pathlib.PosixPath
- /stored
pipeline: !!python/object:sciray.host.pipeline.StrictPipelineConfig
  _target: !!python/name:sciray.host.pipeline.StrictPipeline ''
  datamanager: !!python/object:ghnaf_ns.config.GhnafDataManagerConfig
    _target: !!python/name:sciray.host.xray_rays.RayDataManager ''
    camera_optimizer: null
    camera_res_scale_factor: 1.0
    collate_fn: !!python/name:nerfstudio.data.utils.nerfstudio_collate.nerfstudio_collate ''
    data: &id001 !!python/object/apply:pathlib.PosixPath
    - /stored
    - scan.h5
    dataparser: !!python/object:dataparsers.cbct.CbctDataParserConfig
      _target: !!python/name:dataparsers.cbct.CbctDataParser ''
      air_level: null
      arc: null
      axis_column: null
      beam_row: null
      binning: null
      calibrate: true
      data: *id001
      eval_data: null
      every: 1
      images: null
      mm_per_unit: null
      pixel_size: null
      source_to_axis: null
      source_to_detector: null
      step: null
      suppress_rings: true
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
    train_num_images_to_sample_from: -1
    train_num_rays_per_batch: 512
    train_num_times_to_repeat_images: -1
  model: !!python/object:ghnaf_ns.model.GhnafModelConfig
    _target: !!python/name:ghnaf_ns.model.GhnafModel ''
    collider_params: null
    discrepancy: 'on'
    enable_collider: false
    eval_num_rays_per_chunk: 4096
    implementation: torch
    lattice: !!python/object:ghnaf_ns.lattice.LatticeConfig
      smoothing: 1.0
      steering: true
      warm_start: true
    likelihood: true
    loss_coefficients: {}
    max_voxels: 3000
    network: !!python/object:ghnaf_ns.field.GhnafFieldConfig
      attention: true
      coarsest: 16
      finest: 192
      levels: 12
      log2_table_size: 8
      width: 32
    prompt: null
    rays: !!python/object:ghnaf_ns.rays.RayConfig
      attention_weight: 0.003
      occlusion_weight: 1.0
      samples: 96
      sparsity_weight: 0.1
      warm_up_steps: 200
    renderer: rays
project_name: nerfstudio-project
prompt: null
relative_model_dir: !!python/object/apply:pathlib.PosixPath
- nerfstudio_models/
run_dir: !!python/object/apply:pathlib.PosixPath
- /stored
- ghnaf-paper
save_only_latest_checkpoint: true
start_paused: false
steps_per_eval_all_images: 25000
steps_per_eval_batch: 100
steps_per_eval_image: 1000
steps_per_save: 1000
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
