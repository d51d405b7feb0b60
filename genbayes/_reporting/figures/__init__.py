"""The figures of a fit. Matplotlib and ArviZ are imported only when one is drawn."""
