"""All that traces a function, or reads or rewrites its traced code."""
