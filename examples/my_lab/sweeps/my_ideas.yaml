- roster: a16
- roster: a64_a16
  selector: [random, fewest_steps]
  sharing: [shared, every_nth]
