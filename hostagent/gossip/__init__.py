"""The gossip path: agents average their ranks' copies of a model in pairs (AD-PSGD)."""
