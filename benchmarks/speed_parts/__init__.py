"""The measurements that benchmarks/speed.py runs."""
