"""The controller's gRPC API, its client and its credentials."""
