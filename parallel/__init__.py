"""What distributed.py stands on: split layers, loading in shares, the link to sampler ranks."""
