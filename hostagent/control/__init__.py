"""Plans from the controller; status and losses to it."""
