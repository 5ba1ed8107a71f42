_target_: edge_cases.make_plugin_env
