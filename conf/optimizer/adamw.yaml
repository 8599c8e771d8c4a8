lr: 6.0e-4
final_lr_ratio: 0.1
warmup_steps: 100
beta1: 0.9
beta2: 0.95
weight_decay: 0.1
clip: 1.0
