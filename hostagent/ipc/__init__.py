"""What ranks and their agent share. The backend imports no other part of the agent."""
