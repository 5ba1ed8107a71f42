"""Scripts that measure speed, scores and error rates, and that check releases. docs/results/ has their figures."""
