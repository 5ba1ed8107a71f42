_target_: toy_plugins.FaultySchedule
fault: nothing
episode: 3
flag_file: null
value: 0.3
