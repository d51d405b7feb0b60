"""Running a fitted model again, to predict new rows or to simulate the old ones."""
