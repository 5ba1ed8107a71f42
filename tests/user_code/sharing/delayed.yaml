_target_: edge_cases.DelayedStore
