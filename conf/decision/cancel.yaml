kind: cancel
opposites: ${setup.opposites}
otherwise: ${setup.otherwise}
