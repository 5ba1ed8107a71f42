"""Point estimates, confidence intervals and hypothesis tests."""
