def grade(reply, row):
    """Rewards that differ within a group, even for a model that writes nonsense."""
    return sum(map(ord, reply)) % 7 / 7
