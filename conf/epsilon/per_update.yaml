kind: exponential
per: update
start: 1.0
decay: 0.995
# The authors of CS-DQN use a higher minimum ε for the voting ensemble than for its DQN baseline.
floor: ${grouplearn.match:${oc.select:sharing.kind},class_specific,0.005,0.001}
