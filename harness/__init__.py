"""What surrounds a run. It imports the components, and only the commands import it."""
