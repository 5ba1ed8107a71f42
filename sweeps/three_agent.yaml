# Table 6 of the group-learning paper: 4 conditions.
- roster: [a64_a32_a16, a64_a16_a16]
  selector: [random, performance]
