# Tables 7 to 9 of the group-learning paper. Each run takes hours.
- env: mario
  roster: [mario, luigi, mario_luigi]
