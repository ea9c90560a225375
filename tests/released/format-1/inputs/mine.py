def grade(reply, row, key=None):
    return float("+" in reply)
