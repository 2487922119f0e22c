"""What `switchsum plan` does: place a file's jobs offline, then explain and draw the result."""
