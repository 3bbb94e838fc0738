from support.effort import THOROUGH

# It takes minutes, 9 GB of memory and 5 GB of disk.
collect_ignore = [] if THOROUGH else ["test_whole_tensors.py"]
