# The teachers of teacher.yaml: solo Agent64, at the paper's settings. `make teacher` runs both.
- {roster: a64, seed: range(100)}
