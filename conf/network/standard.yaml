kind: standard
activation: ${setup.activation}
init: ${setup.init}
kernels: []
strides: []
