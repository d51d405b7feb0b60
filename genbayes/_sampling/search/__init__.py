"""Where a posterior's mass lies, and how wide it is. Every engine starts from this."""
