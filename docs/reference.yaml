# The descriptions in reference.md that have no docstring. tests/test_manual.py checks the names.

macros:
  DATA_DIR: Set by `--data_dir`.
  IMAGES: Set by `--images`.
  MASKS: Set by `--masks`.
  WEIGHTS: Set by `--weights`.
  TEACHER: Set by `--teacher`.
  UNLABELLED_DIR: Set by `--unlabelled_dir`.
  BATCH_SIZE: Images per device. With `None`, it [depends on the hardware](devices.md#hardware-dependent-defaults).
  ACCUMULATE: Batches per update. The global batch is `BATCH_SIZE` × `ACCUMULATE` × the device count.
  NUM_DEVICES: The device count. `None` is every GPU, or else one CPU.
  LEARNING_RATE: The learning rate that the four ratios multiply.
  CLASSIFICATION_LR_RATIO: The refiner's multiple of `LEARNING_RATE`. 0 freezes it.
  POLICY_LR_RATIO: The same for the policy.
  BASE_LR_RATIO: The same for the base head.
  BACKBONE_LR_RATIO: The same for the backbone. In a frozen backbone, weights that were not restored train with the base head.
  MAX_STEPS: The step limit, or `None`. The run and its schedule end at whichever limit comes first.
  MAX_MINUTES: The time limit, or `None`. It counts from the end of the first step, accumulates across resumes, and excludes the last validation.
  ROLLOUT_STEPS: T in training. 0 trains only the base head.
  EVAL_ROLLOUT_STEPS: T at inference.
  CROP_SIZE: The training crop's size in pixels, as one integer or `(height, width)`.
  UPRIGHT: "`False` also rotates and flips the crops. With `None`, [training checks the images](large_images.md#what-training-chooses)."
  LOOK_DETAIL: The refiner's resolution, as a multiple of the fitted size. With `None`, [training chooses](large_images.md#what-training-chooses).
  PRECISION: "`'auto'`, `'float32'`, `'bfloat16'` or `'float16'`; see [precision](devices.md#precision)."
  SEED: Determines the initial weights and, with an example's index, its file, augmentation, dropout and actions.
  LOG_EVERY: Steps between log lines. 0 is never.
  VALIDATE_EVERY: Steps between validations. 0 is never.
  CHECKPOINT_EVERY: Steps between checkpoints. 0 is never. Each validation and the end of the run also save one.
  MAX_EPOCHS: If set, replaces `MAX_STEPS`, and may be fractional. An epoch is the number of training images, including unlabelled ones, divided by the global batch and rounded up.
  LOG_EVERY_EPOCHS: If set, replaces `LOG_EVERY`.
  VALIDATE_EVERY_EPOCHS: If set, replaces `VALIDATE_EVERY`.
  CHECKPOINT_EVERY_EPOCHS: If set, replaces `CHECKPOINT_EVERY`.
  PROFILE_STEPS: "`(first, last)`: the steps to record for TensorBoard's Profile tab, which needs `pip install xprof`."
  LOOK_SHARE: The [refined fraction](method.md#terms), as a mean over images like the training ones.
  WIDTH_MULTIPLIER: The [student's](stages.md#distillation) fraction of the pretrained channels.
  IMITATION_WEIGHT: The weight of the student's feature imitation loss. 0 disables it.

# The tags of a run of demo.gin on a CPU. Upper-case words are placeholders.
tags:
  loss/total: The weighted sum of the losses.
  loss/classification: The pixel loss of the base prediction and the rollout steps.
  loss/policy: The actor's loss.
  loss/value: The critic's loss, before `Objective.value_weight`.
  loss/negative_entropy: The entropy term, before `Objective.entropy_weight`.
  gradient_norm/COMPONENT: The gradient's norm, for each trained component (`backbone`, `base`, `classification`, `policy`).
  learning_rate/COMPONENT: The component's learning rate.
  policy/reward: The mean reward per cell and step.
  policy/value: The critic's mean value.
  policy/explained_variance: The fraction of the returns' variance that the critic explains.
  policy/entropy: The policy's mean entropy.
  policy/adopted: The fraction of actions that adopt a cell. In sparse refinement, `Budget` fixes it.
  train/accuracy: The pixel accuracy after the last rollout step, at the logits' resolution.
  train/unreadable_files: The number of training files that were skipped.
  speed/step_seconds: The duration of a step.
  speed/input_wait_seconds: The time that a step waits for input, including frozen features.
  speed/images_per_second: The training throughput.
  speed/checkpoint_seconds: The duration of a checkpoint.
  speed/peak_memory_gb: The process's peak memory.
  val/miou: The validation mIoU.
  val/pixel_accuracy: The validation pixel accuracy.
  miou/step_STEP: The validation mIoU after each rollout step. Step 0 is the base prediction.
  class_iou/CLASS: Each class's validation IoU.
  rollout: An image of example rollouts on validation images.
  config: The text of `config.gin`.
  COMPONENT/VARIABLE: With `Board.histograms`, each trainable variable's histogram at each validation.

# The tags that only some runs write.
conditional_tags:
  val/sample_miou: The mIoU of the [validation subset](configuration.md#validation-during-training).
  miou/pretrained: The pretrained network's own mIoU, if its classifier has the data's classes.
  speed/peak_gpu_memory_gb: On GPUs, the first one's peak memory.
  loss/teacher: With a teacher, the loss against its prediction.
  loss/imitation: With a teacher, the feature imitation loss.
