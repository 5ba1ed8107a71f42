# Does group learning generalize? A small and a large agent, alone and together.
# docs/results/benchmark.md has the design.
- include: benchmark_discrete
- include: benchmark_minatar
- include: benchmark_continuous
