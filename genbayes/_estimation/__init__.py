"""The minimum of the loss, and the matrices H and J that give its sampling spread."""
