kind: qr_dqn
