_target_: distillation.MutualDistillation
weight: 0.1
temperature: 0.1
