"""What a fit holds, and one module for each diagnostic of it."""
