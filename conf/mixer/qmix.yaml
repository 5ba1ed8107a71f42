kind: qmix
embedding_size: 32
