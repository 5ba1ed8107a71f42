kind: sac
