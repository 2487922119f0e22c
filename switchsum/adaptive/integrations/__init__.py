"""Where scripts and frameworks meet a `ModeController`."""
