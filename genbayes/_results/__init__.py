"""What a fit hands back, and how it is judged, shown and stored."""
