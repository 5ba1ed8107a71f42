_target_: hydra_plugins.grouplearn_sweeper.sweeper.GridSweeper
params: null
