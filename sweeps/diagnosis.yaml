# Why does a small agent gain from a large partner on some tasks and lose on others?
# docs/results/diagnosis.md has the design.
- include: diagnosis_measure
- include: diagnosis_remedy
