"""How the rows of a target relate, and so how to measure, resample, order and hold them out."""
