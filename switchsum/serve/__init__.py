"""`switchsum serve`: a spare machine as a controller and an aggregation server."""
