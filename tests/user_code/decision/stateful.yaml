_target_: stateful.LeastUsedAction
