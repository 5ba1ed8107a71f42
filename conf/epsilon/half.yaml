defaults: [standard, _self_]
alpha: 0.5
