# Each width alone, and paired with each partner that is at least as wide.
- roster: [a4, a8, a16, a32, a64, a128, a256]
- roster: [a4_a4, a8_a4, a16_a4, a32_a4, a64_a4, a128_a4, a256_a4]
- roster: [a8_a8, a16_a8, a32_a8, a64_a8, a128_a8, a256_a8]
- roster: [a16_a16, a32_a16, a64_a16, a128_a16, a256_a16]
- roster: [a32_a32, a64_a32, a128_a32, a256_a32]
- roster: [a64_a64, a128_a64, a256_a64]
- roster: [a128_a128, a256_a128]
- roster: [a256_a256]
