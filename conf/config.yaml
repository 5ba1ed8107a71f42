defaults:
  - grouplearn_schema  # every key, with the defaults of grouplearn/settings.py
  - _self_
  - roster: a64_a16
  - algorithm: dqn
  - network: standard
  - selector: random
  - epsilon: standard
  - decision: cancel
  - sharing: shared
  - mixer: none
  - communication: none
  - callback: none
  - actions: discrete  # config/env_defaults.py selects this and `task` (a hyperparameter preset) from the environment
  - protocol: code
  - env: cartpole
  - setup: ${env}_${protocol}
  - task: none
  # cli/launch.py selects the default sweeper. An override here would take precedence over one in the user's files.

# A fixed step count instead of the budget, so that a finished run can be extended to a larger budget.
replay:
  beta_steps: 100000

# Values that a setup file overrides, and that the selected components read through ${setup.NAME}.
setup:
  activation: relu
  init: torch
  window: 20
  rank_by: return
  explore: team
  opposites: []
  otherwise: random
  win_window: 24

hydra:
  output_subdir: null
  sweep:
    dir: ${grouplearn.path:${output_dir}}/launcher/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
