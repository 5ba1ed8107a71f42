# Does Agent16 gain more from a pretrained, frozen Agent64 than from one that learns? The step budgets are equal.
# First train the teachers, one for each seed: +experiment=teachers output_dir=OUTPUT_DIR/teachers
- {roster: [a16, a64_a16], train.episodes: null, train.max_steps: 12000, seed: range(100)}
- roster: a64_a16
  agents.a64.weights: ${output_dir}/teachers
  agents.a64.frozen: true
  # Only a fall has a nonzero reward, and a good teacher rarely falls. A second condition therefore keeps its ε ≥ 0.2.
  agents.a64.epsilon.floor: [0.001, 0.2]
  train.episodes: null
  train.max_steps: 12000
  seed: range(100)
