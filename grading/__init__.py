"""What reward.py stands on: math answers, programs in their sandbox, and users' functions."""
