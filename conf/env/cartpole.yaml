kind: cartpole
