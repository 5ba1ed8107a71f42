# The five conditions of controls.yaml, with Luigi as the small agent. Each run takes hours.
- {env: mario, roster: luigi, sharing: shared, learner.updates_per_step: [1, 2], train.episodes: 35000, train.max_steps: null}
- {env: mario, roster: luigi_luigi, sharing: shared, learner.updates_per_step: 1, train.episodes: 35000, train.max_steps: null}
- {env: mario, roster: mario_luigi, sharing: [shared, private], learner.updates_per_step: 1, train.episodes: 35000, train.max_steps: null}

- {env: mario, roster: luigi, sharing: shared, learner.updates_per_step: [1, 2], train.episodes: null, train.max_steps: 6000000}
- {env: mario, roster: luigi_luigi, sharing: shared, learner.updates_per_step: 1, train.episodes: null, train.max_steps: 6000000}
- {env: mario, roster: mario_luigi, sharing: [shared, private], learner.updates_per_step: 1, train.episodes: null, train.max_steps: 6000000}
