"""Acting on a distribution: Bayes acts, worst cases, and predictions that build on them."""
