"""One posterior of a target: its row weights, its adjustment, and its energy."""
