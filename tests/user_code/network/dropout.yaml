_target_: toys.dropout_network
