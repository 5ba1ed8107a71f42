_target_: pbt.PopulationBasedTraining
every: 5
