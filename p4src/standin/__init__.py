"""Runs the Tofino program's own source on v1model, against stand-ins for what TNA supplies."""
