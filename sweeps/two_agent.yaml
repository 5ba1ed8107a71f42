# Table 5 of the group-learning paper: 14 conditions.
- roster: [a64, a32, a16]
  epsilon: [standard, half]
- roster: [a64_a32, a64_a16]
  selector: [random, performance]
  epsilon: [standard, half]
